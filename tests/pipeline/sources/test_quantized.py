"""Quantised checkpoints read as their own libraries unpack them. All weights are random."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers
from folders import FIXTURES
from hotcold import pipeline
from hotcold.data.traces import Sample
from hotcold.pipeline.float_model import FloatModel
from hotcold.pipeline.sources.checkpoint import Checkpoint
from hotcold.pipeline.sources.stored_tensors import Stored, WeightFile, find_tensors
from hotcold.runtime import HotcoldError
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from variants import edit_config

CASES = sorted(path.stem for path in (FIXTURES / "quantized").glob("*.safetensors"))


def case(name):
    path = FIXTURES / "quantized" / f"{name}.safetensors"
    tensors = load_file(path)
    return json.loads(safe_open(path, "pt").metadata()["config"]), tensors, tensors.pop("floats")


def found(folder, settings, tensors, file="config.json"):
    """With each tensor in a shard of its own."""
    stated = {"quantization_config": settings} if file == "config.json" else settings
    (folder / file).write_text(json.dumps(stated))
    for index, (name, tensor) in enumerate(tensors.items()):
        save_file({name: tensor.contiguous()}, folder / f"{index}.safetensors")
    return find_tensors([WeightFile(folder / f"{i}.safetensors") for i in range(len(tensors))])


def assert_reads_as(stored, floats, rtol=0.0):
    assert stored.shape == floats.shape
    stored.check_type()
    torch.testing.assert_close(stored.read().float(), floats.float(), rtol=rtol, atol=0)
    assert torch.equal(stored.file.open()[1](stored.name), stored.read())
    for rows in slice(1, 3), slice(2, None), slice(17, 999):
        assert torch.equal(stored.read(rows), stored.read()[rows])


@pytest.mark.parametrize("name", CASES)
def test_a_matrix_is_what_its_own_library_unpacks(name, tmp_path):
    settings, tensors, floats = case(name)
    stored = found(tmp_path, settings, tensors)
    assert list(stored) == ["layer.weight"]
    # That library rounds NVFP4's scales and products to bfloat16.
    assert_reads_as(stored["layer.weight"], floats, 2**-7 if name == "compressed-nvfp4" else 0)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq-4", "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.1}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(name, file, settings, tmp_path):
    _, tensors, floats = case(name)
    assert_reads_as(found(tmp_path, settings, tensors, file)["layer.weight"], floats)


def test_gptq_zero_points_in_both_formats(tmp_path):
    settings, tensors, floats = case("gptq-4")
    true_zeros = tensors["layer.qzeros"] + 0x11111111  # as GPTQModel converts them
    second = settings | {"checkpoint_format": "gptq_v2"}
    stored = found(tmp_path, second, tensors | {"layer.qzeros": true_zeros})
    assert_reads_as(stored["layer.weight"], floats)
    true_zeros &= ~0x00F000F0
    wanted = found(tmp_path, second, tensors | {"layer.qzeros": true_zeros})["layer.weight"].read()
    stored = found(tmp_path, settings, tensors | {"layer.qzeros": true_zeros - 0x11111111})
    assert_reads_as(stored["layer.weight"], wanted)


def in_fp8(name, weights, block):
    """The settings, the packed tensors and their values, all by transformers."""
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    owner = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**settings))
    packed = Fp8Quantize(owner)._quantize_one(name, weights)
    return settings, packed, Fp8Dequantize(owner)._dequantize_one(*packed.values(), torch.float32)


@pytest.mark.parametrize("block", [[16, 32], None])
@pytest.mark.parametrize("name", ["layer.weight", "experts.gate_up_proj"])
def test_fp8_is_what_transformers_unpacks(name, block, tmp_path):
    torch.manual_seed(0)
    weights = torch.randn(3, 48, 96) * torch.rand(3, 48, 1)
    if name == "layer.weight":
        settings, packed, floats = in_fp8(name, weights[0], block)
    else:
        settings, each, floats = zip(*(in_fp8(name, w, block) for w in weights), strict=True)
        packed = {key: torch.stack([one[key] for one in each]) for key in each[0]}
        settings, floats = settings[0], torch.stack(floats)
    packed["layer.activation_scale"] = torch.ones(())
    (stored,) = found(tmp_path, settings, packed).values()
    assert_reads_as(stored, floats)


def test_mxfp4_experts_are_what_transformers_unpacks(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (4, 10, 3, 16), dtype=torch.uint8)
    scales = torch.randint(110, 135, (4, 10, 3), dtype=torch.uint8)
    packed = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    stored = found(tmp_path, {"quant_method": "mxfp4"}, packed)
    assert list(stored) == ["experts.down_proj"]
    assert_reads_as(stored["experts.down_proj"], convert_moe_packed_tensors(blocks, scales))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin", None])
def test_some_rows_of_a_plain_tensor(file, tmp_path):
    tensors = {"stack": torch.randn(5, 4, 3)}
    if file:
        (torch.save if file.endswith("bin") else save_file)(tensors, tmp_path / file)
        stored = Stored(WeightFile(tmp_path / file), "stack")
    else:

        class OnlyWhole:
            path, types = tmp_path, {"stack": "F32"}

            def open(self):
                return self.types, tensors.get

        stored = Stored(OnlyWhole(), "stack")
    assert_reads_as(stored, tensors["stack"])


def test_a_whole_model_computes_as_transformers_on_the_unpacked_weights(tmp_path):
    tiny.save_checkpoint("llama-silu", tmp_path)
    model, tensors = tiny.make_model("llama-silu"), load_file(tmp_path / "model.safetensors")
    for name, weights in model.named_parameters():
        if "_proj" in name:
            settings, packed, weights.data = in_fp8(name, weights.data, [2, 2])
            tensors |= packed
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config=settings)
    ours, tokens = FloatModel(Checkpoint(str(tmp_path)), torch.device("cpu")), list(range(3, 23))
    logits = ours.logits(ours.final_states([Sample([*tokens, 0], 1, [])])).numpy()
    np.testing.assert_allclose(logits, tiny.reference_logits(model, tokens), atol=1e-4)
    assert pipeline.plan(str(tmp_path))["supported"]


def compressed(**changes):
    return case("compressed-int4")[0] | changes


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict(), "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),  # MLX
        ({"quant_method": "fp8", "fmt": "e3m4"}, "fmt"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "fp8", "shuffled": True}, "shuffled"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 5}}}, "bits = 5"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W8A16"}}},
            "W8A16",
        ),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        ("int4", "int4"),
    ],
)
@pytest.mark.parametrize("in_tower", [False, True])
def test_other_methods_are_refused_by_name_from_the_config(settings, cause, in_tower, tmp_path):
    stated = {"quantization_config": settings}
    config = tiny.CONFIGS["llama-silu"]().to_dict() | (
        {"text_config": stated} if in_tower else stated
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HotcoldError, match=f"quantised.*{cause}"):
        pipeline.plan(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "piece", "change", "cause"),
    [
        ("compressed-fp8-block", "weight_scale", None, "layer.weight as F8_E4M3"),
        ("compressed-fp8-block", "weight", torch.Tensor.half, "layer.weight is of type F16"),
        ("compressed-int4", "weight_scale", lambda t: t[:, :2], "2 scales for 96"),
        ("compressed-int4", "weight_shape", lambda t: t + 64, "do not hold 160"),
        ("compressed-int4-offset", "weight_zero_point", lambda t: t[:1], "weight_zero_point"),
        ("compressed-int4-offset", "weight_zero_point", None, "zeros are missing"),
        ("modelopt-nvfp4", "weight_scale_2", None, "are missing"),
        ("awq", "qzeros", None, "zeros are missing"),
        ("awq", "qweight", torch.Tensor.t, "qweight has the shape"),
        ("gptq-4", "g_idx", lambda t: t + 1, "g_idx"),
        ("gptq-4", "g_idx", None, "groups are missing"),
        ("gptq-4", "scales", None, "holds layer.(g_idx|q)"),
    ],
)
def test_pieces_that_do_not_fit_are_refused_on_opening(name, piece, change, cause, tmp_path):
    settings, tensors, _ = case(name)
    tensor = tensors.pop(f"layer.{piece}")
    with pytest.raises(HotcoldError, match=cause):
        found(tmp_path, settings, tensors | ({f"layer.{piece}": change(tensor)} if change else {}))
