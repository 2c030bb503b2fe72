"""The layering of the folders, and the package as it is installed."""

import ast
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["cli", "pipeline", "predictors", "data", "runtime", "solver"]  # highest first
SUBJECTS = {
    "runtime": "engine server generate loading backends bundle text placement model jit system",
    "pipeline": "storing sharing comparing bench reporting powerinfer finetuning stages "
    "evaluation quantizing workdir calibration float_model torch_blocks sources estimates storage "
    "torch_setup",
}


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def imported_names(path):
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ("hotcold", *package[: len(package) + 1 - node.level]) if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_below_it(folder):
    names = [name for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)]
    ours = {name.split(".")[1] for name in names if name.startswith("hotcold.")}
    assert folder in ours
    assert ours <= set(FOLDERS[FOLDERS.index(folder) :])


@pytest.mark.parametrize("folder", SUBJECTS)
def test_a_subject_imports_only_from_those_below_it(folder):
    order = SUBJECTS[folder].split()
    for path in set((ROOT / folder).rglob("*.py")) - {ROOT / folder / "__init__.py"}:
        subject = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        names = (name for name in imported_names(path) if name.startswith(f"hotcold.{folder}."))
        assert {name.split(".")[2] for name in names} <= set(order[order.index(subject) :]), path


def test_running_a_bundle_imports_nothing_slow(bundle):
    script = (
        "import sys; from hotcold.cli.main import app;"
        "app(['generate', sys.argv[1], '-p', 'a', '-n', '2'], standalone_mode=False);"
        "assert not {'torch', 'transformers', 'datasets', 'pyarrow', 'fastapi'} & set(sys.modules)"
    )
    assert run(sys.executable, "-c", script, bundle).endswith("\n")


def test_a_wheel_prepares_and_generates_outside_the_checkout(checkpoint, tmp_path):
    source = tmp_path / "source"
    for folder in [*FOLDERS, "requirements"]:
        shutil.copytree(ROOT / folder, source / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), tmp_path / "site", "zip")
    shutil.rmtree(source)
    for kernel in ROOT.glob("runtime/backends/gpu/kernels/*.cu"):
        assert (tmp_path / "site/hotcold" / kernel.relative_to(ROOT)).is_file()
    for text in ROOT.glob("data/text/*"):
        assert (tmp_path / "site/hotcold" / text.relative_to(ROOT)).is_file()
    for name in ("runtime/server/page/index.html", "pipeline/reporting/page.html"):
        assert (tmp_path / "site/hotcold" / name).is_file()
    for module in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")):
        assert (tmp_path / "site/hotcold" / module.relative_to(ROOT)).is_file()

    # -S leaves out the editable install, so only the wheel can supply hotcold.
    path = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])
    hotcold = (sys.executable, "-S", "-m", "hotcold.cli")
    # Its kernels are compiled anew, in any cache, so they are not optimised.
    settings = {"PYTHONPATH": path, "HOTCOLD_CACHE": str(tmp_path / "cache"), "NUMBA_OPT": "0"}
    options = {"cwd": tmp_path, "env": os.environ | settings}
    text = tmp_path / "site/hotcold/data/text/maths.jsonl"
    run(
        *hotcold,
        "prepare",
        checkpoint("opt"),
        "-o",
        "b",
        "--tokens",
        600,
        "--data",
        text,
        **options,
    )
    shutil.rmtree(tmp_path / "b.work")
    generated = run(*hotcold, "generate", "b", "-p", "Hi", "-n", 3, "--json", **options)
    assert len(json.loads(generated)["token_ids"]) == 3


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_passes_text_as_text(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "echo").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "echo").chmod(0o755)
    make = ("make", "-s", "HOTCOLD=./echo", "READY=")
    options = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}}
    prompt = """it's "$5" `id` $(HOME)"""
    printed = run(*make, "run", "MODEL=org/name", f"PROMPT={prompt}", **options)
    assert printed.splitlines() == ["generate", "out/name", "-p", prompt]
    printed = run(*make, "prepare", "MODEL=my models/a b/", "DATA=a b.txt", "VRAM=8 GB", **options)
    assert printed.splitlines() == [
        *("prepare", "my models/a b/", "-o", "out/a b", "-w", "out/a b.work"),
        *("--data", "a b.txt", "--vram-budget", "8 GB"),
    ]
    listed = run(*make, "help", **options)
    for target in ("demo", "trace", "train", "solve", "bundle", "prepare", "run", "eval", "test"):
        assert f"make {target} " in listed


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("driver", "capability", "rocm", "extra"),
    [
        ("", "", "", "cuda-check"),
        ("CUDA Version: 13.0", "8.9", "", "cuda13"),
        ("KMD Version: 610.43.02   CUDA UMD Version: 13.3", "12.0", "", "cuda13"),
        ("CUDA Version: 12.4", "8.6", "", "cuda12"),
        ("CUDA Version: 13.0", "6.1", "7.0.51831", "cuda12"),
        ("", "", "7.0.51831", "rocm"),
        ("", "", "6.4.43482", "cuda-check"),
    ],
)
def test_make_installs_the_extra_for_the_driver_and_card(tmp_path, driver, capability, rocm, extra):
    scripts = {
        "nvidia-smi": f'if [ "$1" ]; then echo {capability}; else echo "| {driver} |"; fi',
        "rocminfo": f"echo Name: {rocm and 'gfx1100'}",
        "hipconfig": f"echo {rocm}",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": os.pathsep.join([str(tmp_path), os.environ["PATH"]])}
    commands = run("make", "--dry-run", "--always-make", "setup", cwd=ROOT, env=environment)
    assert f"'.[dev,{extra}]'" in commands
    assert ("torch===" in commands) == bool(driver)
