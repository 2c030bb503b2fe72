"""Mixers, framed blocks and today's attention and experts on the GPU, against the NumPy twin."""

import numpy as np
import pytest
from hotcold.runtime import HotcoldError
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.card import Gpu
from hotcold.runtime.backends.gpu.driver import CudaUnavailable
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.twin import ReferenceBackend
from hotcold.runtime.model.backend import Rows
from hotcold.runtime.model.blocks import ExpertsSpec, MlpSpec, RotarySpec
from hotcold.runtime.model.forward import Model, watching
from hotcold.runtime.model.mixers import ConvolutionSpec, DeltaNetSpec, Mamba2Spec, TokenInputSpec
from hotcold.runtime.model.selector import Selector
from hotcold.runtime.model.spec import LayerSpec, ModelSpec
from hotcold.runtime.placement.budget import Budget, place
from hotcold.runtime.placement.gpu_memory import ALIGNMENT, SLACK
from hotcold.runtime.placement.stored import read_placement
from hotcold.runtime.system.files import write_json
from hotcold.solver.cost import Choice, Cut, total_cost
from mixed import HIDDEN, LAYER, RMS, attention, ffn, layer
from msgspec.structs import replace
from placed import HARDWARE, everywhere, within_plan
from random_blocks import CONTEXT, Random, assert_close, attention_model, batch_of, run_attention
from random_models import layout_of, random_model

SIZES = {"hidden": HIDDEN, "norm": RMS}
MAMBA = Mamba2Spec(**SIZES, taps=4, heads=4, groups=2, key_size=17, value_size=9)
MIXERS = {
    "convolution": ConvolutionSpec(**SIZES, taps=3, convolution_bias=True, bias=True),
    "one tap": ConvolutionSpec(**SIZES, taps=1),
    "Mamba-2": replace(MAMBA, value_size=40, convolution_bias=True),
    "the widest keys": replace(MAMBA, heads=1, groups=1, key_size=256, value_size=260, taps=2),
    "DeltaNet": DeltaNetSpec(**SIZES, taps=4, heads=4, groups=2, key_size=21, value_size=33),
}
SIGMOID = ExpertsSpec(count=5, routed=3, shared=1, weighting="normalized-sigmoid", scale=2.5)
SOFTMAX = ExpertsSpec(count=5, routed=2, weighting="normalized-softmax", bias=True)
BESIDE = MlpSpec(**SIZES, neurons=70, activation="gelu_tanh", gated=True, output_norm=True)
LATENT = ffn(100, "relu2", gated=False, experts=replace(SIGMOID, choice_bias=True))
FFNS = {
    "latent": (replace(LATENT, hidden=37, outer=HIDDEN), Selector(kind="predicted", width=32)),
    "ungated": (replace(LATENT, bias=True), Selector(kind="gate-first")),
    "clamped": (
        ffn(100, "clamped", activation_threshold=0.7, bias=True, experts=SOFTMAX),
        Selector(kind="contribution"),
    ),
    "beside": (
        ffn(100, "silu", norm=LAYER, output_norm=True, beside=BESIDE, sum_norm=True,
            experts=replace(SIGMOID, weighting="softmax", shared_gate=True, bias=True)),
        Selector(kind="contribution"),
    ),
}  # fmt: skip
PLAIN = layer(attention(1, 1, 8), ffn(8, "relu"))


def model_of(*layers):
    sizes = {"vocabulary": 16, "hidden": HIDDEN, "max_context": CONTEXT}
    return ModelSpec(**sizes, tied_head=False, final_norm=RMS, decoder=layers)


def whole(spec):
    return everywhere(spec, True, 1, 1)


BORROWING = model_of(
    layer(attention(2, 1, 16, window=3, head_norms=True, value_norm=True, output_norm=True)),
    layer(MAMBA),
    LayerSpec(
        blocks=(
            attention(3, 1, 16, window=3, head_norms=True, gated=True, sinks=True, lender=0),
            FFNS["beside"][0],
            TokenInputSpec(**SIZES, vocabulary=16, size=20, activation="gelu", output_norm=True),
        ),
        scaled=True,
    ),
    layer(replace(FFNS["latent"][0], bias=True)),
)
ON_TWO_GPUS = [
    Choice(True, gpu=1),
    Choice(True),
    Choice(True, Cut(30, 70), gpu=1),
    Choice(False, Cut(50, 50)),
    Choice(True),
]


@pytest.fixture
def guarded(gpus, monkeypatch):
    """Emulated, every buffer is an allocation with guards of its own."""
    if machine := gpus(1):
        monkeypatch.setattr(
            Gpu, "allocate", lambda _, n, kind: machine.empty(n, kind) if n else None
        )


def compare(weights, choices, run):
    twin = Model(weights, ReferenceBackend(weights.spec, CONTEXT))
    model = within_plan(weights, layout_of(weights.spec), choices, CONTEXT, slots=2)
    got, wanted = np.array(run(model)), np.array(run(twin))
    np.testing.assert_allclose(got, wanted, atol=2e-3 * wanted.std())


@pytest.mark.parametrize("name", MIXERS)
def test_a_mixers_state_carries_over_and_is_copied_restored_and_emptied(guarded, name):
    def run(model):
        cache, other = model.new_cache(), model.new_cache()
        logits = [model.prefill(cache, [1, 2]), model.prefill(cache, [3, 4, 5, 6, 7])]
        snapshot = cache.snapshot()
        logits.append(model.decode(cache, 8))
        other.restore(snapshot)
        logits.append(model.decode(other, 9))
        key = "decoder.1/mixer"
        other.states[key].copy_from(cache.states[key], 8)
        logits.append(model.decode(other, 10))
        model.start(cache)
        return [*logits, model.decode(cache, 11)]

    spec = model_of(PLAIN, layer(MIXERS[name]))
    compare(random_model(spec), [Choice(False, Cut(0, 0)), Choice(True), Choice(False)], run)


@pytest.mark.parametrize("changes", [{"taps": 49}, {"key_size": 257}])
def test_a_mixer_too_large_for_the_kernels_is_refused(gpus, changes):
    gpus()
    spec = model_of(PLAIN, layer(replace(MAMBA, **changes)))
    with pytest.raises(CudaUnavailable, match="--device cpu"):
        within_plan(random_model(spec), layout_of(spec), whole(spec), CONTEXT)


@pytest.mark.parametrize(
    "changes",
    [
        {"sinks": True, "gated": True, "window": 4},
        {"score_cap": 1.5, "score_growth": 0.4, "growth_period": 5},
        {"head_size": 150, "head_norms": True, "wide_norms": True, "norm": LAYER},
        {"head_size": 512, "rotary": RotarySpec(size=64), "head_norms": True, "value_norm": True},
        {"head_size": 259, "value_norm": True, "gated": True},
    ],
)
def test_attention(hybrid, changes):
    model, random = attention_model(True, **changes), Random("f16")
    weights, x = random.attention(model.attentions[0]), random.floats(20, 70)
    passes = [("dense", 1), ("prefill", 17), ("dense", 2)]
    assert_close(*(run_attention(backend, weights, x, passes) for backend in hybrid(model)), "f16")


@pytest.mark.parametrize("name", FFNS)
@pytest.mark.parametrize("shares", [(True, 1, 1), (True, 0.3, 0.7), (False, 0.4, 0.4)])
def test_experts_in_prefill_streamed_prefill_and_decoding(guarded, monkeypatch, name, shares):
    monkeypatch.setattr("hotcold.runtime.placement.gpu_memory._STAGING_BYTES", 5000)  # two runs
    kept = []

    def run(model):
        cache, watch = model.new_cache(), watching(lambda _, __, done: kept.append(done.kept))
        logits = [model.prefill(cache, [1, 2]), model.prefill(cache, [3, 4, 5, 6])]
        return logits + [model.decode(cache, token, token == 9, watch) for token in (7, 8, 9)]

    block, selector = FFNS[name]
    spec = model_of(layer(attention(1, 1, 8)), layer(block))
    choices = [Choice(False), everywhere(spec, *shares)[1], Choice(False)]
    routed = block.routed_neurons / block.neurons
    streams_from_three = replace(HARDWARE, cpu_multiplies_per_second=1.5e10 * routed)
    weights, layout = random_model(spec, [selector]), layout_of(spec, [selector])
    got = run(within_plan(weights, layout, choices, CONTEXT, hardware=streams_from_three))
    wanted = np.array(run(Model(weights, ReferenceBackend(spec, CONTEXT))))
    np.testing.assert_allclose(got, wanted, atol=2e-3 * wanted.std())
    assert np.array_equal(kept[:3], kept[3:]) and 0 < kept[0].sum() < kept[2].sum()


def test_borrowed_keys_and_token_inputs_on_two_gpus(gpus):
    def run(model):
        cache = model.new_cache()
        return [model.prefill(cache, [1, 2, 3, 4, 5]), *(model.decode(cache, t) for t in (6, 7))]

    gpus(2)
    compare(random_model(BORROWING), ON_TWO_GPUS, run)


@pytest.mark.parametrize("lender", [Choice(False), Choice(True, gpu=0)])
def test_a_borrower_apart_from_its_lender_is_refused(tmp_path, lender):
    choices, path = [lender, *ON_TWO_GPUS[1:]], tmp_path / "placement.json"
    with pytest.raises(ValueError, match="not on the same device"):
        HybridBackend(CpuBackend(BORROWING, CONTEXT, 1), choices, {}, HARDWARE)
    solved = place(layout_of(BORROWING), "f16", Budget.parse("1GiB,1GiB", hardware="rtx3060"))
    write_json(path, replace(solved, choices=ON_TWO_GPUS))
    assert read_placement(path, BORROWING).choices == ON_TWO_GPUS
    write_json(path, replace(solved, choices=choices))
    with pytest.raises(HotcoldError, match="not on the same device"):
        read_placement(path, BORROWING)


def test_a_table_is_charged_to_ram_wherever_its_layer_is():
    def costs(spec):
        problem = layout_of(spec).problem("f16", CONTEXT, 1, HARDWARE)
        assert problem.lenders == {2: 0}
        return [total_cost(problem, everywhere(spec, gpu, gpu, gpu)) for gpu in (False, True)]

    *blocks, token_input = BORROWING.decoder[2].blocks
    layers = list(BORROWING.decoder)
    layers[2] = replace(layers[2], blocks=(*blocks, replace(token_input, vocabulary=1016)))
    for small, large in zip(costs(BORROWING), costs(model_of(*layers)), strict=True):
        assert (large.vram_bytes, large.seconds) == (small.vram_bytes, small.seconds)
        assert large.ram_bytes - small.ram_bytes == 1000 * 64  # a row of 20 halves takes a block


@pytest.mark.parametrize("format", ["f16", "q4_0", "mxfp4"])
def test_a_gpu_is_charged_what_it_allocates(gpus, format):
    gpus()
    spec, slots = BORROWING, 50
    weights = random_model(spec, format=format)
    model = within_plan(weights, layout_of(spec), whole(spec), CONTEXT, slots, format)
    for _ in range(slots):
        model.new_cache()
    gpu = model.backend.workspaces[0].gpu
    assert gpu._memory.nbytes - gpu.used_bytes < 8 * SLACK + ALIGNMENT
    with pytest.raises(RuntimeError, match="more than its planned memory"):
        model.new_cache()


def test_an_input_too_wide_for_shared_memory_is_projected_in_tiles(hybrid):
    wide, random = Rows("first", 12_300), Random("f16")
    spec = model_of(PLAIN, layer(replace(MAMBA, heads=2, value_size=3200)))
    linear, values = random.linear(HIDDEN, wide.width), random.floats(1, wide.width)

    def run(backend):
        device, batch = backend.device(0), batch_of("dense", 1)
        backend.load(batch, np.ones((1, HIDDEN), np.float32))
        device.upload(lambda _: values, wide)(batch)
        device.project(None, linear, wide, Rows("hidden", HIDDEN), True)(batch)
        return backend.read()

    assert_close(*map(run, hybrid(spec)), "f16")
