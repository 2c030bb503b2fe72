"""Graphs, batches and streaming on whole models: the same results, from less of the host's work."""

import numpy as np
import pytest
from emulator import fake_cupy
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu import graphs
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.gpu.paths import ALL_FAST
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.model.batch import PIECE, Batch
from hotcold.runtime.model.blocks import CHUNK
from hotcold.runtime.model.forward import Model
from hotcold.solver.cost import Choice, Cut
from msgspec.structs import replace
from placed import HARDWARE
from random_blocks import CONTEXT, IN_FLOAT, Random, assert_close
from random_experts import expert_model, mixture

SPEC = mixture(40, 50, count=4, layers=2, shared=1)  # the shared one is routed for sure
WHOLE, SPLIT, CPU_LED = (
    Choice(True, Cut(200, 200)),
    Choice(True, Cut(70, 120)),
    Choice(False, Cut(70, 70)),
)
PROMPT = np.random.default_rng(0).integers(100, size=280).tolist()


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr("hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 6000)


def placed(first, second, fast=ALL_FAST, format="f16", head=True, hardware=HARDWARE):
    cpu, choices = CpuBackend(SPEC, CONTEXT, 1), [first, second, Choice(head)]
    backend = HybridBackend(cpu, choices, {0: 2**23}, hardware, fast)
    return Model(expert_model(Random(format), SPEC), backend)


def streams(model, together):
    caches = [model.new_cache() for _ in range(3)]
    for index, cache in enumerate(caches):
        model.prefill(cache, PROMPT[: index + 1])
    logits = []
    for step in range(3):  # enough for a graph to be captured, and then replayed
        appended = dict(zip(caches, ([step, 4], [5], [6, 7, step]), strict=True))
        if together:
            logits += list(model.forward(Batch.decode(appended)))
        else:
            logits += [
                model.decode(cache, token) for cache, own in appended.items() for token in own
            ]
    return np.array(logits)


@pytest.mark.parametrize("format", ["f16", "q4_0"])
@pytest.mark.parametrize("choices", [(WHOLE, SPLIT), (SPLIT, CPU_LED), (CPU_LED, WHOLE)])
def test_graphs_and_batches_change_no_bit(gpus, choices, format):
    gpus()
    plainly = streams(placed(*choices, ALL_FAST - {"graphs", "batches"}, format), together=False)
    assert np.array_equal(streams(placed(*choices, format=format), together=True), plainly)


def test_a_batch_reads_the_weights_once_on_both_sides(emulate, monkeypatch):
    machine, model = emulate(2**30), placed(SPLIT, SPLIT)
    caches, loaded, load = [model.new_cache() for _ in range(4)], [], CpuBackend.load
    monkeypatch.setattr(CpuBackend, "load", lambda *a: loaded.append(len(a[1])) or load(*a))
    model.forward(Batch.decode({cache: [1] for cache in caches}))
    assert set(loaded) == {4} and machine.counts["add_rows_batch"] == 2
    assert not any(machine.counts[name] for name in ("project", "activate_rows", "add_rows"))


@pytest.mark.parametrize(("choice", "most"), [(WHOLE, 3), (SPLIT, 3 + 2 * 5)])
def test_a_replayed_token_takes_few_calls(emulate, choice, most):
    def calls(fast):
        machine, model = emulate(2**30), placed(choice, choice, fast)
        cache = model.new_cache()
        for token in range(4):
            machine.counts.clear()
            model.decode(cache, token)
        return machine.counts["calls"]

    assert calls(ALL_FAST) <= most + 1 < calls(ALL_FAST - {"graphs"}) / 2


@pytest.mark.parametrize("head", [True, False])
def test_a_long_chunk_copies_the_cold_weights_once(emulate, head):
    def run(fast):
        machine, model = emulate(2**30), placed(SPLIT, SPLIT, fast, head=head, hardware=slow_cpu)
        machine.counts.clear()
        return model.prefill(model.new_cache(), PROMPT), machine.counts["repack"]

    slow_cpu = replace(HARDWARE, cpu_multiplies_per_second=1e9)
    (long, once), (short, twice) = run(IN_FLOAT), run(IN_FLOAT - {"streaming"})
    twin = Model(expert_model(Random("f16"), SPEC), ReferenceBackend(SPEC, CONTEXT))
    assert np.array_equal(long, short) and twice == 2 * once > 0
    assert_close(long, twin.prefill(twin.new_cache(), PROMPT), "q8_0")


def test_pieces_are_long_only_where_the_cpu_has_no_part_in_them(gpus):
    def pieces(*choices, speed=1e9):
        backend = placed(
            *choices, hardware=replace(HARDWARE, cpu_multiplies_per_second=speed)
        ).backend
        return backend.piece(alone=True), backend.piece(alone=False)

    gpus()
    assert pieces(SPLIT, WHOLE) == (CONTEXT, CONTEXT)
    assert pieces(WHOLE, WHOLE) == (CONTEXT, CHUNK)
    assert pieces(SPLIT, CPU_LED) == (CHUNK, CHUNK)
    assert pieces(SPLIT, SPLIT, speed=1e15) == pieces(WHOLE, Choice(False)) == (CHUNK, PIECE)


@pytest.mark.parametrize(
    "dropped", [None, "for the pinned memory", "for a free slot", "for the copy"]
)
def test_each_wait_in_the_ring_is_needed(emulate, dropped):
    machine = emulate(2**30)
    hardware = replace(HARDWARE, cpu_multiplies_per_second=1e9)
    plain, model = (
        placed(SPLIT, SPLIT, fast, hardware=hardware) for fast in (frozenset(), {"streaming"})
    )
    computing, copying = machine.streams[-2:]
    if dropped == "for the pinned memory":
        for slot in model.backend.workspaces[0].uploader.slots:
            slot.filled.synchronize = lambda: None
    elif dropped:
        (copying if dropped == "for a free slot" else computing).wait_event = lambda _: None
    for each in model, plain:
        each.prefill(each.new_cache(), PROMPT[:20])
    assert np.array_equal(model.backend.read(), plain.backend.read()) == (dropped is None)


@pytest.mark.parametrize("trouble", ["refused", "too many"])
def test_graphs_that_cannot_be_kept_change_nothing(emulate, monkeypatch, capsys, trouble):
    def refuse(work):
        raise RuntimeError("out of memory")

    machine = emulate(2**30)
    wanted = streams(placed(SPLIT, WHOLE), together=False)
    if trouble == "refused":
        monkeypatch.setattr(fake_cupy, "Graph", refuse)
    monkeypatch.setattr(graphs, "MOST_CAPTURED", 30)
    machine.counts.clear()
    model = placed(SPLIT, WHOLE)
    assert np.array_equal(streams(model, together=False), wanted)
    kept = model.backend.workspaces[0].gpu._graphs._seen.items()
    assert sum(len(run) for run, graph in kept if graph) <= 30
    assert capsys.readouterr().err.count("graphs are off") == (trouble == "refused")
    assert bool(machine.counts["graphs"]) == (trouble == "too many")
