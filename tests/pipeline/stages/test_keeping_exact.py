"""Values that were quantised before reach the bundle as they are. All weights are random."""

import current
import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from gguf import GGMLQuantizationType as Kind
from hotcold import pipeline
from hotcold.pipeline.quantizing.calibrated import CalibratedMatrices
from hotcold.pipeline.quantizing.exact import keep
from hotcold.pipeline.quantizing.origins import own_weights
from hotcold.pipeline.quantizing.quantizer import Quantizer
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.quantized.schemes import stated_weights
from hotcold.runtime.bundle.reader import Bundle
from hotcold.runtime.model.blocks import DOWN, GATE, UP
from hotcold.runtime.model.formats import decode, encode
from safetensors.torch import load_file, save_file
from same_weights import dequantised
from stock_logits import assert_float_logits_match
from variants import edit_config

FLOATS = np.random.default_rng(0).standard_normal((40, 352), np.float32) / 20


def rounded(floats, kind):
    return gguf.dequantize(gguf.quantize(floats, kind), kind)


@pytest.mark.parametrize(
    ("kind", "format"),
    [(Kind.Q4_0, "q4_0"), (Kind.MXFP4, "mxfp4")]
    + [(kind, "q8_0") for kind in (Kind.Q8_0, Kind.Q5_0, Kind.Q4_0, Kind.MXFP4)],
)
def test_ggufs_values_are_kept(kind, format):
    weights = rounded(FLOATS, kind)[:, :345]
    kept = keep(weights, format)
    assert np.array_equal(decode(kept.encoded, format, 345), weights)
    assert kept.on_levels.all() and kept.unchanged == weights.size


@pytest.mark.parametrize(("format", "half"), [("q4_0", 8), ("q8_0", 128)])
def test_blocks_that_use_few_of_their_levels_are_kept(format, half):
    """As under a scale for many blocks, where rounding to nearest would pick another."""
    rng = np.random.default_rng(0)
    factors, reach = rng.integers(1, 8, (500, 4, 1)), rng.integers(1, half + 1, (500, 4, 1))
    levels = np.trunc(rng.integers(-reach, reach, (500, 4, 32)) / factors) * factors
    scales = rng.normal(0, 0.01, (500, 1, 1)).astype(np.float16)
    weights = (levels * scales).reshape(500, -1).astype(np.float32)
    assert not np.array_equal(decode(encode(weights, format), format, 128), weights)
    assert np.array_equal(decode(keep(weights, format).encoded, format, 128), weights)


def test_levels_outlast_a_multiplier_but_are_not_called_exact():
    weights = rounded(FLOATS, Kind.Q4_0) * np.float32(0.22)
    kept = keep(weights, "q4_0")
    np.testing.assert_allclose(decode(kept.encoded, "q4_0", 352), weights, rtol=2**-11)
    assert kept.on_levels.all() and kept.unchanged < weights.size / 4


@pytest.mark.parametrize("format", ["f16", "q8_0", "q4_0", "q3", "mxfp4"])
def test_other_weights_are_left_to_be_rounded(format):
    floats = torch.from_numpy(FLOATS)
    others = [floats, floats.bfloat16(), floats.half(), floats * (floats > 0.02), 0 * floats]
    for weights in *(each.float().numpy() for each in others), rounded(FLOATS, Kind.Q4_1):
        assert keep(weights, format) is None


def save(folder, change):
    config = transformers.LlamaConfig(**tiny.LLAMA | {"hidden_size": 64, "intermediate_size": 96})
    model = tiny.random_model(config)
    for name, weights in model.named_parameters():
        if "_proj" in name:
            weights.copy_(torch.from_numpy(change(name, weights.numpy())))
    model.save_pretrained(folder)
    tiny.make_tokenizer("llama").save_pretrained(folder)
    return str(folder)


def unchanged(bundle, checkpoint):
    """For each matrix, which of its weights are the checkpoint's own."""
    found = {}
    for part in bundle.spec.parts:
        order = bundle.mapped[part].tensors.get("ffn.0.original_index")
        for name, wanted in checkpoint.load(part).items():
            if name.endswith(".weight"):
                wanted = wanted.numpy()[order if name in (GATE, UP, DOWN) else slice(None)]
                found[part, name] = bundle.parts[part][name].floats(slice(None)) == wanted
    return found


@pytest.mark.parametrize(
    ("kind", "weights"),
    [(Kind.Q4_0, "q4_0"), (Kind.Q8_0, "q8_0"), (Kind.MXFP4, "mxfp4"), (Kind.Q5_0, None),
     (Kind.F16, None)],
)  # fmt: skip
def test_a_bundle_takes_the_checkpoints_own_format(kind, weights, tmp_path, hotcold):
    model = save(tmp_path / "model", lambda _, floats: rounded(floats, kind))
    assert own_weights(Checkpoint(model)) == weights
    manifest = pipeline.prepare(model, tmp_path / "bundle", dense=True).manifest
    assert manifest.weights == (weights or "q8_0")
    stated = "exact_share" in (tmp_path / "bundle/manifest.json").read_text()
    assert stated == (kind != Kind.F16)
    if stated:
        same = unchanged(Bundle(tmp_path / "bundle"), Checkpoint(model))
        whole = {name for (_, name), each in same.items() if each.all()}
        assert whole == {GATE, UP, "attention.qkv.weight", "attention.output.weight"}
        total = sum(each.size for each in same.values())
        least = sum(each.size for each in same.values() if each.all()) / total
        assert least <= manifest.exact_share <= sum(each.sum() for each in same.values()) / total
        shown = hotcold("inspect", tmp_path / "bundle").out
        assert f"{manifest.exact_share:.1%} of its weights are kept exactly" in shown


def test_an_interrupted_bundle_counts_its_earlier_parts(tmp_path, monkeypatch):
    model = save(tmp_path / "model", lambda _, floats: rounded(floats, Kind.Q4_0))
    wanted = pipeline.prepare(model, tmp_path / "whole", dense=True).manifest.exact_share
    original = Quantizer.quantize_part
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Quantizer,
            "quantize_part",
            lambda self, part, arrays: (
                1 / 0 if part == "decoder.1" else original(self, part, arrays)
            ),
        )
        pipeline.prepare(model, tmp_path / "resumed", dense=True)
    assert pipeline.prepare(model, tmp_path / "resumed", dense=True).manifest.exact_share == wanted


def test_only_what_cannot_be_kept_is_calibrated(tmp_path, texts, monkeypatch, hotcold):
    model = save(tmp_path / "model", lambda n, w: w if "v_proj" in n else rounded(w, Kind.Q4_0))
    calibrated, original = {}, CalibratedMatrices.quantized

    def noting(self, part, name, matrix, format):
        calibrated[name] = original(self, part, name, matrix, format)
        return calibrated[name]

    monkeypatch.setattr(CalibratedMatrices, "quantized", noting)
    pipeline.prepare(model, tmp_path / "bundle", tokens=200, max_kl=0)
    bundle, qkv = Bundle(tmp_path / "bundle"), "attention.qkv.weight"
    assert {name for name in calibrated if name.startswith(("attention", "ffn"))} == {qkv, DOWN}
    same = unchanged(bundle, Checkpoint(model))
    assert same["decoder.1", GATE].all() and same["decoder.1", qkv][:96].all()
    assert np.array_equal(bundle.parts["decoder.1"][qkv].data[96:], calibrated[qkv][96:])
    kl = f"{bundle.manifest.against_float.kl:.4f}"
    assert (
        f"checkpoint's own values, skipping included: {kl}" in hotcold("inspect", bundle.folder).out
    )


def save_gpt_oss(folder):
    """With its experts packed as published."""
    current.save_checkpoint("gpt-oss", folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        rows = tensors.pop(name).mT.contiguous().numpy()
        blocks = gguf.quantize(rows, Kind.MXFP4).reshape(*rows.shape[:2], -1, 17)
        nibbles = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
        tensors[f"{name}_blocks"] = torch.tensor(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
        tensors[f"{name}_scales"] = torch.tensor(blocks[..., 0])
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder


def test_gpt_oss_keeps_the_experts_that_transformers_unpacks(tmp_path):
    folder = save_gpt_oss(tmp_path / "model")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        dtype=torch.float32,
        experts_implementation="eager",
    ).float()
    assert_float_logits_match(folder, theirs)
    planned = pipeline.plan(folder)
    manifest = pipeline.prepare(folder, tmp_path / "bundle", dense=True).manifest
    assert manifest.weights == planned["weights"] == "mxfp4"
    stored, experts = (
        load_file(tmp_path / "bundle/decoder.1.safetensors"),
        theirs.model.layers[1].mlp.experts,
    )
    order = stored["ffn.0.original_index"].numpy()
    both, down = experts.gate_up_proj.data.mT.flatten(0, 1), experts.down_proj.data.flatten(0, 1)
    for name, wanted, least in (GATE, both[::2], 1), (UP, both[1::2], 1), (DOWN, down, 0.8):
        same = dequantised(stored[name].numpy(), 64) == wanted.numpy()[order]
        assert same.mean() >= least
    tensors = load_file(folder / "model.safetensors").values()
    size = sum(tensor.numel() * min(2, tensor.itemsize) for tensor in tensors)  # as if in bfloat16
    assert planned["checkpoint_bytes"] == pytest.approx(size, rel=0.03)


def test_fp8_says_that_nothing_is_kept(tmp_path):
    folder = tmp_path / "model"
    save(folder, lambda _, floats: floats)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if "_proj" in name]:
        tensors[f"{name}_scale_inv"] = scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    assert pipeline.prepare(folder, tmp_path / "bundle", dense=True).manifest.exact_share == 0


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "q4_0"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "q8_0"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, None),
        ({"quant_method": "awq", "group_size": 128}, None),
        ({"quant_method": "fp8"}, None),
        ({"quant_algo": "NVFP4"}, None),
    ],
)
def test_a_config_foretells_the_format(settings, weights):
    assert stated_weights({"quantization_config": settings}) == weights
