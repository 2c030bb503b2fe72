"""A bundle of random weights in the shape of a sparse 7B or of a mixture of experts."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from ...runtime.bundle.architecture import summarize
from ...runtime.bundle.manifest import MANIFEST, PLACEMENT, Manifest, part_file
from ...runtime.bundle.reader import Bundle
from ...runtime.model.precision import Weights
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


SHAPES = {
    "7b": _shape(4096, 14336, 32, 32, 32000),
    "tiny": _shape(512, 2048, 2, 8, 1024),
    "moe": _shape(1536, 768, 32, 12, 32000) | _experts(4, 32),
    "tiny-moe": _shape(256, 256, 2, 4, 1024) | _experts(2, 8),
}


def _config(shape: str, layers: int | None) -> dict[str, Any]:
    if shape not in SHAPES:
        raise HotcoldError(f"{shape!r} is not a synthetic shape. Choose from {', '.join(SHAPES)}.")
    return SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})


def shape_spec(shape: str, layers: int | None) -> ModelSpec:
    return describe(_config(shape, layers)).spec


def synthetic_bundle(root: Path, shape: str, weights: Weights, layers: int | None) -> Bundle:
    config, spec = _config(shape, layers), shape_spec(shape, layers)
    wanted = fingerprint(config, weights, _RECIPE)
    folder = root / f"synthetic-{shape}-{len(spec.decoder)}-layers-{weights}"
    with claim(folder, "bundle", MANIFEST):
        with suppress(HotcoldError):
            if (existing := Bundle(folder)).manifest.fingerprint == wanted:
                return existing
        with staged(folder, wanted, MANIFEST) as partial:
            source = (RandomExperts if spec.has_experts else RandomWeights)(spec, weights)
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
