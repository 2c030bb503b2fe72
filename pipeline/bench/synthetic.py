"""A bundle of random weights whose real predictors select neurons as a sparse 7B's do."""

from contextlib import suppress
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import tokenizers

from ...runtime.architecture import SEGMENT, Architecture
from ...runtime.bundle import Bundle
from ...runtime.errors import HotcoldError
from ...runtime.files import write_bytes, write_json
from ...runtime.formats import Format, encode
from ...runtime.manifest import (
    MANIFEST,
    PLACEMENT,
    TOKENIZER,
    Manifest,
    Selector,
    TextSettings,
    Weights,
    matrix_format,
    part_file,
)
from ...runtime.planning import Budget, place
from ...runtime.progress import track
from ...runtime.tensor_files import write_tensors
from ..encoding import list_files
from ..estimates import selection_frequencies
from ..families import describe
from ..staging import claim, fingerprint, staged

SELECTED = 0.2  # of the neurons; half of those fire
_RECIPE = 1  # raise this when the weights change, so that cached ones are made again
_OUTPUT_SCALE = 0.1  # keeps the embedding dominant, so that every token selects afresh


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


SHAPES = {"7b": _shape(4096, 14336, 32, 32, 32000), "tiny": _shape(512, 2048, 2, 8, 1024)}


def _config(shape: str, layers: int | None) -> dict[str, Any]:
    if shape not in SHAPES:
        raise HotcoldError(f"{shape!r} is not a synthetic shape. Choose from {', '.join(SHAPES)}.")
    return SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {})


def shape_architecture(shape: str, layers: int | None) -> Architecture:
    return describe(_config(shape, layers)).architecture


def synthetic_bundle(root: Path, shape: str, weights: Weights, layers: int | None) -> Bundle:
    config, model = _config(shape, layers), shape_architecture(shape, layers)
    selector, wanted = (
        Selector(kind="predicted", width=model.hidden // 4),
        fingerprint(config, weights, _RECIPE),
    )
    folder = root / f"synthetic-{shape}-{model.layers}-layers-{weights}"
    with claim(folder, "bundle", MANIFEST):
        with suppress(HotcoldError):
            if (existing := Bundle(folder)).manifest.fingerprint == wanted:
                return existing
        with staged(folder, wanted, MANIFEST) as partial:
            source = _RandomWeights(model, selector, weights)
            for index, part in track(enumerate(model.parts), "Writing synthetic weights"):
                if not (path := partial / part_file(part)).is_file():
                    write_tensors(path, source.part(part, seed=index))
            words = {f"t{token}": token for token in range(model.vocabulary)}
            tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0"))
            write_bytes(partial / TOKENIZER, tokenizer.to_str().encode())
            manifest = Manifest(
                model=f"synthetic {shape} (random weights, {model.layers} layers)",
                identity=wanted,
                fingerprint=wanted,
                source_config=config,
                weights=weights,
                architecture=model,
                text=TextSettings(end_tokens=(), special_tokens={}),
                selectors=[selector] * model.layers,
                files=list_files(partial, model, weights),
            )
            write_json(partial / MANIFEST, manifest)
            write_json(partial / PLACEMENT, place(Bundle(partial).layout, weights, Budget.parse()))
    return Bundle(folder)


class _RandomWeights:
    """Matrices take their rows from a few encoded pools, which is far quicker than encoding."""

    def __init__(self, model: Architecture, selector: Selector, weights: Weights) -> None:
        self.model, self.selector, self.weights = model, selector, weights
        self.frequencies = selection_frequencies(model.neurons, SELECTED)
        self.pools: dict[tuple[str, Format], np.ndarray] = {}

    def part(self, part: str, seed: int) -> dict[str, np.ndarray]:
        shapes, random = self.model.shapes(part), np.random.default_rng([1, seed])
        if part in self.model.decoder_parts:
            shapes |= self.selector.shapes(self.model)
        # No biases and a gain of 1, so that PowerInfer's form of predictor selects the same.
        vectors = {f"{SEGMENT}.selected": self.frequencies, f"{SEGMENT}.kept": self.frequencies / 2}
        arrays = {}
        for name, shape in shapes.items():
            if not name.endswith(".weight"):
                arrays[name] = vectors.get(name, np.full(shape, name.endswith(".gain"), np.float32))
                continue
            role = name.split(".")[-2]
            pool = self._pool(role, matrix_format(part, name, self.weights))
            rows = random.choice(len(pool), shape[0], replace=False)
            arrays[name] = pool if role == "scores" else pool[rows]
        return arrays

    def _pool(self, role: str, format: Format) -> np.ndarray:
        role = "output" if role == "down" else role
        role = role if role in ("scores", "embedding", "output") else "input"
        if (role, format) not in self.pools:
            self.pools[role, format] = encode(self._floats(role), format)
        return self.pools[role, format]

    def _floats(self, role: str) -> np.ndarray:
        model, random = self.model, np.random.default_rng(list(role.encode()))
        if role != "scores":
            rows = max(model.neurons, model.vocabulary if role != "output" else 0)
            scale = {"embedding": model.hidden**0.5, "input": 1, "output": _OUTPUT_SCALE}[role]
            floats = random.standard_normal((rows, model.hidden), dtype=np.float32)
            return floats * np.float32(scale / model.hidden**0.5)
        # Features are rectified standard normals. A row's mean then sets how often it is positive.
        width = self.selector.width or 0
        mean, spread = (2 * np.pi) ** -0.5, (0.5 - 0.5 / np.pi) ** 0.5
        noise = random.standard_normal((model.neurons, width), dtype=np.float32)
        offsets = np.array([NormalDist().inv_cdf(share) for share in self.frequencies.tolist()])
        offsets *= spread / (mean * width**0.5)
        return (noise - noise.mean(1, keepdims=True) + offsets[:, None]) / width**0.5
