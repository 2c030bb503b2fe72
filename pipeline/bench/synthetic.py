"""A bundle of random weights in the shape of a sparse 7B, or of a mixture of experts."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from ...runtime.bundle.architecture import summarize
from ...runtime.bundle.manifest import MANIFEST, PLACEMENT, Manifest, part_file
from ...runtime.bundle.reader import Bundle
from ...runtime.model.precision import Weights, as_stored
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget, place
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import write_bytes, write_json
from ...runtime.system.progress import track
from ...runtime.system.tensor_files import write_tensors
from ...runtime.text.settings import TOKENIZER, TextSettings
from ..quantizing.quantizer import list_files
from ..sources.families import describe
from ..storage.staging import claim, fingerprint, staged
from .random_layers import RandomLayers
from .random_weights import RandomExperts, RandomWeights

_RECIPE = 1  # raise this when the weights change, so that cached ones are made again


def _shape(hidden: int, neurons: int, layers: int, heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_act": "relu",
        "hidden_size": hidden,
        "intermediate_size": neurons,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
    }


def _experts(routed: int, count: int) -> dict[str, Any]:
    experts = {"num_local_experts": count, "num_experts_per_tok": routed}
    return {"model_type": "mixtral", "num_key_value_heads": 2} | experts


# The real widths. Positions are not scaled, which costs the same.
_GPT_OSS = _shape(2880, 2880, 24, 64, 201_088) | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "rope_parameters": {"rope_type": "default"},
}
_NEMOTRON_PATTERN = "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME"
_NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131_072,
    "hidden_size": 2688,
    "max_position_embeddings": 8192,
    "hybrid_override_pattern": _NEMOTRON_PATTERN,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
_DENSE_ONLY = {"gpt-oss-20b": _GPT_OSS, "nemotron-3-nano": _NEMOTRON}
SHAPES = _DENSE_ONLY | {
    "7b": _shape(4096, 14336, 32, 32, 32000),
    "tiny": _shape(512, 2048, 2, 8, 1024),
    "moe": _shape(1536, 768, 32, 12, 32000) | _experts(4, 32),
    "tiny-moe": _shape(256, 256, 2, 4, 1024) | _experts(2, 8),
}


def _config(shape: str, layers: int | None) -> dict[str, Any]:
    if shape not in SHAPES:
        raise HotcoldError(f"{shape!r} is not a synthetic shape. Choose from {', '.join(SHAPES)}.")
    if layers and SHAPES[shape]["model_type"] == "nemotron_h":
        if layers <= (first := _NEMOTRON_PATTERN.index("*")):
            raise HotcoldError(f"That shape needs {first + 1} --layers or more, to have attention.")
        return SHAPES[shape] | {"hybrid_override_pattern": _NEMOTRON_PATTERN[:layers]}
    return SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})


def shape_spec(shape: str, layers: int | None) -> ModelSpec:
    return describe(_config(shape, layers)).spec


def synthetic_bundle(root: Path, shape: str, weights: Weights, layers: int | None) -> Bundle:
    config, spec = _config(shape, layers), as_stored(shape_spec(shape, layers), weights)
    wanted = fingerprint(config, weights, _RECIPE)
    folder = root / f"synthetic-{shape}-{len(spec.decoder)}-layers-{weights}"
    with claim(folder, "bundle", MANIFEST):
        with suppress(HotcoldError):
            if (existing := Bundle(folder)).manifest.fingerprint == wanted:
                return existing
        with staged(folder, wanted, MANIFEST) as partial:
            sparse = RandomExperts if spec.has_experts else RandomWeights
            source = RandomLayers(spec, weights) if shape in _DENSE_ONLY else sparse(spec, weights)
            for index, part in track(enumerate(spec.parts), "Writing synthetic weights"):
                if not (path := partial / part_file(part)).is_file():
                    write_tensors(path, source.part(part, seed=index))
            words = {f"t{token}": token for token in range(spec.vocabulary)}
            tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0"))
            write_bytes(partial / TOKENIZER, tokenizer.to_str().encode())
            manifest = Manifest(
                model=f"synthetic {shape} (random weights, {len(spec.decoder)} layers)",
                identity=wanted,
                fingerprint=wanted,
                source_config=config,
                weights=weights,
                architecture=summarize(spec),
                spec=spec,
                text=TextSettings(end_tokens=(), special_tokens={}),
                selectors=[source.selector] * len(spec.ffns),
                files=list_files(partial, spec, weights),
            )
            write_json(partial / MANIFEST, manifest)
            write_json(partial / PLACEMENT, place(Bundle(partial).layout, weights, Budget.parse()))
    return Bundle(folder)
