"""Refusing too little RAM."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import transformers
from hotcold.pipeline.bench.synthetic import SHAPES
from hotcold.pipeline.sources.families import describe
from hotcold.pipeline.stages import memory
from hotcold.runtime import HotcoldError
from hotcold.runtime.placement.budget import show_size
from hotcold.runtime.system import ram_limits
from hotcold.runtime.system.files import write_bytes
from hotcold.runtime.system.ram_limits import Ceiling, container_rooms, ram_ceiling
from hotcold.solver.hardware import GIB, MIB


@pytest.fixture
def only(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "ram_ceiling", lambda: Ceiling(size, "Free."))


def test_it_is_refused_before_anything_is_written_or_fetched(hotcold, tmp_path, monkeypatch, only):
    write_bytes(config := tmp_path / "hub/config.json", json.dumps(SHAPES["7b"]).encode())
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: config)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    need = show_size(hotcold("plan", config.parent, "--json").json["memory_bytes"])
    only(GIB)
    command = ("prepare", "some/model", "-o", tmp_path / "b", "--device", "cpu")
    hotcold(*command).assert_refused(f"about {need} of RAM", "have 1.0 GiB", "Free.", "--dense")
    hotcold(*command, "--dense").assert_refused("have 1.0 GiB", "HOTCOLD_RAM_CHECK=off")
    assert [path.name for path in tmp_path.iterdir()] == ["hub"]


def test_a_near_miss_is_only_warned_of_and_the_user_has_the_last_word(only, capsys, monkeypatch):
    only(8 * GIB)
    memory.check_ram(8 * GIB)
    assert capsys.readouterr().err == ""
    memory.check_ram(10 * GIB)
    assert "about 10.0 GiB of RAM, and can have 8.0 GiB" in capsys.readouterr().err
    with pytest.raises(HotcoldError):
        memory.check_ram(12 * GIB)
    monkeypatch.setenv("HOTCOLD_RAM_CHECK", "off")
    memory.check_ram(12 * GIB)


def test_only_a_stage_with_work_to_do_is_refused(hotcold, checkpoint, bundle, work, only):
    only(100 * MIB)
    model = checkpoint("llama-relu")
    assert hotcold("prepare", model, "-o", bundle, "-w", work, "--vram-budget", 1).status == 0
    hotcold("trace", model, "-w", work, "--tokens", 100).assert_refused("100.0 MiB")
    hotcold("train", work, "--max-kl", 0.5).assert_refused("100.0 MiB")
    shutil.rmtree(bundle)
    hotcold("bundle", work, "-o", bundle).assert_refused("100.0 MiB")


def test_a_measured_peak_is_never_refused(only):
    """These are distilgpt2's, of anonymous memory, with 1,024 tokens."""
    spec = describe(transformers.GPT2Config(n_layer=6).to_dict(), None).spec
    needs = memory.stage_memory(spec, "q8_0", 1024)
    for stage, peak in {"trace": 472 * MIB, "train": 1010 * MIB, "bundle": 799 * MIB}.items():
        only(peak)
        memory.check_ram(needs[stage])
        only(peak // 2)
        with pytest.raises(HotcoldError):
            memory.check_ram(needs[stage])


def test_the_estimate_is_near_a_measured_peak():
    """SmolLM2-1.7B's, from `make bench-prepare`."""
    config = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192}
    config |= {"num_hidden_layers": 24, "vocab_size": 49152, "tie_word_embeddings": True}
    spec = describe(config | {"num_attention_heads": 32}, None).spec
    assert memory.memory_bytes(spec, "mixed") == pytest.approx(4.0e9, rel=0.1)


def test_less_is_asked_of_what_holds_less():
    spec = describe(SHAPES["7b"], None).spec
    usual = memory.stage_memory(spec, "nl4")
    assert memory.dense_memory(spec, "nl4") < usual["trace"] < usual["train"]
    assert memory.stage_memory(spec, "nl4", tokens=256)["train"] < usual["train"]
    assert max(memory.stage_memory(spec, "nl4", on_gpu=True).values()) < usual["trace"]


_V2 = {"memory.stat": "anon 100\nfile 700\n", "memory.max": "1000\n"}
_V1 = {"memory.stat": "rss 1\ntotal_rss 300\n", "memory.limit_in_bytes": "1000\n"}


@pytest.mark.parametrize(
    ("listing", "groups", "rooms"),
    [
        ("0::/\n", {"": _V2}, [900]),
        ("0::/\n", {"": _V2 | {"memory.max": "max\n"}}, []),
        ("0::/job/step\n", {"job": _V2, "job/step": _V2 | {"memory.max": "max\n"}}, [900]),
        ("0::/job\n", {"other": _V2}, []),
        ("4:memory:/job\n0::/\n", {"memory/job": _V1}, [700]),
        ("4:memory:/docker/unmounted\n", {"memory": _V1}, [700]),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, listing, groups, rooms):
    write_bytes(tmp_path / "proc/self/cgroup", listing.encode())
    for group, files in groups.items():
        for name, text in files.items():
            write_bytes(tmp_path / "sys/fs/cgroup" / group / name, text.encode())
    assert list(container_rooms(tmp_path)) == rooms


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere it is the machine's RAM")
@pytest.mark.parametrize(
    ("rooms", "addresses", "room", "remedy"),
    [([], -1, 50, "swap"), ([40, 20], -1, 20, "container"), ([20], 110, 10, "ulimit")],
)
def test_the_tightest_limit_is_named(monkeypatch, rooms, addresses, room, remedy):
    own = SimpleNamespace(rss=9, shared=2, vms=100)
    process = SimpleNamespace(memory_info=lambda: own, rlimit=lambda _: (addresses, -1))
    monkeypatch.setattr(psutil, "Process", lambda: process)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=30))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=20))
    monkeypatch.setattr(ram_limits, "container_rooms", lambda: rooms)
    found = ram_ceiling()
    assert found.bytes == room + 7 and remedy in found.remedy
