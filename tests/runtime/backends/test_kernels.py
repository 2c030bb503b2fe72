"""The CPU backend against its NumPy twin, block by block."""

import mmap
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.jit import target
from hotcold.runtime.model.cache import Cache
from hotcold.runtime.model.formats import from_levels
from random_blocks import (
    CONTEXT,
    FORMATS,
    HEAD_FEATURES,
    KINDRED_FORMATS,
    LAYER,
    OTHER_ACTIVATIONS,
    RELATIVE,
    THOROUGH,
    Random,
    assert_close,
    attention_model,
    batch_of,
    compare_ffn,
    model_spec,
    run_attention,
    run_ffn,
    run_head,
    twins,
)

SIZES = [(1, 1), (7, 3), (32, 64), (96, 37), (257, 130), (576, 301), (768, 1030)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "neurons"), SIZES)
@pytest.mark.parametrize("chosen", ["empty", "single", "full", "predicted"])
def test_sparse_ffn(format, hidden, neurons, chosen):
    model, random = model_spec(hidden, neurons), Random(format)
    sets = {"empty": [], "single": [neurons - 1], "full": range(neurons), "predicted": None}
    weights, x = random.ffn(model, sets[chosen]), random.floats(1, hidden)
    (activity,) = compare_ffn(twins(model), weights, x, "sparse", format).activities
    if sets[chosen] is not None:
        assert list(np.flatnonzero(activity.selected)) == list(sets[chosen])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "neurons"), SIZES)
@pytest.mark.parametrize(
    ("tokens", "mode", "changes"),
    [
        (1, "dense", {"activation": "silu"}),
        (5, "prefill", {"activation": "gelu_tanh", "norm": LAYER}),
        (61, "prefill", {"gated": False}),
    ],
)
def test_dense_ffn(format, hidden, neurons, tokens, mode, changes):
    model, random = model_spec(hidden, neurons, **changes), Random(format)
    compare_ffn(twins(model), random.ffn(model), random.floats(tokens, hidden), mode, format)


@pytest.mark.parametrize("format", KINDRED_FORMATS)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (3, "dense"), (61, "prefill")])
def test_kindred_formats(format, tokens, mode):
    model, random = model_spec(580, 130), Random(format)
    compare_ffn(twins(model), random.ffn(model), random.floats(tokens, 580), mode, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["sparse", "dense"])
@pytest.mark.parametrize("predicted", [False, True])
def test_each_decoded_row_has_its_own_neurons(format, mode, predicted):
    model, random = model_spec(96, 301), Random(format)
    weights = random.ffn(model) if predicted else replace(random.ffn(model), predictor=None)
    compare_ffn(twins(model), weights, random.floats(19, 96), mode, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 3, "kv_heads": 3, "head_size": 6},
        {"heads": 9, "kv_heads": 3, "head_size": 64},
        {"heads": 2, "kv_heads": 1, "head_size": 290},
        RELATIVE,
        *HEAD_FEATURES,
        {"kv": "q8_0", "heads": 4, "kv_heads": 2, "head_size": 64, "window": 70},
        {"kv": "q8_0", "head_size": 90},
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_attention(format, changes, causal):
    model, random = attention_model(causal, **changes), Random(format)
    weights, x = random.attention(model.attentions[0]), random.floats(CONTEXT, 70)
    passes = [("dense", 1), ("prefill", 149), ("dense", 3), ("prefill", 1), ("prefill", 140)]
    passes += [("dense", 1), ("prefill", 5)]
    assert_close(*(run_attention(backend, weights, x, passes) for backend in twins(model)), format)


def test_positions_before_the_window_are_not_read():
    model, random = attention_model(True, window=20), Random("f16")
    backend, x = CpuBackend(model, CONTEXT, 2), random.floats(61, 70)
    block, results = backend.device(0).attention(random.attention(model.attentions[0])), []
    cache = Cache({"attention": (model.attentions[0], block.new_state())}, CONTEXT)
    prompt, step = batch_of("prefill", 60, 0, cache), batch_of("dense", 1, 60, cache)
    backend.load(prompt, x[:60])
    block.attend(prompt)
    for poisoned in (0, 41, 42):
        cache.states["attention"].rows[:, :poisoned] = 0xFF  # which is a NaN
        backend.load(step, x[60:])
        block.attend(step)
        results.append(backend.read())
    assert np.array_equal(results[0], results[1]) and not np.array_equal(results[0], results[2])


@pytest.mark.parametrize("changes", OTHER_ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (1, "dense"), (9, "prefill")])
def test_other_activations(changes, tokens, mode):
    model, random = model_spec(96, 301, **changes), Random("f16")
    compare_ffn(twins(model), random.ffn(model), random.floats(tokens, 96), mode, "f16")


def test_drelu_skips_the_down_row_where_up_gives_zero():
    model, random = model_spec(96, 301, activation="drelu"), Random("f16")
    weights, x, (fast, plain) = random.ffn(model), random.floats(1, 96), twins(model)
    wanted = run_ffn(plain, weights, x, "sparse")
    idle = wanted.activities[0].activations == 0
    assert (idle & wanted.activities[0].kept).any()
    weights.down.matrix.data[idle] = 0xFF  # NaNs
    assert_close(run_ffn(fast, weights, x, "sparse").added, wanted.added, "f16")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("mode", "rows"), [("prefill", 1), ("dense", 3)])
def test_head(format, mode, rows):
    model, random = model_spec(300), Random(format)
    norm, matrix, x = random.norm(300), random.linear(101, 300).matrix, random.floats(3, 300)
    got, wanted = (run_head(backend, norm, matrix, x, mode) for backend in twins(model))
    assert got.shape == (rows, 101)
    assert_close(got, wanted, format)


@pytest.mark.parametrize(
    ("format", "level"),
    [("q8_0", -128), ("mxfp4", 12), ("nl4", 29), ("nl4", -32), ("nl3", 12), ("nl2", 9)],
)
def test_the_largest_levels_overflow_nothing(format, level):
    model, random = model_spec(256, 16), Random(format)
    weights = random.ffn(model, range(16))
    weights.norm.gain[:] = 1
    for linear in weights.gate, weights.up, weights.down:
        scales = np.full((16, 8), np.sign(level) / 2**12)
        linear.matrix.data[:] = from_levels(np.full((16, 8, 32), level), scales, format)
    compare_ffn(twins(model), weights, np.ones((1, 256), np.float32), "sparse", format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (70, "prefill")])
def test_thread_count_changes_no_bit(format, tokens, mode):
    model, random = model_spec(576, 1030), Random(format)
    weights, x = random.ffn(model), random.floats(tokens, 576)
    backends = [CpuBackend(model, CONTEXT, threads) for threads in (1, 2, 5)]
    first, *others = (run_ffn(backend, weights, x, mode).added for backend in backends)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["dense", "prefill"])
def test_other_tokens_change_no_bit(format, mode):
    """Fifteen take every size of tile."""
    model, random = model_spec(576, 1030), Random(format)
    weights, x, backend = random.ffn(model), random.floats(15, 576), CpuBackend(model, CONTEXT, 2)
    alone = [run_ffn(backend, weights, row[None], mode).added[0] for row in x]
    assert np.array_equal(run_ffn(backend, weights, x, mode).added, alone)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("format", FORMATS + KINDRED_FORMATS)
def test_unselected_rows_and_bytes_past_a_row_are_never_read(format):
    """Each row ends at a page that cannot be read, and unselected rows cannot be read at all."""
    import ctypes

    model, random, chosen = model_spec(288, 40), Random(format), [0, 5, 6, 17, 39]
    weights, x = random.ffn(model, chosen), random.floats(1, 288)

    def fenced(linear):
        page, matrix = mmap.PAGESIZE, linear.matrix
        pages = np.frombuffer(mmap.mmap(-1, 2 * page * matrix.rows), np.uint8).reshape(-1, page)
        rows = pages[::2, page - matrix.row_bytes :]
        rows[:] = matrix.data
        for index in set(range(len(pages))) - {2 * neuron for neuron in chosen}:
            address = ctypes.c_void_p(pages[index].ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        return replace(linear, matrix=replace(matrix, data=rows))

    guarded = replace(
        weights, gate=fenced(weights.gate), up=fenced(weights.up), down=fenced(weights.down)
    )
    fast, plain = twins(model)
    wanted = run_ffn(plain, weights, x, "sparse").added
    assert_close(run_ffn(fast, guarded, x, "sparse").added, wanted, format)


def test_positions_outside_the_cache_are_refused():
    backend = CpuBackend(model_spec(8), CONTEXT, 1)
    with pytest.raises(IndexError):
        backend.load(batch_of("prefill", 2, CONTEXT - 1), np.zeros((2, 8)))


@pytest.mark.parametrize(
    ("kernels", "environment"),
    [
        ("portable", {"NUMBA_CPU_NAME": "generic"}),
        ("avx2", {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}),
    ],
)
def test_on_lesser_processors(kernels, environment):
    if kernels == target.KERNELS or not target.AVX2:
        pytest.skip("this processor already runs those kernels, or cannot")
    # Each format is compiled anew, so the quick suite takes halves and one that has blocks.
    repeating = ["q8_0", "q4_0", "nl4", *KINDRED_FORMATS, "768-1030", "(attention and nl3)"]
    skipped = " or ".join(["lesser", *([] if THOROUGH else repeating)])
    script = (
        "import sys, pytest; from hotcold.runtime.jit.target import KERNELS;"
        f"assert KERNELS == {kernels!r};"
        f"sys.exit(pytest.main(['-qx', {__file__!r}, '-k', 'not ({skipped})']))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
