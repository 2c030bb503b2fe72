import gc
import json
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import typer.main
from emulator.fake_cupy import Machine
from hotcold import pipeline
from hotcold.cli.main import main
from hotcold.runtime import Devices
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu import driver
from hotcold.runtime.backends.gpu.card import Gpu
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.gpu.paths import FAST_PATHS
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.generate.sampling import Sampler
from hotcold.runtime.loading import checking, placements
from hotcold.runtime.loading.trials import PLAIN, Trial
from hotcold.runtime.system.files import cache_root, write_json
from hotcold.solver.cost import Choice, Cut, all_in_ram
from hotcold.solver.hardware import MIB, PROFILES, Disk
from msgspec.structs import replace
from random_blocks import CONTEXT, IN_FLOAT


@pytest.fixture(scope="module", autouse=True)
def less_to_collect():
    """Or every full collection would look through all of torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def requests_are_seeded(request, monkeypatch):
    """The APIs sample by default, so a random model's reply would now and then end early."""
    if request.path.parent.name == "server":
        start = Sampler.__init__

        def seeded(self, settings):
            start(self, settings)
            self.random = np.random.default_rng(settings.seed or 0)

        monkeypatch.setattr(Sampler, "__init__", seeded)


@pytest.fixture(scope="session", autouse=True)
def commands_built_once():
    """Building the parser takes longer than most commands take on a tiny model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", cache(typer.main.get_command))
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    import tiny

    return cache(lambda name: tiny.save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """Two files that share no text: to calibrate on, and to test on."""
    import tiny

    folder = tmp_path_factory.mktemp("texts")
    (folder / "calibration.txt").write_text(tiny.TEXT[-60_000:], "utf-8")
    (folder / "test.txt").write_text(tiny.TEXT[-75_000:-60_000], "utf-8")
    return folder / "calibration.txt", folder / "test.txt"


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """A SentencePiece model, trained with Llama 2's settings."""
    import sentencepiece
    import tiny

    prefix = tmp_path_factory.mktemp("pieces") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT[:20_000].lower().encode("ascii", "ignore").splitlines()),
        model_prefix=prefix,
        vocab_size=tiny.VOCABULARY,
        model_type="bpe",
        byte_fallback=True,
        character_coverage=0.99,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, checkpoint, texts):
    """Shared between tests: copy before changing."""

    @cache
    def prepare(name):
        output = tmp_path_factory.mktemp("prepared") / name
        options = {"data": texts[0], "tokens": 5000, "weights": "f16", "max_kl": 0.002}
        return pipeline.prepare(checkpoint(name), output, **options)

    return prepare


@pytest.fixture(scope="session")
def skipping(tmp_path_factory, texts):
    """Likewise, with a budget at which it takes every shortcut."""
    from skipping import prepare

    return cache(lambda name: prepare(name, tmp_path_factory.mktemp(name), texts[0]))


@pytest.fixture(scope="session")
def long_bundles(tmp_path_factory):
    """Dense, with room for long texts: of a family, or of one of prompt_caches.KINDS."""
    import current
    import prompt_caches

    @cache
    def make(name):
        root = tmp_path_factory.mktemp("long")
        model = current.save_checkpoint(prompt_caches.KINDS.get(name, name), root / "model")
        config = json.loads((model / "config.json").read_text())
        config.get("text_config", config)["max_position_embeddings"] = prompt_caches.CONTEXT
        (model / "config.json").write_text(json.dumps(config))
        return pipeline.prepare(model, root / "bundle", dense=True).bundle

    return make


@pytest.fixture
def bundle(prepared, tmp_path):
    return shutil.copytree(prepared("llama-relu").bundle, tmp_path / "bundle")


@pytest.fixture
def work(prepared, tmp_path):
    return shutil.copytree(prepared("llama-relu").work, tmp_path / "work")


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("hotcold.pipeline.bench.run.cache_root", lambda: tmp_path)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For child processes too. It shares the compiled kernels, which take long to make again."""
    (kernels := cache_root() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    with suppress(OSError):  # Windows may not allow it
        (tmp_path / "cache/kernels").symlink_to(kernels.resolve())
    monkeypatch.setenv("HOTCOLD_CACHE", str(tmp_path / "cache"))


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def assert_refused(self, *phrases):
        assert self.status != 0
        assert self.out == ""
        (line,) = [line for line in self.err.splitlines() if line.startswith("hotcold: ")]
        assert self.err.endswith(line + "\n")
        assert all(phrase in line for phrase in phrases), line


@pytest.fixture
def hotcold(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hotcold", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return Result(exit.value.code or 0, *capsys.readouterr())

    return run


ON_REAL_GPU = bool(os.environ.get("HOTCOLD_TEST_GPU"))


@pytest.fixture(scope="session", autouse=True)
def no_gpu_unless_asked():
    """The other tests are about the CPU, wherever they run."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_REAL_GPU:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def private_disk_tier(tmp_path_factory):
    """Its files stay out of the user's cache, and it is told the disk's speed."""
    folder = tmp_path_factory.mktemp("neurons")
    write_json(folder / "hotcold-speed.json", {"version": 1, "disk": Disk(1e9, 1e-6)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTCOLD_DISK", str(folder))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_store(tmp_path_factory):
    """No test sees the user's models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTCOLD_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def empty_store(tmp_path, monkeypatch):
    """For a test that stores something."""
    monkeypatch.setenv("HOTCOLD_HOME", str(tmp_path / "home"))


@pytest.fixture
def trusted(monkeypatch):
    """Every card counts as having passed its first-use check, so that no fallback hides a fault."""
    trials = [Trial(path=path, status="passed") for path in (PLAIN, *FAST_PATHS)]
    verdict = checking.Verdict(trials=trials, copy_bytes_per_second=5e11)
    monkeypatch.setattr(checking, "check", lambda *_, **__: verdict)


@pytest.fixture
def emulate(monkeypatch, tmp_path, trusted):
    """Installs emulated GPUs with so many free bytes each."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    monkeypatch.setattr(placements, "cache_root", lambda: tmp_path / "cache")

    def install(*free_bytes, **options):
        machine = Machine(*free_bytes, **options)
        monkeypatch.setattr(driver, "load", lambda: machine)
        return machine

    return install


@pytest.fixture
def gpus(request, trusted):
    """Emulated, or under `make test-gpu` real: then this gives None."""

    def provide(count=1, kind="ampere"):
        if not ON_REAL_GPU:
            return request.getfixturevalue("emulate")(*[2**33] * count, kind=kind)
        if kind != "ampere":
            pytest.skip("a real card is of its own kind")
        if len(driver.find_cards()) < count:
            pytest.skip(f"needs {count} GPUs")
        return None

    return provide


@pytest.fixture(scope="session")
def exported(tmp_path_factory, texts):
    """A folder with `model`, its `work` and its `export`. Shared: copy before changing."""
    import exportable

    @cache
    def export(family):
        folder = tmp_path_factory.mktemp(family)
        exportable.save_checkpoint(family, folder / "model")
        pipeline.trace(folder / "model", folder / "work", data=texts[0], tokens=1500)
        pipeline.export(folder / "work", folder / "export", recall=0.9)
        return folder

    return export


@pytest.fixture
def hardware(tmp_path):
    """With synchronising nearly free, even tiny layers are worth splitting."""
    profile = replace(PROFILES["rtx3060"], sync_seconds=1e-9, reserve_bytes=MIB)
    write_json(tmp_path / "hardware.json", profile)
    return str(tmp_path / "hardware.json")


@pytest.fixture
def in_float(monkeypatch):
    """Without the GPU's path that rounds to float16, and so can tip a neuron over a threshold."""
    monkeypatch.setenv(checking.PATHS_VARIABLE, ",".join(IN_FLOAT))


@pytest.fixture
def kind():
    """Of the emulated card. A test may parametrize it."""
    return "ampere"


@pytest.fixture
def hybrid(gpus, monkeypatch, kind):
    """A backend with one step. Emulated, every buffer is an allocation with guards of its own."""
    if machine := gpus(kind=kind):
        monkeypatch.setattr(
            Gpu, "allocate", lambda _, n, kind: machine.empty(n, kind) if n else None
        )

    def make(model, cut=None, dense_on_gpu=True, streams=False, fast=IN_FLOAT):
        neurons = model.ffns[0].neurons
        choice = Choice(dense_on_gpu, cut or Cut(neurons, neurons))
        hardware = replace(PROFILES["rtx3060"], cpu_multiplies_per_second=1e6 if streams else 1e15)
        backend = HybridBackend(
            CpuBackend(model, CONTEXT, 2), [choice], {0: 16 if machine else 2**28}, hardware, fast
        )
        return backend, ReferenceBackend(model, CONTEXT)

    return make


@pytest.fixture
def tight(bundle):
    """Options under which about half of the FFNs are on the disk."""
    opened = Bundle(bundle)
    ffns = sum(ffn.dense_bytes for ffn in opened.weights.ffns)
    size = all_in_ram(opened.layout.problem_of(opened.placement)).ram_bytes - ffns // 4
    return Devices(ram_budget=f"{size}B")
