"""How a checkpoint says that it was quantised. None of this needs torch or the weights.

Each matrix's packing is told by its tensors. Settings supply what those leave open, and name
whatever would change their meaning. See docs/quantized.md.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from ....runtime.model.formats import BLOCK
from ....runtime.model.precision import Weights
from ....runtime.system.errors import HotcoldError

Settings = dict[str, Any]
Method = Literal["fp8", "mxfp4", "modelopt", "compressed-tensors", "awq", "gptq"]

CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")

_MODELOPT_BITS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), 8),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), 4),
}
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
# These say how the numbers were found, which modules have them, or which kernels should run them.
_HARMLESS = """
    quant_method method modules_to_not_convert modules_to_convert ignored_layers ignore
    exclude_modules dequantize activation_scheme producer backend meta quantization_status
    global_compression_ratio kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers
    kv_cache_schema_version sym desc_act act_group_aware static_groups true_sequential
    damp_percent damp_auto_increment dataset tokenizer batch_size pad_token_id model_seqlen
    max_input_length cache_block_outputs block_name_to_quantize modules_in_block_to_quantize
    module_name_preceding_first_block use_cuda_fp16 use_exllama disable_exllama exllama_config
    model_name_or_path model_file_base_name lm_head do_fuse fuse_max_seq_len modules_to_fuse
    pack_impl
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Scheme:
    method: Method
    bits: frozenset[int]  # of a weight, in one matrix or another
    spans: frozenset[int] = frozenset()  # how many weights along an axis may share a scale
    lowered_zeros: bool = False  # GPTQ's first format stores each zero point less one
    offset: bool = False  # every matrix has zero points other than the middle level
    shuffled: bool = False  # a group's inputs need not be neighbours
    integers: bool = False


def refuse(evidence: str) -> NoReturn:
    raise HotcoldError(
        f"The checkpoint is quantised in a way that hotcold does not read: {evidence}. Use the "
        "model's float weights, or FP8, MXFP4, NVFP4, compressed-tensors, AWQ or GPTQ ones."
    )


class _Stated:
    """Settings that note which of them were read."""

    def __init__(self, settings: object, where: str) -> None:
        if not isinstance(settings, dict):
            refuse(f"{where} is {json.dumps(settings)[:60]}")
        self.settings, self.where, self.read = settings, where, set(_HARMLESS)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return default if self.settings.get(name) is None else self.settings[name]

    def refuse(self, name: str) -> NoReturn:
        refuse(f"{self.where} has {name} = {json.dumps(self.settings.get(name))[:60]}")

    def choice(self, name: str, *allowed: Any, default: Any = None) -> Any:
        value = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            self.refuse(name)
        return value

    def optional(self, name: str, *allowed: Any) -> Any:
        return self.choice(name, *allowed, default=allowed[0])

    def spans(self, *names: str) -> frozenset[int]:
        """-1 stands for a whole row, which a tensor's shape tells."""
        found = set[int]()
        for name in names:
            value = self.get(name, [])
            for span in value if isinstance(value, list) else [value]:
                if type(span) is not int or not (span > 0 or span == -1):
                    self.refuse(name)
                found.add(span)
        return frozenset(found - {-1})

    def each(self, name: str) -> list["_Stated"]:
        inner = _Stated(self.get(name, {}), f"{self.where}.{name}")
        return [_Stated(value, f"{inner.where}.{key}") for key, value in inner.settings.items()]

    def refuse_unread(self) -> None:
        for name, value in self.settings.items():
            if value and name not in self.read:
                self.refuse(name)


def scheme_in_config(config: Settings) -> Scheme | None:
    """A model with a vision tower may state it for the whole, or for the text tower."""
    for settings in config, config.get("text_config"):
        for key in CONFIG_KEYS if isinstance(settings, dict) else ():
            if stated := (settings or {}).get(key):
                implied: Method | None = (
                    "compressed-tensors" if key == "compression_config" else None
                )
                return parse_scheme(stated, f"config.json's {key}", implied)
    return None


def stated_weights(config: Settings) -> Weights | None:
    """The format of ours that holds its values in no more bits, as far as a config can tell."""
    scheme = scheme_in_config(config)
    if not scheme or scheme.offset or scheme.shuffled or any(s % BLOCK for s in scheme.spans):
        return None
    if scheme.bits == {4}:
        return "q4_0" if scheme.integers else "mxfp4"
    return "q8_0" if scheme.integers and scheme.bits == {8} else None


def parse_scheme(settings: object, where: str, method: Method | None = None) -> Scheme | None:
    """`method` is that of the file's kind. None if only the KV cache is quantised."""
    stated = _Stated(settings, where)
    if not stated.get("quant_method", method):
        if "quant_algo" not in stated.settings:
            refuse(f"{where} names no quant_method (it has {', '.join(stated.settings)[:80]})")
        method = "modelopt"
    scheme = _READERS[stated.choice("quant_method", *_READERS, default=method)](stated)
    stated.refuse_unread()
    return scheme


def _fp8(stated: _Stated) -> Scheme:
    stated.optional("fmt", "e4m3", "float8_e4m3fn")
    stated.optional("scale_fmt", "float", "ue8m0")
    stated.optional("expert_dtype", "fp8")
    return Scheme("fp8", frozenset({8}), stated.spans("weight_block_size"))


def _mxfp4(stated: _Stated) -> Scheme:
    return Scheme("mxfp4", frozenset({4}))


def _modelopt(stated: _Stated) -> Scheme | None:
    stated.get("config_groups")  # the same again, in compressed-tensors' words
    if not (algorithm := stated.get("quant_algo")):
        return None
    layers = stated.each("quantized_layers") if algorithm == "MIXED_PRECISION" else [stated]
    stated.get("group_size")
    bits, spans = set(), set[int]()
    for layer in layers:
        name = layer.choice("quant_algo", *map(str.lower, _MODELOPT_BITS))
        bits.add(_MODELOPT_BITS[name.upper()])
        spans |= layer.spans("group_size") or {16 if "nvfp4" in name else 128}
        layer.refuse_unread()
    return Scheme("modelopt", frozenset(bits), frozenset(spans))


def _compressed_tensors(stated: _Stated) -> Scheme | None:
    stated.get("version")
    sparsity = stated.get("sparsity_config", {})
    if _Stated(sparsity, f"{stated.where}.sparsity_config").get("format", "dense") != "dense":
        stated.refuse("sparsity_config")
    groups = [group for group in stated.each("config_groups") if group.get("weights")]
    if not groups and stated.get("kv_cache_scheme"):
        stated.get("format")
        return None
    stated.choice("format", *_COMPRESSED_FORMATS)
    bits, spans, kinds, symmetric, shuffled = set(), set[int](), set(), False, False
    for group in groups:
        group.optional("format", *_COMPRESSED_FORMATS)
        group.read |= {"targets", "input_activations", "output_activations"}
        weights = _Stated(group.get("weights"), f"{group.where}.weights")
        kinds.add(weights.optional("type", "int", "float"))
        bits.add(weights.optional("num_bits", 8, 4))
        weights.optional("strategy", "tensor", "channel", "group", "tensor_group", "block")
        spans |= weights.spans("group_size", "block_structure")
        shuffled |= weights.get("actorder") in (True, "group", "dynamic")
        symmetric |= weights.optional("symmetric", True, False)
        weights.read |= {"observer", "observer_kwargs", "scale_dtype", "zp_dtype"}
        weights.refuse_unread()
        group.refuse_unread()
    return Scheme(
        "compressed-tensors",
        frozenset(bits),
        frozenset(spans),
        offset=not symmetric,
        shuffled=shuffled,
        integers=kinds == {"int"},
    )


def _awq(stated: _Stated) -> Scheme:
    for name in "version", "format", "checkpoint_format":
        stated.optional(name, "gemm")
    for name in "bits", "w_bit":
        stated.optional(name, 4)
    stated.optional("zero_point", True)
    stated.optional("pack_dtype", "int32")
    spans = stated.spans("group_size", "q_group_size")
    return Scheme("awq", frozenset({4}), spans, offset=True, integers=True)


def _gptq(stated: _Stated) -> Scheme:
    formats = {
        stated.choice(name, "gptq", "gptq_v2")
        for name in ("checkpoint_format", "format")
        if stated.get(name)
    }
    if len(formats) > 1:
        stated.refuse("checkpoint_format")
    stated.optional("pack_dtype", "int32")
    bits, spans = {stated.choice("bits", 2, 3, 4, 8)}, stated.spans("group_size")
    for override in stated.each("dynamic"):  # GPTQModel's settings for some modules
        bits.add(override.choice("bits", 2, 3, 4, 8, default=stated.get("bits")))
        spans |= override.spans("group_size")
        override.read.add("mse")
        override.refuse_unread()
    return Scheme(
        "gptq",
        frozenset(bits),
        spans,
        lowered_zeros="gptq_v2" not in formats,
        offset=not stated.get("sym", True),
        shuffled=bool(stated.get("desc_act") and not stated.get("static_groups")),
        integers=True,
    )


_READERS: dict[str, Callable[[_Stated], Scheme | None]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
