"""Every family against transformers, in every forward pass."""

import copy
import shutil
from functools import cache

import numpy as np
import pytest
import tiny
import torch
import variants
from hotcold import pipeline
from hotcold.data.traces import read_samples
from hotcold.pipeline.quantizing.quantizer import dense_model
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.runtime import HotcoldError
from hotcold.runtime.backends.cpu.backend import CpuBackend
from hotcold.runtime.backends.gpu.hybrid import HybridBackend
from hotcold.runtime.backends.twin import ACTIVATIONS, ReferenceBackend
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model import formats
from hotcold.runtime.model.forward import Model
from hotcold.solver.cost import Choice, Cut, Spill
from hotcold.solver.hardware import PROFILES
from on_disk import spilled
from placed import assert_same_logits, budget, load
from same_weights import SameWeights, assert_computes_the_same
from stock_logits import (
    CONTEXT,
    assert_float_logits_match,
    assert_logits_match,
)
from transformers.activations import ACT2FN
from variants import VARIANTS, edit_config


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: variants.save_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize("name", VARIANTS)
def test_float_cpu_and_numpy_logits_match_transformers(saved, tmp_path, name):
    checkpoint, reference = Checkpoint(str(saved(name))), variants.make_model(name)
    assert_float_logits_match(saved(name), reference)
    cpu = dense_model(checkpoint, "f16", tmp_path, CONTEXT)
    for model in cpu, Model(cpu.weights, ReferenceBackend(checkpoint.spec, CONTEXT)):
        assert_logits_match(model, reference, 230)


@pytest.mark.parametrize("name", VARIANTS)
def test_gpu_logits_match_transformers(gpus, saved, tmp_path, name):
    """The GPU and the CPU lead the layers in turn, each with a split FFN."""
    gpus()
    checkpoint, cut = Checkpoint(str(saved(name))), Cut(41, 41)
    weights = dense_model(checkpoint, "f16", tmp_path, CONTEXT).weights
    # Qwen2 has its window in the second layer, and the others in the first.
    on_gpu = ((index + (name == "qwen2")) % 2 == 0 for index in range(len(weights.decoder)))
    choices = [*(Choice(leads, cut) for leads in on_gpu), Choice(True)]
    cpu = CpuBackend(checkpoint.spec, CONTEXT, 1)
    model = Model(weights, HybridBackend(cpu, choices, {0: 2**22}, PROFILES["rtx3060"]))
    assert_logits_match(model, variants.make_model(name), 36)


@pytest.mark.parametrize("name", ["falcon-40b", "opt-350m", "bamboo"])
def test_prepared_bundles(gpus, saved, tmp_path, texts, hardware, name):
    """Parallel and post-norm blocks and dReLU change what is traced, probed and placed."""
    folder = shutil.copytree(saved(name), tmp_path / "model")
    tiny.make_tokenizer(name).save_pretrained(folder)
    options = {"data": texts[0], "tokens": 1500, "weights": "f16", "max_kl": 0}
    prepared = pipeline.prepare(folder, tmp_path / "bundle", **options)
    assert prepared.manifest.against_float.kl < 1e-5
    exact = pipeline.evaluate(prepared.bundle, texts[1], tokens=64)
    assert exact.kl < 1e-6 and exact.recall == 1 and exact.ffn_bytes_share < 0.9

    # What fires in transformers is what the trace has counted.
    last = {"falcon-40b": "1.mlp.dense_4h_to_h", "opt-350m": "1.fc2", "bamboo": "1.mlp.down_proj"}
    reference, fired = variants.make_model(name), []
    (down,) = (module for key, module in reference.named_modules() if key.endswith(last[name]))
    with down.register_forward_pre_hook(lambda _, x: fired.append(x[0].flatten(0, -2)[1:] != 0)):
        for sample in read_samples(prepared.work / "trace", "fit"):
            tiny.reference_logits(reference, sample.inputs)
    assert prepared.traced.firing[1] == pytest.approx(torch.cat(fired).numpy().mean(), abs=1e-4)

    gpus()
    bundle = Bundle(prepared.bundle)
    for share in (0.4, 1):  # an allocation beyond the plan would fail
        assert_same_logits(bundle, load(bundle, hardware, budget(bundle, hardware, share)).model)


@pytest.mark.parametrize("name", ["mixed-layers", "granite-4-shared"])
def test_unlike_and_shared_ffns_anywhere(gpus, in_float, saved, tmp_path, texts, hardware, name):
    folder = shutil.copytree(saved(name), tmp_path / "model")
    tiny.make_tokenizer(name).save_pretrained(folder)
    options = {"data": texts[0], "tokens": 1000, "weights": "f16", "max_kl": 0.002}
    prepared = pipeline.prepare(folder, tmp_path / "bundle", **options)
    assert prepared.manifest.against_float.kl < 0.01
    bundle = Bundle(prepared.bundle)
    spills = [Spill(ffn.neurons // 2, True) for ffn in bundle.spec.ffns]
    gpus()
    vram = budget(bundle, hardware, 0.6)
    for build in (lambda: spilled(bundle, spills)), (lambda: load(bundle, hardware, vram).model):
        assert_logits_match(build(), variants.make_model(name), 30)
        assert_same_logits(bundle, build())


def test_granites_experts_as_transformers_holds_them(tmp_path):
    reference = variants.make_model("granite-4-shared")
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in name for name in Checkpoint(str(tmp_path)).stored)
    assert_float_logits_match(tmp_path, reference)


def test_a_multiplier_that_is_folded_into_the_weights_is_part_of_the_identity(saved, tmp_path):
    folder = shutil.copytree(saved("granite"), tmp_path / "model")
    edit_config(folder, residual_multiplier=0.5)
    assert Checkpoint(str(folder)).identity != Checkpoint(str(saved("granite"))).identity


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("relu", lambda gate, up: gate.relu() * up),
        ("relu2", lambda gate, up: gate.relu() ** 2 * up),
        ("drelu", lambda gate, up: gate.relu() * up.relu()),
        ("fatrelu:0.4", lambda gate, up: gate * (gate >= 0.4) * up),
        ("gelu", lambda gate, up: torch.nn.functional.gelu(gate) * up),
        ("gelu_new", lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up),
    ],
)
def test_any_activation_by_option_or_by_config(saved, tmp_path, activation, formula):
    folder = shutil.copytree(saved("qwen2"), tmp_path / "model")
    reference = variants.with_formula(copy.deepcopy(variants.make_model("qwen2")), formula)
    edit_config(folder, hidden_act="unheard of")
    assert_float_logits_match(folder, reference, activation)
    edit_config(folder, hidden_act=activation.partition(":")[0], hidden_act_param=0.4)
    assert_float_logits_match(folder, reference)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_tanh", "gelu_new"), ("relu2", "relu2")],
)
def test_the_numpy_twin_has_transformers_activations(ours, theirs):
    """The two GELUs differ by 0.0005 at most, which no logit at f16 would show."""
    x = torch.linspace(-8, 8, 1001)
    np.testing.assert_allclose(ACTIVATIONS[ours](x.numpy()), ACT2FN[theirs](x), atol=1e-5)


def test_the_activation_option_is_kept_through_the_stages(hotcold, saved, tmp_path, texts):
    folder, work = shutil.copytree(saved("falcon-7b"), tmp_path / "ReluFalcon"), tmp_path / "work"
    edit_config(folder, "activation")
    tiny.make_tokenizer("falcon").save_pretrained(folder)
    trace = ("trace", folder, "--data", texts[0], "--tokens", 300, "-w")
    assert "--activation relu" in hotcold(*trace, tmp_path / "other").err
    assert hotcold(*trace, work, "--activation", "relu").status == 0
    for stage in ("train", work), ("solve", work), ("bundle", work, "-o", tmp_path / "bundle"):
        assert hotcold(*stage).status == 0
    assert Bundle(tmp_path / "bundle").spec.ffns[0].activation == "relu"
    hotcold(*trace, work).assert_refused("with --activation relu")
    hotcold(*trace, work, "--activation", "drelu").assert_refused("needs an up matrix")
    for wrong in "mish", "fatrelu", "fatrelu:-1", "fatrelu:nan", "relu:1", "":
        hotcold(*trace, work, "--activation", wrong).assert_refused("is not an activation")


# The first module's tensors grow by 2^22, and the second's shrink to make up for it.
OVERFLOWS = {
    "keys": ("self_attn.k_proj.", "self_attn.q_proj."),
    "values": ("self_attn.v_proj.", "self_attn.o_proj.weight"),
    "down": ("mlp.down_proj.weight", "mlp.up_proj."),
    "up": ("mlp.up_proj.", "mlp.down_proj.weight"),
    "qkv": (("q_proj.weight", "k_proj.weight", "v_proj.weight"), "input_layernorm."),
    "gate and up": (("gate_proj.weight", "up_proj.weight"), "post_attention_layernorm."),
}


def save_overflowing(where, folder):
    reference = tiny.make_model("llama-relu")
    for key, tensor in reference.named_parameters():
        for names, factor in zip(OVERFLOWS[where], (2.0**22, 2.0**-22), strict=True):
            if any(name in key for name in ([names] if isinstance(names, str) else names)):
                tensor *= factor
    assert max(tensor.max() for tensor in reference.parameters()) > 65504
    copy.deepcopy(reference).bfloat16().save_pretrained(folder)
    for tensor in reference.parameters():
        tensor.copy_(tensor.bfloat16())
    return reference


@pytest.mark.parametrize("where", OVERFLOWS)
def test_bf16_values_beyond_float16(tmp_path, where):
    reference, checkpoint = save_overflowing(where, tmp_path), Checkpoint(str(tmp_path))
    assert_logits_match(dense_model(checkpoint, "f16", tmp_path / "f16", CONTEXT), reference, 30)

    model = dense_model(checkpoint, "q8_0", tmp_path / "q8_0", CONTEXT)
    halves, eights = (SameWeights("llama-relu", tmp_path / name) for name in ("f16", "q8_0"))
    assert_only_rounded(eights, halves)
    assert_computes_the_same(model, eights)


def assert_only_rounded(eights, halves):
    """Eight bits move a matrix by 0.5%, unless its scales have left float16's range."""
    for found, wanted in zip(eights.llama.parameters(), halves.llama.parameters(), strict=True):
        assert (found - wanted).norm() <= 0.008 * wanted.norm(), "more than rounding"


def test_eight_bit_scales_that_are_one_percent_off_are_caught(tmp_path, monkeypatch):
    save_overflowing("down", tmp_path)
    checkpoint, store = Checkpoint(str(tmp_path)), formats.from_levels
    dense_model(checkpoint, "f16", tmp_path / "f16", CONTEXT)
    dense_model(checkpoint, "q8_0", tmp_path / "q8_0", CONTEXT)
    monkeypatch.setattr(formats, "from_levels", lambda q, scales, f: store(q, 1.01 * scales, f))
    model = dense_model(checkpoint, "q8_0", tmp_path / "faulty", CONTEXT)
    halves, eights, faulty = (
        SameWeights("llama-relu", tmp_path / name) for name in ("f16", "q8_0", "faulty")
    )
    with pytest.raises(AssertionError, match="more than rounding"):
        assert_only_rounded(faulty, halves)
    with pytest.raises(AssertionError, match="in every text"):
        assert_computes_the_same(model, eights)


def test_a_residual_stream_beyond_float16(tmp_path):
    reference = tiny.make_model("llama-relu")
    reference.model.layers[0].mlp.down_proj.weight *= 2.0**16
    reference.model.layers[0].mlp.up_proj.weight *= 2.0**8
    reference.save_pretrained(tmp_path)
    model = dense_model(Checkpoint(str(tmp_path)), "f16", tmp_path / "dense", CONTEXT)
    assert_logits_match(model, reference, 30)
    assert np.abs(model.backend.read()).max() > 1e6


def test_weights_that_no_rescaling_saves_are_refused(tmp_path):
    reference = tiny.make_model("llama-relu")
    reference.model.embed_tokens.weight *= 2.0**40
    reference.save_pretrained(tmp_path)
    with pytest.raises(HotcoldError, match="cannot hold"):
        dense_model(Checkpoint(str(tmp_path)), "f16", tmp_path / "dense", CONTEXT)
