"""Has each quantiser's own library pack and unpack a seeded random matrix, for test_quantized.py.

It needs compressed-tensors, nvidia-modelopt, autoawq and auto-gptq on the path, and no GPU.
Usage: python tests/live/quantizer_libraries.py FOLDER
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS = 32, 96


def matrix():
    torch.manual_seed(0)
    return torch.randn(OUTPUTS, INPUTS) * torch.rand(OUTPUTS, 1) * torch.rand(INPUTS) + 0.02


def compressed(format, **settings):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args = matrix(), q.QuantizationArgs(**settings)
    rows, columns = args.block_structure or (1, args.group_size or INPUTS)
    tiles = weight.view(-1, rows, INPUTS // columns, columns)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.min().view(1), high.max().view(1)
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state |= {"weight_scale": scale, "weight_zero_point": zero}
    scheme = q.QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(format)
    packed = compressor.compress(state, scheme)
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    return config.model_dump(mode="json"), packed, compressor.decompress(packed, scheme)["weight"]


def modelopt(algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    stated, options = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}, {}
    if algorithm == "NVFP4":
        stated["group_size"] = 16
        weight, scale, second = NVFP4QTensor.quantize(matrix(), 16)
        floats = weight.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        more = {"weight_scale_2": second}
    else:
        if algorithm == "FP8_PB_WO":  # whose tiles at the edges are partial
            stated["group_size"], options["block_sizes"] = 20, {-1: 20, -2: 20}
        by_row = algorithm == "FP8_PER_CHANNEL_PER_TOKEN"
        weight, scale = FP8QTensor.quantize(matrix(), axis=0 if by_row else None, **options)
        floats, more = weight.dequantize(scale=scale, **options), {}
        scale = scale.squeeze()
    packed = {
        "weight": weight._quantized_data,
        "weight_scale": scale,
        "input_scale": torch.ones(()),
    }
    return convert_hf_quant_config_format({"quantization": stated}), packed | more, floats


def on_a_grid(bits, groups, centred=False):
    """A layer whose weights are on the levels, as these libraries' packers expect."""
    torch.manual_seed(0)
    scales = (torch.rand(OUTPUTS, int(groups.max()) + 1) / 2**bits + 0.001).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    zeros = zeros.fill_(2 ** (bits - 1)) if centred else zeros
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    levels = torch.randint(2**bits, layer.weight.shape)
    layer.weight.data = (levels - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def awq():
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = on_a_grid(4, torch.arange(INPUTS) // 32)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    floats = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    config = {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return config | {"quant_method": "awq"}, packed.state_dict(), floats


def gptq(bits, group_size=32, shuffled=False, centred=False):
    # The package itself does not import beside a current transformers.
    package = Path(importlib.util.find_spec("auto_gptq").origin).parent
    file = package / "nn_modules/qlinear/qlinear_cuda.py"
    found = importlib.util.spec_from_file_location("qlinear", file)
    found.loader.exec_module(module := importlib.util.module_from_spec(found))

    packed = module.QuantLinear(bits, group_size, INPUTS, OUTPUTS, False)
    torch.manual_seed(1)
    groups = packed.g_idx[torch.randperm(INPUTS)] if shuffled else packed.g_idx
    packed.pack(*on_a_grid(bits, groups, centred), groups)
    config = {"bits": bits, "group_size": group_size, "desc_act": shuffled, "sym": centred}
    state = packed.state_dict() | {"scales": packed.scales.half()}
    return config | {"quant_method": "gptq"}, state, packed(torch.eye(INPUTS)).T


def cases():
    fp8, fp4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
    for name, format, settings in [
        ("fp8-tensor", "float-quantized", fp8 | {"strategy": "tensor"}),
        ("fp8-channel", "float-quantized", fp8 | {"strategy": "channel"}),
        ("fp8-block", "float-quantized", fp8 | {"strategy": "block", "block_structure": [16, 32]}),
        ("int8", "int-quantized", {"strategy": "channel"}),
        ("int8-offset", "int-quantized", {"strategy": "channel", "symmetric": False}),
        ("int8-packed", "pack-quantized", {"strategy": "channel"}),
        ("int4", "pack-quantized", int4),
        ("int4-offset", "pack-quantized", int4 | {"symmetric": False}),
        ("nvfp4", "nvfp4-pack-quantized", fp4 | {"strategy": "tensor_group", "group_size": 16}),
        ("mxfp4", "mxfp4-pack-quantized", int4 | fp4 | {"scale_dtype": torch.uint8}),
    ]:
        yield f"compressed-{name}", compressed(format, **settings)
    for algorithm in "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4":
        yield f"modelopt-{algorithm.lower()}", modelopt(algorithm)
    yield "awq", awq()
    for bits in 2, 3, 4, 8:
        yield f"gptq-{bits}", gptq(bits, shuffled=True)
    yield "gptq-4-centred", gptq(4, -1, centred=True)


if __name__ == "__main__":
    for name, (config, packed, floats) in cases():
        tensors = {f"layer.{key}": value for key, value in packed.items()} | {"floats": floats}
        tensors = {key: value.detach().clone().contiguous() for key, value in tensors.items()}
        save_file(tensors, Path(sys.argv[1], f"{name}.safetensors"), {"config": json.dumps(config)})
