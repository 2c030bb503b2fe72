"""A model whose layers differ, on the CPU and on GPUs, against the NumPy twin."""

import functools

import numpy as np
import pytest
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.card import Gpu
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.model.arranging import arrange
from hotcold.runtime.model.batch import Batch
from hotcold.runtime.model.forward import Model, watching
from hotcold.runtime.model.precision import NOTHING_NARROWED, Mix, matrix_format
from hotcold.runtime.placement.gpu_memory import SLACK
from hotcold.runtime.placement.layout import Layout
from hotcold.solver.cost import Choice, Cut, vram_by_gpu
from mixed import SELECTORS, SHORTCUTS, SPEC, mixed_model, mixed_parts
from msgspec.structs import replace
from placed import HARDWARE, everywhere
from random_blocks import IN_FLOAT

# The windows are 5 and 40, so the rings hold 196 and 231 positions.
CONTEXT, SLOTS = 300, 3
TOKENS = np.random.default_rng(0).integers(SPEC.vocabulary, size=CONTEXT).tolist()
OTHERS = TOKENS[::-1]


PLACEMENTS = {
    "whole": everywhere(SPEC, True, 1, 1),
    "led by the GPU": everywhere(SPEC, True, 0.3, 0.7),
    "led by the CPU": everywhere(SPEC, False, 0.4, 0.4),
    "two GPUs": [
        Choice(False, Cut(50, 50), gpu=1),
        Choice(True, Cut(0, 0)),
        Choice(True, gpu=1),
        Choice(False, Cut(0, 0)),
        Choice(True, Cut(11, 32), gpu=1),
        Choice(True, Cut(256, 256)),
        Choice(True, gpu=1),
    ],
}
EVERY_BACKEND = pytest.mark.parametrize("where", ["CPU", *PLACEMENTS])
CPU_AND_GPUS = pytest.mark.parametrize("where", ["CPU", "two GPUs"])


def planned_bytes(choices, weights, mix=NOTHING_NARROWED):
    layout = Layout.dense(SPEC)
    layout = Layout(SPEC, list(SELECTORS), layout.selected, layout.kept, mix)
    return vram_by_gpu(layout.problem(weights, CONTEXT, SLOTS, HARDWARE), choices)


@pytest.fixture
def load(gpus):
    def on(where, weights=None, planned=None):
        backend = CpuBackend(SPEC, CONTEXT, 2)
        if choices := PLACEMENTS.get(where):
            planned = planned or {choice.gpu: 2**23 for choice in choices}
            gpus(len(planned))
            backend = HybridBackend(backend, choices, planned, HARDWARE, IN_FLOAT)
        return Model(weights or mixed_model(), backend)

    return on


def twin():
    return Model(mixed_model(), ReferenceBackend(SPEC, CONTEXT))


def filled(model, tokens):
    cache = model.new_cache()
    model.forward(Batch.prefill(cache, tokens, logits=False))
    return cache


def assert_close(got, wanted):
    """Row by row. A key can round the other way to float16."""
    errors = np.linalg.norm(np.subtract(got, wanted), axis=-1) / np.linalg.norm(wanted, axis=-1)
    assert np.shape(got) == np.shape(wanted) and errors.max() < 2e-3


def assert_holds(model, cache, tokens):
    """It goes on as the twin does, which has seen only these tokens. That appends two more."""
    assert cache.length == len(tokens)
    plain = twin()
    wanted = plain.forward(Batch.decode({filled(plain, tokens): [7, 8]}, dense=True))
    assert_close(model.forward(Batch.decode({cache: [7, 8]}, dense=True)), wanted)


@EVERY_BACKEND
@pytest.mark.parametrize("prompt", [1, 7, 120])
def test_prefill_and_decode(load, where, prompt):
    def run(model):
        cache, kept = model.new_cache(), []
        watch = watching(lambda _, index, activity: kept.append(activity.kept.tolist()))
        logits = [model.prefill(cache, TOKENS[:prompt])]
        logits += [model.decode(cache, token, token == 3, watch) for token in (1, 2, 3)]
        return logits, kept

    (got, kept), (wanted, wanted_kept) = run(load(where)), run(twin())
    assert_close(got, wanted)
    assert kept == wanted_kept and len(kept) == 3 * len(SPEC.ffns)


@CPU_AND_GPUS
def test_shortcuts_are_taken_by_the_steps_on_the_cpu(load, where):
    """In a batch as singly, and with the bytes that the twin counts."""
    on_gpu = [
        choice.dense_on_gpu for choice in PLACEMENTS.get(where, everywhere(SPEC, False, 0, 0))
    ]
    coarse = [key for key in SHORTCUTS.coarse if not on_gpu[int(key[8])]]
    taken = replace(SHORTCUTS, coarse=coarse, shortlist=SHORTCUTS.shortlist * (not on_gpu[-1]))
    whole = mixed_parts(shortcuts=SHORTCUTS)
    parts = {
        part: {n: t for n, t in own.items() if "coarse" not in n or n in taken.tensors(SPEC, part)}
        for part, own in whole.items()
    }
    plain = Model(arrange(SPEC, parts, SELECTORS, taken), ReferenceBackend(SPEC, CONTEXT))

    def run(model):
        cache, read = filled(model, TOKENS[:9]), []

        def count(operation, batch):
            operation.run(batch)
            read.append(operation.read(batch))

        return [model.decode(cache, token, token == 3, count) for token in range(1, 6)], read

    model = load(where, mixed_model(shortcuts=SHORTCUTS))
    (got, read), (wanted, wanted_read) = run(model), run(plain)
    assert_close(got, wanted)
    assert read == wanted_read and read != run(twin())[1]
    together = model.forward(Batch.decode({filled(model, TOKENS[:9]): [1, 2]}))
    assert np.array_equal(together, got[:2])


@CPU_AND_GPUS
def test_rings_wrap_in_prefill_and_in_decoding(load, where):
    def run(model):
        cache = filled(model, TOKENS[:30])
        logits = [model.prefill(cache, TOKENS[30:228])]
        logits += list(model.forward(Batch.decode({cache: TOKENS[228:234]}, dense=True)))
        return [*logits, model.prefill(cache, TOKENS[234:])]

    assert_close(run(load(where)), run(twin()))


@EVERY_BACKEND
@pytest.mark.parametrize("dense", [False, True])
def test_the_rows_of_a_batch_equal_single_steps(load, where, dense):
    """A draft that is longer than a window and than the CPU's buffers, between two streams."""
    prompts, appended = (TOKENS[:2], TOKENS[:9], OTHERS[:4]), ([1], OTHERS[:17], [2, 3])
    model, plain = load(where), twin()
    caches, twins = ([filled(each, prompt) for prompt in prompts] for each in (model, plain))
    together = model.forward(Batch.decode(dict(zip(caches, appended, strict=True)), dense))
    assert [cache.length for cache in caches] == [3, 26, 6]

    def singly(model, caches):
        pairs = zip(caches, appended, strict=True)
        return [model.decode(cache, token, dense) for cache, own in pairs for token in own]

    assert_close(together, singly(plain, twins))
    for cache, prompt in zip(caches, prompts, strict=True):
        cache.truncate(len(prompt))
    assert np.array_equal(together, singly(model, caches))


@CPU_AND_GPUS
def test_truncating_goes_back_as_far_as_the_rings_reach(load, where):
    model = load(where)
    cache = filled(model, TOKENS[:240])
    shortest = 240 - 231 + 39  # the oldest position in the wider ring, and the rest of its window
    with pytest.raises(ValueError, match=f"{shortest} to 240"):
        cache.truncate(shortest - 1)
    cache.truncate(shortest)
    assert_holds(model, cache, TOKENS[:shortest])
    cache.truncate(0)
    model.prefill(cache, OTHERS[:3])
    assert_holds(model, cache, OTHERS[:3])


@CPU_AND_GPUS
def test_a_snapshot_brings_back_what_the_rings_have_lost(load, where):
    model = load(where)
    cache = filled(model, TOKENS[:20])
    snapshot = cache.snapshot()
    model.prefill(cache, OTHERS[:230])
    assert cache.shortest > 20
    cache.restore(snapshot)
    assert_holds(model, cache, TOKENS[:20])
    cache.restore(snapshot, 11)
    assert_holds(model, cache, TOKENS[:11])
    with pytest.raises(ValueError, match="cut shorter"):
        cache.restore(snapshot)


@CPU_AND_GPUS
def test_another_cache_can_start_from_a_snapshot(load, where):
    model = load(where)
    source, target = filled(model, TOKENS[:240]), filled(model, OTHERS[:9])
    snapshot = source.snapshot()
    model.prefill(source, TOKENS[240:260])
    for length in (240, snapshot.shortest):
        target.restore(snapshot, length)
        assert_holds(model, target, TOKENS[:length])
    assert_holds(model, source, TOKENS[:260])


@pytest.mark.parametrize("where", PLACEMENTS)
@pytest.mark.parametrize("weights", ["f16", "q8_0", "q4_0", "mixed", "mixed, even"])
def test_a_gpu_is_charged_the_bytes_that_it_allocates(load, monkeypatch, where, weights):
    narrowed = frozenset({"decoder.0/attention.qkv.weight", "decoder.1/ffn.0.gate.weight"})
    mix, weights = Mix(narrowed, even="even" in weights), weights.removesuffix(", even")
    stored = functools.cache(mixed_parts)
    parts = {
        part: {n: stored(matrix_format(part, n, weights, mix))[part][n] for n in names}
        for part, names in stored("f16").items()
    }
    choices = PLACEMENTS[where]
    planned = planned_bytes(choices, weights, mix)
    allocated, allocate = dict.fromkeys(planned, 0), Gpu.allocate

    def counting(gpu, count, dtype):
        allocated[gpu.index] += count * np.dtype(dtype).itemsize
        return allocate(gpu, count, dtype)

    monkeypatch.setattr(Gpu, "allocate", counting)
    model = load(where, arrange(SPEC, parts, SELECTORS), planned)
    caches = [filled(model, TOKENS[:2]) for _ in range(SLOTS)]
    caches[1].restore(caches[0].snapshot())
    model.decode(caches[1], 1)
    for gpu, size in planned.items():
        own = [choice for choice in choices if choice.uses_gpu and choice.gpu == gpu]
        alignment = SLACK * (1 + sum(choice.dense_on_gpu + bool(choice.cut) for choice in own))
        unused_final_norm = 0 if choices[-1] in own else 4 * SPEC.hidden
        assert allocated[gpu] == size - alignment - unused_final_norm
    if choices[1].dense_on_gpu:
        with pytest.raises(RuntimeError, match="more than its planned memory"):
            model.new_cache()
