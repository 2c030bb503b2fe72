"""What a checkpoint's folder holds, as far as can be told without torch."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ...runtime.system.errors import HotcoldError, first_line
from .quantized.schemes import Method, Scheme, parse_scheme, refuse, scheme_in_config

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
QUANTISATION_FILES: dict[str, Method] = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_FILES = (  # in transformers' order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What quantisers store beside a matrix, or in its place.
QUANTISATION_TENSOR = re.compile(
    r".*\.(weight_(scale|zero|packed|global|g_idx|format).*|scale(s|_inv|_weight)|qweight|qzeros"
    r"|g_idx|SCB|absmax|quant_(map|state).*|W_q|codes|codebooks)|.*_proj_(scales?(_inv)?|blocks)"
)
_FLOATS = ("F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64")
_SHARD = re.compile(r"(.*?)(\d{1,5})(-of-(\d{1,5})\.(safetensors|bin))")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")


def read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise HotcoldError(f"{path} is damaged ({first_line(error)}). Fetch it again.") from None
    if not isinstance(settings, dict):
        raise HotcoldError(f"{path} does not hold a JSON object. Fetch it again.")
    return settings


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in TOKENIZER_FILES)


def file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def weight_files(folder: Path, names: Collection[str] | None = None) -> list[Path]:
    """Those that should be there. `names` are the files to choose from, if not the folder's."""
    names = file_names(folder) if names is None else names
    first = next((name for name in WEIGHT_FILES if name in names), None)
    if first is None:
        return [folder / shard for shard in _numbered_shards(names)]
    if not first.endswith(".json"):
        return [folder / first]
    shards = read_settings(folder / first).get("weight_map")
    if not (shards and isinstance(shards, dict) and {*map(type, shards.values())} == {str}):
        raise HotcoldError(f"{folder / first} is damaged: it lists no shards. Fetch it again.")
    return [folder / Path(shard).name for shard in sorted(set(shards.values()))]


def _numbered_shards(names: Collection[str]) -> list[str]:
    """With no index, the names tell which belong together, unless there are rival sets."""
    matches = [match for name in sorted(names) if (match := _SHARD.fullmatch(name))]
    matches = [match for match in matches if match[5] == "safetensors"] or matches
    if len({(match[1], match[3]) for match in matches}) != 1:
        return []
    stem, number, ending, count, _ = matches[0].groups()
    if len(matches) >= int(count):
        return [match[0] for match in matches]
    return [f"{stem}{n + 1:0{len(number)}}{ending}" for n in range(int(count))]


def lacks_weights(model: str, names: Collection[str]) -> HotcoldError:
    others = sorted(name for name in names if name.endswith(_OTHER_WEIGHTS))
    if any(map(_SHARD.fullmatch, others)):
        return HotcoldError(
            f"{model} has several sets of shards, and no model.safetensors.index.json to say "
            "which is the model. Add the index, or remove the other sets."
        )
    found = f" (hotcold does not read {', '.join(others[:3])})" if others else ""
    return HotcoldError(
        f"{model} has no model.safetensors or pytorch_model.bin{found}. Download its weights."
    )


def refuse_adapter(model: Path | str, names: Collection[str]) -> None:
    if "adapter_config.json" in names and any(name in names for name in ADAPTER_WEIGHTS):
        raise HotcoldError(
            f"{model} holds a LoRA or other adapter (adapter_config.json), which hotcold does not "
            "apply. Save PEFT's merge_and_unload() in a new folder, and give that."
        )


def check_matrix_type(path: Path, tensor: str, kind: str) -> None:
    if kind not in _FLOATS:
        refuse(f"{path} stores {tensor} as {kind}, and no settings or scales say how to read that")


def read_scheme(folder: Path) -> Scheme | None:
    """How its weights are quantised, if they are. Refuses a way that is not known."""
    config = folder / "config.json"
    if config.is_file() and (scheme := scheme_in_config(read_settings(config))):
        return scheme
    for name, method in QUANTISATION_FILES.items():
        if (folder / name).is_file():
            settings = read_settings(folder / name)
            stated = settings.get("quantization", settings)
            if scheme := parse_scheme(stated, str(folder / name), method):
                return scheme
    return None


def check_plain(folder: Path) -> None:
    """Refuses weights whose meaning is not known, from the settings and the files' headers."""
    names = file_names(folder)
    refuse_adapter(folder, names)
    weights = weight_files(folder, names)
    for path in () if read_scheme(folder) else weights:
        for tensor, kind in _stored_types(path).items():
            if tensor.endswith(".weight"):
                check_matrix_type(path, tensor, kind)
    for path in sorted({folder / name for name in names} - {*weights}) if weights else ():
        if (tensors := _stored_types(path)) and all(map(QUANTISATION_TENSOR.fullmatch, tensors)):
            refuse(f"{path} holds scales, such as {min(tensors)}, but is not one of the shards")


def _stored_types(path: Path) -> dict[str, str]:
    """From a safetensors header. Damage is reported when the weights are read."""
    if path.suffix == ".safetensors":
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
            return {name: file.get_slice(name).get_dtype() for name in list(file.keys())}
    return {}
