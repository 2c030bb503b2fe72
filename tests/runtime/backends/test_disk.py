"""The disk tier gives what RAM gives, reads no more than it needs, and fails clearly."""

import errno
import os
import re
import sys
import time

import numpy as np
import pytest
from hotcold import pipeline
from hotcold.runtime import Devices, Engine, HotcoldError
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.engine import load_model
from hotcold.runtime.generate.runner import Runner
from hotcold.runtime.loading import building
from hotcold.runtime.model.forward import Model, watching
from hotcold.runtime.placement.budget import parse_size
from hotcold.runtime.system import linux_aio
from hotcold.runtime.system.direct_files import DirectFile, merged
from hotcold.runtime.system.disk_folder import disk_folder
from hotcold.solver.cost import Choice, Cut, all_in_ram, total_cost
from hotcold.solver.spill import Spill
from msgspec.structs import replace
from on_disk import spilled, with_choices
from placed import assert_same_logits, logits_of
from same_weights import SameWeights, assert_computes_the_same


@pytest.mark.parametrize("name", ["llama-relu", "llama-silu", "opt", "t5"])
@pytest.mark.parametrize(
    "spills",
    [
        (Spill(310, True, 30), Spill(330, False, 9)),
        (Spill(330, True), Spill(1, False, 1)),
        (None, Spill(97, True, 97)),
        (Spill(200, True, gates_apart=True), Spill(150, True, run=32)),
    ],
)
def test_logits_equal_those_from_ram(prepared, name, spills):
    bundle = Bundle(prepared(name).bundle)
    wanted = logits_of(load_model(bundle, 256))
    np.testing.assert_array_equal(logits_of(spilled(bundle, spills)), wanted)


def test_a_layer_larger_than_the_buffer_is_read_in_turns(prepared, monkeypatch):
    bundle, spills = (
        Bundle(prepared("llama-relu").bundle),
        (Spill(320, True, 30), Spill(310, False, 9)),
    )
    models, seen = [spilled(bundle, spills)], []
    monkeypatch.setattr("hotcold.solver.spill._LARGEST_BUFFER", 50_000)
    models.append(windowed := spilled(bundle, spills))
    assert min(len(layer.windows) for layer in windowed.backend.layers.values()) >= 3
    for model in models:
        model.decode(model.new_cache(), 7, intercept=watching(lambda *given: seen.append(given[2])))
    for whole, in_turns in zip(seen[:2], seen[2:], strict=True):
        assert whole.kept.any() and (whole.kept == in_turns.kept).all()
        np.testing.assert_allclose(in_turns.activations, whole.activations, atol=1e-3)
    assert models[0].backend.tier.missed_neurons == windowed.backend.tier.missed_neurons
    assert_same_logits(bundle, windowed)


@pytest.mark.parametrize(("weights", "size"), [("mxfp4", 51), ("nl3", 39)])
def test_rows_of_an_odd_length(checkpoint, tmp_path, weights, size):
    pipeline.prepare(checkpoint("llama-relu"), tmp_path / "b", dense=True, weights=weights)
    bundle = Bundle(tmp_path / "b")
    assert bundle.parts["decoder.0"]["ffn.0.down.weight"].row_bytes == size
    model = spilled(bundle, (Spill(310, True, 30), Spill(330, False, 9)))
    assert_computes_the_same(model, SameWeights("llama-relu", bundle.folder))


@pytest.mark.parametrize("dense_on_gpu", [False, True])
def test_three_tiers_in_one_layer(prepared, gpus, dense_on_gpu):
    gpus()
    bundle = Bundle(prepared("llama-relu").bundle)
    choices = [Choice(dense_on_gpu, Cut(41, 41), 0, Spill(280, g, 20)) for g in (True, False)]
    model = with_choices(bundle, choices)
    in_ram = [replace(choice, spill=None) for choice in model.backend.choices]
    hybrid = HybridBackend(
        CpuBackend(bundle.spec, 256, 1), in_ram, {0: 2**23}, model.backend.hardware
    )
    wanted = logits_of(Model(bundle.weights, hybrid), 60)
    np.testing.assert_allclose(logits_of(model, 60), wanted, atol=0.002)


@pytest.mark.parametrize("gates", [True, False])
def test_only_needed_neurons_are_fetched_and_a_prompt_reads_each_once(prepared, gates):
    bundle, needed = Bundle(prepared("llama-relu").bundle), []
    model = spilled(bundle, (Spill(330, gates), Spill(330, gates)))
    cache, tier = model.new_cache(), model.backend.tier
    (section,) = model.backend.slots
    model.prefill(cache, list(range(3, 203)))
    units = len(section.units(range(330)))
    assert tier.missed_neurons == 2 * 2 * units * section.group  # two chunks of two layers
    assert tier.queue.planned <= 2 * 2 * 2 and tier.traffic.slow_bytes == 0

    def note(_, __, activity):
        neurons = np.flatnonzero(activity.selected if gates else activity.kept)
        needed.append(len(set(neurons // section.group)) * section.unit_bytes)

    model.decode(cache, 7, intercept=watching(note))
    assert 0 < tier.traffic.missed_bytes == sum(needed) <= tier.traffic.slow_bytes


@pytest.mark.parametrize("seed", range(5))
def test_merged_reads_cover_what_is_wanted_and_skip_long_gaps(seed):
    random = np.random.default_rng(seed)
    size, gap = int(random.integers(100, 9000)), int(random.integers(0, 20_000))
    starts = size * np.flatnonzero(random.random(600) < random.random())
    reads, covered, wanted = merged(starts, size, gap, 512), *np.zeros((2, 601 * size + 512), bool)
    for offset, length in reads:
        covered[offset : offset + length] = True
    for start in starts:
        wanted[start : start + size] = True
    assert covered[wanted].all() and not (reads % 512).any()
    apart = np.diff(starts) - size
    assert covered.sum() <= wanted.sum() + apart[apart <= gap + 1024].sum() + 1024 * len(reads)
    assert len(reads) <= 1 + (apart > gap).sum() + starts[-1] // 2**20


@pytest.mark.parametrize("missing", ["aio", "direct", "the flag"])
def test_systems_with_less(prepared, monkeypatch, missing):
    real_open = os.open

    def open_plainly(path, flags, *arguments, **options):
        if flags & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(linux_aio, "open_queue", lambda *_, **__: None)
    if missing == "direct":
        monkeypatch.setattr(os, "open", open_plainly)
    if missing == "the flag":
        monkeypatch.delattr(os, "O_DIRECT", raising=False)
    bundle, read = Bundle(prepared("llama-relu").bundle), DirectFile.read_into
    # So that a kernel that did not wait would find the last token's rows.
    monkeypatch.setattr(DirectFile, "read_into", lambda *given: time.sleep(0.002) or read(*given))
    assert_same_logits(bundle, spilled(bundle, (Spill(310, True, 30), Spill(330, False))))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids the write")
@pytest.mark.parametrize("keep", [0, 5000, 0.9])
def test_a_file_cut_short_is_an_error_and_is_rebuilt(bundle, tight, keep):
    engine = Engine(bundle, devices=tight)
    wanted = engine.generate("a b c", max_tokens=5).token_ids
    assert wanted == Engine(bundle).generate("a b c", max_tokens=5).token_ids
    for path in disk_folder().glob("*.v2"):
        os.truncate(path, int(keep * path.stat().st_size) if keep < 1 else keep)
    with pytest.raises(HotcoldError, match="cut short"):
        engine.generate("d e f", max_tokens=5)
    assert Engine(bundle, devices=tight).generate("a b c", max_tokens=5).token_ids == wanted


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids the write")
@pytest.mark.parametrize("aio", [True, False])
def test_a_read_error_is_reported_and_leaves_nothing_wrong_behind(bundle, tight, monkeypatch, aio):
    if not aio:
        monkeypatch.setattr(linux_aio, "open_queue", lambda *_, **__: None)
    engine, wanted = Engine(bundle, devices=tight), Engine(bundle).generate("a b", max_tokens=9)
    tables = engine._runner.scheduler._model.backend.tier.queue.tables.values()
    readable = {table.file: os.dup(table.file.descriptor) for table in tables}

    def break_the_disk(_):
        for file in readable:
            with file.path.open("ab") as unreadable:
                os.dup2(unreadable.fileno(), file.descriptor)

    with pytest.raises(HotcoldError, match=r"Cannot read .* Check the disk"):
        engine.generate("a b", max_tokens=9, on_text=break_the_disk)
    for file, descriptor in readable.items():
        os.dup2(descriptor, file.descriptor)
        os.close(descriptor)
    assert engine.generate("a b", max_tokens=9).token_ids == wanted.token_ids


def test_a_disk_that_fills_is_an_error_and_leaves_no_file(bundle, tight, monkeypatch):
    def fill_up(_):
        yield np.zeros(4096, np.uint8)
        raise OSError(errno.ENOSPC, "No space left on device")

    Engine(bundle, devices=tight)  # which measures the disk
    for path in disk_folder().glob("*.v2"):
        path.unlink()
    before = set(disk_folder().iterdir())
    monkeypatch.setattr("hotcold.runtime.backends.disk.neuron_files._Copy._pieces", fill_up)
    with pytest.raises(HotcoldError, match=r"No space left.*HOTCOLD_DISK"):
        Engine(bundle, devices=tight)
    assert set(disk_folder().iterdir()) == before


def test_a_damaged_layer_is_not_copied(bundle, tight):
    for path in disk_folder().glob("*.v2"):
        path.unlink()
    for path in bundle.glob("decoder.*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    with pytest.raises(HotcoldError, match="hash differs"):
        Engine(bundle, devices=tight)


def test_too_small_a_budget_names_the_smallest_that_works(hotcold, bundle):
    command = ("generate", bundle, "-p", "a", "-n", 3, "--json", "--ram-budget")
    refused = hotcold(*command, "1KiB")
    refused.assert_refused("smallest --ram-budget")
    least = parse_size(re.search(r"works is (\w+)", refused.err)[1], "size")
    assert (
        hotcold(*command, f"{least}B").json["token_ids"] == hotcold(*command, 1).json["token_ids"]
    )
    hotcold(*command, f"{least - 1024}B").assert_refused("smallest --ram-budget")


def test_a_solved_budget_holds_until_another_is_given(hotcold, bundle, tight):
    plan = hotcold("solve", bundle, "--ram-budget", tight.ram_budget, "--json").json
    assert plan["disk_bytes"] > 0 and plan["ram_bytes"] <= plan["ram_budget"]
    assert "On disk" in hotcold("inspect", bundle).out
    runner = Runner(bundle, slots=None)
    assert runner.slots == 1 and "read from the disk" in runner.notice
    opened = Bundle(bundle)
    placement = building.load(opened, 256, 1, Devices(), slots=1).placement
    cost = total_cost(opened.layout.problem_of(placement), placement.choices)
    assert cost.ram_bytes <= plan["ram_budget"]
    assert building.load(opened, 128, 1, Devices(ram_budget=1)).placement is None


def test_the_default_budget_is_the_ram_at_hand(bundle, tight, monkeypatch):
    for module in ("loading.placements", "placement.budget"):
        size = parse_size(tight.ram_budget, "size")
        monkeypatch.setattr(f"hotcold.runtime.{module}.ram_at_hand", lambda size=size: size)
    assert pipeline.solve(bundle)["disk_bytes"] > 0
    assert "read from the disk" in Engine(bundle).notice
    monkeypatch.undo()
    assert "disk" not in Engine(bundle).notice


def test_what_is_held_in_ram_is_what_was_planned(bundle, tight):
    opened = Bundle(bundle)
    loaded = building.load(opened, 256, 1, tight)
    backend, problem = loaded.model.backend, opened.layout.problem_of(loaded.placement)
    whole = sum(layer.weights.dense_bytes for layer in backend.layers.values())
    gates = sum(
        layer.weights.gate.bytes * (not layer.residents[0].units.section.gates)
        for layer in backend.layers.values()
    )
    saved = whole - gates - sum(slots.memory.nbytes for slots in backend.slots.values())
    planned = (
        all_in_ram(problem).ram_bytes - total_cost(problem, loaded.placement.choices).ram_bytes
    )
    assert 0 <= saved - planned <= 0.03 * whole  # the tables of where each unit is


def test_bench_compares_with_a_dense_plan_and_random_residents(hotcold, bundle, tight, monkeypatch):
    pytest.importorskip("gguf", reason="needs the full install")
    monkeypatch.setattr("hotcold.pipeline.bench.run.cache_root", lambda: bundle.parent)
    options = ("--ram-budget", tight.ram_budget, "--rounds", 1, "-n", 128, "--prompt-tokens", 128)
    ours, dense, random = hotcold("bench", bundle, *options, "--json").json["results"]
    assert (dense["engine"], random["engine"]) == ("hotcold-dense", "hotcold-random")
    assert ours["selected_share"] == pytest.approx(random["selected_share"], rel=0.02)
    assert 0 < ours["disk"]["neurons_per_token"] <= random["disk"]["neurons_per_token"]
    assert ours["disk"]["bytes"] == random["disk"]["bytes"] >= dense["disk"]["bytes"]
    shuffled = load_model(Bundle(bundle.parent / "bench" / "shuffled"), 256)
    assert_same_logits(Bundle(bundle), shuffled)
