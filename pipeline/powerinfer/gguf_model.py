"""A PowerInfer file as a source of weights, under our tensor names."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from ...runtime.model.formats import BLOCK_BYTES, Format, from_plain_blocks
from ...runtime.model.precision import Weights
from ...runtime.model.selector import FEATURES, SCORES
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import write_bytes
from ...runtime.text.settings import CHAT_TEMPLATE, TOKENIZER, TextSettings
from ..sources.checkpoint import samples_of
from ..sources.families import describe
from .gguf_reading import GgufFile, Kind, StoredTensor
from .gguf_writing import KINDS
from .tensor_names import FAMILIES, OPT_CONTEXT, OPT_SHIFT, POSITIONS, pieces
from .vocabulary import read_tokenizer

SUFFIX = ".powerinfer.gguf"


class GgufModel:
    def __init__(self, path: Path, activation: str | None) -> None:
        """No setting records the activation, so it is ReLU unless one is given."""
        self.file, self.activation = GgufFile(path), activation
        self.name = path.name.removesuffix(SUFFIX).removesuffix(".gguf")
        self.commit: str | None = None
        self.sampling: dict[str, float] = {}
        self.family = self.file.get("general.architecture", str)
        if self.family not in FAMILIES:
            raise HotcoldError(
                f"{path} has the architecture {self.family[:40]!r}, and only PowerInfer's "
                f"{', '.join(FAMILIES)} can be imported. Prepare the model's checkpoint instead."
            )
        self.config = self._config()
        try:
            described = describe(self.config, activation)
        except HotcoldError as error:
            raise HotcoldError(str(error).replace("config.json", str(path))) from None
        # The file's context already allows for any RoPE scaling.
        self.spec = replace(described.spec, max_context=described.stated["max_context"])
        self.threshold = self.file.get("powerinfer.sparse_threshold", float, 0.0)
        self._check_tensors()

    @cached_property
    def identity(self) -> str:
        settings = msgspec.json.encode(self.file.settings)
        return hashlib.sha256(settings + samples_of(self.file.path)).hexdigest()

    @property
    def weights(self) -> Weights:
        """The smallest of our formats that loses next to nothing of the file's."""
        kind = self.file.tensors["blk.0.ffn_down_t.weight"].kind
        return "f16" if kind in (Kind.F16, Kind.F32) else "q4_0" if kind == Kind.Q4_0 else "q8_0"

    def cautions(self) -> Iterator[str]:
        settings = self.file.settings
        if self.family == "llama" and settings.get("general.name") == "Llama":
            yield (
                "This seems to be from convert-hf-to-powerinfer-gguf.py, which misorders a Llama's "
                "queries and keys. If the text is garbled, import the checkpoint with --predictors."
            )
        if self.family == "falcon" and gguf.Keys.Tokenizer.HF_JSON not in settings:
            yield (
                "Text will be split by GPT-2's rule, which differs from Falcon's "
                "at digits and punctuation. Importing the checkpoint keeps its own tokenizer."
            )

    def load(self, part: str) -> dict[str, torch.Tensor]:
        shapes = self.spec.tensors(part)
        return {name: self._floats(part, name, shape) for name, shape in shapes.items()}

    def predictor(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        part, shapes = f"decoder.{layer}", self._predictor_shapes(layer)
        first, second = (self._floats(part, name, shape) for name, shape in shapes.items())
        return first, second

    def quantized(
        self, part: str, name: str, matrix: torch.Tensor, format: Format
    ) -> np.ndarray | None:
        """The file's own blocks if they are in that format, since rounding twice loses more."""
        if name == HEAD and self.spec.tied_head:
            name = EMBEDDING
        stored = self._pieces(part, name, tuple(matrix.shape))
        if format == "f16" or any(tensor.kind != KINDS.get(format) for tensor, _ in stored):
            return None
        blocks = np.empty((len(matrix), stored[0][0].data.shape[1]), np.uint8)
        for tensor, rows in stored:
            blocks[rows] = tensor.data
        return from_plain_blocks(blocks.reshape(len(matrix), -1, BLOCK_BYTES[format]))

    def export_tokenizer(self, folder: Path) -> TextSettings:
        text, settings = read_tokenizer(self.file, self.family)
        write_bytes(folder / TOKENIZER, text.encode())
        if template := self.file.get(gguf.Keys.Tokenizer.CHAT_TEMPLATE, str, ""):
            write_bytes(folder / CHAT_TEMPLATE, template.encode())
        return settings

    def _setting(self, name: str, kind: type, *default: Any) -> Any:
        return self.file.get(f"{self.family}.{name}", kind, *default)

    def _config(self) -> dict[str, Any]:
        """The config.json that its checkpoint would have."""
        get, family = self._setting, self.family
        heads, neurons = get("attention.head_count", int), get("feed_forward_length", int)
        config: dict[str, Any] = {
            "model_type": family,
            "vocab_size": len(self.file.list_of(gguf.Keys.Tokenizer.LIST, str)),
            "hidden_size": get("embedding_length", int),
            "num_hidden_layers": get("block_count", int),
            "num_attention_heads": heads,
            "max_position_embeddings": get("context_length", int),
            "tie_word_embeddings": family == "opt",
        }
        if family == "opt":
            context = min(config["max_position_embeddings"], OPT_CONTEXT)
            return config | {"ffn_dim": neurons, "max_position_embeddings": context}
        kv_heads = get("attention.head_count_kv", int, heads)
        config |= {"hidden_act": "relu", "rope_theta": get("rope.freq_base", float, 10_000.0)}
        config |= self._rope_scaling()
        if family == "falcon":
            return config | {
                "new_decoder_architecture": True,
                "num_kv_heads": kv_heads,
                "ffn_hidden_size": neurons,
                "layer_norm_epsilon": get("attention.layer_norm_epsilon", float),
            }
        return config | {
            "num_key_value_heads": kv_heads,
            "intermediate_size": neurons,
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon", float),
            "sliding_window": None,
        }

    def _rope_scaling(self) -> dict[str, Any]:
        get = self._setting
        factor = get("rope.scaling.factor", float, 0) or get("rope.scale_linear", float, 0)
        if (kind := get("rope.scaling.type", str, "linear")) == "none" or factor in (0, 1):
            return {}
        if kind != "linear":
            raise HotcoldError(
                f"{self.file.path} has {kind[:40]!r} RoPE scaling, which cannot be imported. "
                "Import the model's checkpoint with --predictors instead."
            )
        return {"rope_scaling": {"rope_type": kind, "factor": factor}}

    def _predictor_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        ffn, width = self.spec.ffns[layer], self._stored(f"blk.{layer}.fc1.weight").shape[0]
        return {
            f"{FEATURES}.weight": (width, ffn.hidden),
            f"{SCORES}.weight": (ffn.neurons, width),
        }

    def _stored(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        tensors = self.file.tensors
        if name not in tensors:
            name = name.replace("attn_norm_2", "attn_norm")
        if name not in tensors:
            raise self.file.damaged(f"{name} is missing")
        if shape not in (None, tensors[name].shape):
            raise self.file.damaged(f"{name} has the shape {tensors[name].shape}, not {shape}")
        return tensors[name]

    def _pieces(
        self, part: str, name: str, shape: tuple[int, ...]
    ) -> list[tuple[StoredTensor, np.ndarray]]:
        found = pieces(self.family, self.spec, part, name, shape[0]).items()
        return [(self._stored(theirs, (len(rows), *shape[1:])), rows) for theirs, rows in found]

    def _floats(self, part: str, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        values = np.empty(shape, np.float32)
        if name == "positions":
            values[:] = self._position_table().floats()[OPT_SHIFT:][: len(values)]
        for tensor, rows in self._pieces(part, name, shape):
            values[rows] = tensor.floats()
        if not np.isfinite(values).all():
            raise self.file.damaged(f"the {name} of {part} is not finite")
        return torch.from_numpy(values)

    def _position_table(self) -> StoredTensor:
        return self._stored(POSITIONS, (OPT_CONTEXT + OPT_SHIFT, self.spec.hidden))

    def _check_tensors(self) -> None:
        """Before anything of the sizes that its settings claim is allocated."""
        spec = self.spec
        self._stored("token_embd.weight", (spec.vocabulary, spec.hidden))
        self._stored("blk.0.ffn_down_t.weight", (spec.ffns[0].neurons, spec.hidden))
        used = {id(self._position_table())} if spec.learned_positions else set()
        for layer, part in enumerate(spec.parts, -1):
            shapes = spec.tensors(part) | ({} if part == SHARED else self._predictor_shapes(layer))
            for name, shape in shapes.items():
                used |= {id(tensor) for tensor, _ in self._pieces(part, name, shape)}
        spare = ("rope_freqs.weight", "output.weight")  # derived, and a copy of OPT's embedding
        for name, tensor in self.file.tensors.items():
            if id(tensor) not in used and name not in spare:
                raise self.file.damaged(f"{name[:64]!r} is not part of PowerInfer's {self.family}")
