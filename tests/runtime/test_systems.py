"""Other people's machines: thread counts, the kernel cache, and Windows' habits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hotcold import pipeline
from hotcold.runtime import Engine, HotcoldError
from hotcold.runtime.jit import native, target
from hotcold.runtime.system.files import write_bytes


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000\n"}, 12),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "20000 100000\n"}, 1),
        ({"pod/cpu.max": "500000 100000\n", "pod/app/cpu.max": "max 100000\n"}, 5),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 12),
    ],
)
def test_affinity_and_container_quotas(tmp_path, monkeypatch, files, usable):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(12), raising=False)
    write_bytes(tmp_path / "proc/self/cgroup", b"0::/pod/app\n")
    for name, text in files.items():
        write_bytes(tmp_path / "sys/fs/cgroup" / name, text.encode())
    assert target.usable_processors(tmp_path) == usable


@pytest.mark.parametrize(
    ("usable", "requested", "threads"), [(16, None, 8), (3, None, 3), (16, 12, 12), (16, 64, 16)]
)
def test_threads_default_to_physical_cores_and_never_pass_what_can_run(
    monkeypatch, usable, requested, threads
):
    monkeypatch.setattr(target, "useful_cores", lambda: 8)
    monkeypatch.setattr(target, "usable_processors", lambda: usable)
    assert target.choose_threads(requested) == threads


def test_hyperthreads_in_the_affinity_mask_count_once(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 1, 2], raising=False)
    for cpu, siblings in enumerate([b"0-1", b"0-1", b"2-3", b"2-3", b"4-5"]):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        write_bytes(topology / "thread_siblings_list", siblings)
    assert target.useful_cores(tmp_path) == 2


@pytest.mark.parametrize(
    ("siblings", "efficient", "capacities", "threads"),
    [
        ([i // 2 for i in range(12)] + list(range(12, 20)), "12-19", [], 6),  # a desktop Core i5
        ([0, 0, 1, 1, *range(4, 12)], "4-7,8-11", [], 10),  # a thin laptop's
        (list(range(8)), "", [414] * 4 + [1024] * 4, 4),  # RK3588
        (list(range(8)), "", [280] * 3 + [855] * 4 + [1024], 5),  # a phone's three kinds
        (list(range(6)), "", [380] * 4 + [1024] * 2, 2),  # RK3399
    ],
)
def test_slow_cores_join_only_few_fast_ones(
    monkeypatch, tmp_path, siblings, efficient, capacities, threads
):
    monkeypatch.setattr(target, "_allowed_processors", lambda: list(range(len(siblings))))
    monkeypatch.setattr(sys, "platform", "linux")
    for cpu, core in enumerate(siblings):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        write_bytes(folder / "topology/thread_siblings_list", b"%d\n" % core)
        if capacities:
            write_bytes(folder / "cpu_capacity", b"%d\n" % capacities[cpu])
    if efficient:
        write_bytes(tmp_path / "sys/devices/cpu_atom/cpus", f"{efficient}\n".encode())
    assert target.useful_cores(tmp_path) == threads


def test_a_change_to_any_kernel_source_gives_a_new_cache(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(native.__file__).parent.parent, tmp_path / "runtime")
    monkeypatch.setattr(native, "__file__", str(copy / "jit/native.py"))
    monkeypatch.setenv("HOTCOLD_CACHE", str(tmp_path / "cache"))
    folders = {native.cache_folder.__wrapped__(), native.cache_folder.__wrapped__()}
    for name in ("jit/simd.py", "backends/cpu/attention.py", "model/formats.py"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        folders.add(native.cache_folder.__wrapped__())
    assert len(folders) == 4


def python(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.decode() + result.stderr.decode(errors="replace")


def test_kernels_are_cached_outside_the_install_and_run_without_a_cache(tmp_path):
    script = "from hotcold.runtime.backends.cpu.kernels import kernel;"
    script += "print('hits', kernel('dot')._compiled.cache_hits)"
    assert "hits 0" in python(script, HOTCOLD_CACHE=str(tmp_path))
    assert python(script, HOTCOLD_CACHE=str(tmp_path)).strip() == "hits 1"
    assert not list(Path(native.__file__).parent.parent.rglob("*.nbc"))
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert "hits 0" in python(script, HOTCOLD_CACHE=str(tmp_path))
    (tmp_path / "file").touch()
    assert "Cannot write" in python(script, HOTCOLD_CACHE=str(tmp_path / "file"))


def test_output_survives_a_legacy_code_page(bundle):
    script = f"""if True:
        import sys; from hotcold.cli.main import main
        sys.argv = ["hotcold", "inspect", {str(bundle)!r}]; main()"""
    assert "───" in python(script, PYTHONIOENCODING="cp1252")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")
def test_under_windows_rules_a_mapped_file_is_never_replaced(work, bundle, monkeypatch):
    replace = Path.replace

    def replace_unless_mapped(source, destination):
        mapped = Path("/proc/self/maps").read_text()
        if any(f"{path}\n" in mapped for path in (source, destination)):
            raise PermissionError(13, "The file is being used by another process")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_mapped)
    pipeline.solve(work, weights="q8_0")
    engine = Engine(bundle)
    with pytest.raises(HotcoldError, match="in use"):
        pipeline.bundle(work, bundle)
    assert (
        Engine(bundle).generate("a", max_tokens=3).text == engine.generate("a", max_tokens=3).text
    )
    del engine
    assert pipeline.bundle(work, bundle).weights == "q8_0"
