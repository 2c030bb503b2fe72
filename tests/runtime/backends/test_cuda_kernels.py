"""The CUDA kernels: run against their NumPy twins."""

import inspect
import re
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
from emulator import fake_cupy
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu import driver, source
from hotcold.runtime.backends.gpu.card import Gpu
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.solver.cost import Choice, Cut
from hotcold.solver.hardware import PROFILES
from random_blocks import (
    CONTEXT,
    FORMATS,
    HEAD_FEATURES,
    KINDRED_FORMATS,
    LAYER,
    OTHER_ACTIVATIONS,
    RELATIVE,
    Random,
    assert_close,
    attention_model,
    compare_ffn,
    model_spec,
    run_attention,
    run_head,
)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("hidden", "neurons"), [(1, 1), (7, 3), (96, 37), (257, 130), (1100, 70), (32, 8300)]
)
@pytest.mark.parametrize("chosen", ["empty", "single", "full", "predicted"])
def test_sparse_ffn(hybrid, format, hidden, neurons, chosen):
    model, random = model_spec(hidden, neurons), Random(format)
    sets = {"empty": [], "single": [neurons - 1], "full": range(neurons), "predicted": None}
    compare_ffn(
        hybrid(model), random.ffn(model, sets[chosen]), random.floats(1, hidden), "sparse", format
    )


@pytest.mark.parametrize(
    "formats",
    [*((f, f, f) for f in KINDRED_FORMATS), ("nl2", "q4_0", "q8_0"), ("nl4", "q3", "nl3")],
)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (70, "prefill")])
def test_gate_up_and_down_each_in_any_format(hybrid, monkeypatch, formats, tokens, mode):
    monkeypatch.setattr("hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 9000)
    model = model_spec(290, 150)
    first, second, third = (Random(format).ffn(model) for format in formats)
    weights, x = replace(first, up=second.up, down=third.down), Random("f16").floats(tokens, 290)
    compare_ffn(hybrid(model, Cut(41, 100), True, True), weights, x, mode, formats[0])


@pytest.mark.parametrize("changes", OTHER_ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "mode"), [(1, "sparse"), (1, "dense"), (9, "prefill")])
def test_other_activations(hybrid, changes, tokens, mode):
    model, random = model_spec(96, 150, **changes), Random("f16")
    backends = hybrid(model, Cut(70, 100))
    compare_ffn(backends, random.ffn(model), random.floats(tokens, 96), mode, "f16")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("cut", "dense_on_gpu"),
    [(Cut(150, 150), True), (Cut(41, 41), True), (Cut(41, 100), True), (Cut(0, 150), True),
     (Cut(0, 0), True), (Cut(41, 41), False), (Cut(150, 150), False)],
)  # fmt: skip
@pytest.mark.parametrize(
    ("tokens", "mode", "streams", "changes"),
    [
        (1, "sparse", False, {}),
        (1, "sparse", False, {"activation": "gelu_tanh", "gated": False, "norm": LAYER}),
        (1, "dense", False, {"activation": "silu"}),
        (1, "prefill", False, {}),
        (5, "prefill", False, {"gated": False, "norm": LAYER}),
        (70, "prefill", True, {"activation": "silu"}),
    ],
)
def test_ffn_however_it_is_split(
    hybrid, monkeypatch, format, cut, dense_on_gpu, tokens, mode, streams, changes
):
    monkeypatch.setattr(
        "hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 9000
    )  # several runs of rows
    model, random = model_spec(290, 150, **changes), Random(format)
    backends = hybrid(model, cut, dense_on_gpu, streams)
    compare_ffn(backends, random.ffn(model), random.floats(tokens, 290), mode, format)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 3, "kv_heads": 3, "head_size": 6},
        {"heads": 4, "kv_heads": 2, "head_size": 64},
        {"heads": 2, "kv_heads": 1, "head_size": 256},
        RELATIVE,
        *HEAD_FEATURES,
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_attention(hybrid, format, changes, causal):
    model, random = attention_model(causal, **changes), Random(format)
    weights, x = random.attention(model.attentions[0]), random.floats(90, 70)
    passes = [("dense", 1), ("prefill", 69), ("dense", 2), ("prefill", 1), ("prefill", 17)]
    assert_close(*(run_attention(backend, weights, x, passes) for backend in hybrid(model)), format)


@pytest.mark.parametrize("window", [1, 20])
def test_a_windows_ring_wraps(hybrid, window):
    """In decoding with one window, and in a whole chunk with the other. Neither writes outside."""
    model, random = attention_model(True, window=window), Random("f16")
    weights, x = random.attention(model.attentions[0]), random.floats(CONTEXT, 70)
    passes = [("prefill", 102), ("prefill", 192), ("dense", 6)]
    if window == 1:
        passes = [("prefill", 190), ("dense", 4), ("prefill", 106)]
    assert weights.spec.capacity(CONTEXT) == window + 191
    got, wanted = (run_attention(backend, weights, x, passes) for backend in hybrid(model))
    np.testing.assert_allclose(got, wanted, atol=0.003)
    assert_close(got, wanted, "f16")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", ["prefill", "dense"])
def test_head(hybrid, format, mode):
    model, random = model_spec(70), Random(format)
    norm, matrix, x = random.norm(70), random.linear(101, 70).matrix, random.floats(3, 70)
    assert_close(*(run_head(backend, norm, matrix, x, mode) for backend in hybrid(model)), format)


def test_launch_arguments_are_checked(emulate):
    emulate(2**20, 2**20)
    other, gpu = Gpu(1, 1024).allocate(8, np.float32), Gpu(0, 1024)
    floats = gpu.allocate(8, np.float32)
    good = (floats, 8, 8, True, None, floats, 1)
    gpu.bind("merge", (1,), *good)
    wrong = [other, floats[::2], floats.view(np.uint8), np.zeros(8, np.float32), 0]
    for arguments in [good[1:], (floats, 8.0, *good[2:]), *((first, *good[1:]) for first in wrong)]:
        with pytest.raises(TypeError):
            gpu.bind("merge", (1,), *arguments)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("if (index >= rows * blocks) return;", "if (index > rows * blocks) return;"),
        ("if (own < count && first_token", "if (own < count - 1 && first_token"),
        ("    __syncthreads();\n    return {dynamic_shared", "    return {dynamic_shared"),
        ("source) own[token] = total;", "source) own[token] = warp_sum(total);"),
    ],
    ids=["index past the end", "last row left out", "no barrier", "divergent shuffle"],
)
def test_planted_kernel_faults_are_caught(emulate, monkeypatch, right, wrong):
    assert right in source.source()
    machine = emulate(2**30, only=("repack", "activate_rows", "add_rows", "merge", "copy_words"))
    monkeypatch.setattr(driver, "source", lambda: source.source().replace(right, wrong))
    monkeypatch.setattr(Gpu, "allocate", lambda _, n, kind: machine.empty(n, kind) if n else None)
    model, random = model_spec(300, 50), Random("f16")
    cpu, choices = CpuBackend(model, CONTEXT, 1), [Choice(True, Cut(50, 50))]
    backends = (
        HybridBackend(cpu, choices, {0: 16}, PROFILES["rtx3060"]),
        ReferenceBackend(model, CONTEXT),
    )
    with pytest.raises((AssertionError, fake_cupy.KernelFault)):
        compare_ffn(backends, random.ffn(model), random.floats(1, 300), "dense", "f16")


def parameters(function):
    """Compiled functions give their signatures only in their docstrings."""
    try:
        return [name for name in inspect.signature(function).parameters if name != "self"]
    except ValueError:
        listed = function.__doc__.partition("\n")[0].partition("(")[2]
        return [
            n for n in re.findall(r"(\w+)(?:=[^,]*)?(?:,|\)(?: ->.*)?$)", listed) if n != "self"
        ]


def test_the_double_has_cupys_signatures():
    cupy, cupyx = pytest.importorskip("cupy"), pytest.importorskip("cupyx")
    machine = fake_cupy.Machine(0)
    pairs = [
        (machine.cupyx.empty_pinned, cupyx.empty_pinned),
        (fake_cupy.Graph.launch, cupy.cuda.Graph.launch),
        (fake_cupy.RawKernel.__call__, cupy.RawKernel.__call__),
        (
            machine.cupy.get_default_memory_pool().free_all_blocks,
            cupy.cuda.MemoryPool.free_all_blocks,
        ),
    ]
    paths = """empty get_default_memory_pool RawModule RawModule.get_function ndarray.set
        ndarray.get ndarray.view cuda.Device cuda.Device.use cuda.Event cuda.Event.synchronize
        cuda.Stream cuda.Stream.record cuda.Stream.synchronize cuda.get_elapsed_time
        cuda.Stream.wait_event cuda.Stream.begin_capture cuda.Stream.end_capture
        cuda.runtime.getDeviceCount cuda.runtime.getDeviceProperties cuda.runtime.memGetInfo"""
    for path in paths.split():
        pairs.append((attrgetter(path)(machine.cupy), attrgetter(path)(cupy)))
    for double, real in pairs:
        assert parameters(double) == parameters(real)[: len(parameters(double))], real
    assert isinstance(cupy.cuda.Stream.done, property)
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)
