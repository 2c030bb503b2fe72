"""Turning a GGUF's settings and tensors into a checkpoint's, with nothing silently left over."""

import re
from typing import Any, NoReturn

import numpy as np

from ....runtime.model.spec import MOST_LAYERS
from ....runtime.system.errors import HotcoldError
from .contents import Contents
from .header import REQUIRED
from .lazy import Change, Lazy, changed
from .packed import Packed

Settings = dict[str, Any]  # as in a config.json

# These matter only to images, to embeddings, or to how llama.cpp arranges its own work.
_HARMLESS = re.compile(
    r"vocab_size.*|tensor_data_layout|pooling_type|rope\.(dimension_sections|section_order)"
    r"|rope\.scaling\.finetuned|n_deepstack_layers|deepstack_mapping"
)
_KINDS = ("weight", "bias")


class Translation:
    def __init__(self, contents: Contents) -> None:
        self.header, self.left = contents.header, dict(contents.tensors)
        self.architecture = self.header.get("general.architecture", str)
        self.tensors: dict[str, Lazy] = {}  # by the checkpoint's names
        prefix = f"{self.architecture}."
        self._settings = {
            key.removeprefix(prefix): value
            for key, value in self.header.settings.items()
            if key.startswith(prefix)
        }
        self._read: set[str] = set()

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        """One of the architecture's settings."""
        self._read.add(key)
        if (value := self._settings.get(key, default)) is REQUIRED:
            raise self.header.damaged(f"{self.architecture}.{key} is missing")
        return decimal(value) if key in self._settings else value

    def stated(self, **keys: str) -> Settings:
        """Those of these settings that the file has, under the names given."""
        return {name: v for name, key in keys.items() if (v := self.get(key, None)) is not None}

    def by_layer(self, key: str, default: Any = REQUIRED) -> list[Any]:
        """Any setting may be one value or a list."""
        value, count = self.get(key, default), len(self.layers)
        if isinstance(value, list) and len(value) < count:
            raise self.header.damaged(f"{key} has {len(value)} values for {count} layers")
        return value[:count] if isinstance(value, list) else [value] * count

    def same(self, key: str, default: Any = REQUIRED) -> Any:
        """The one value of all the layers that have any."""
        values = {value for value in self.by_layer(key, default) if value}
        if len(values) > 1:
            self.refuse(key)
        return values.pop() if values else 0

    def require(self, key: str, supported: Any) -> None:
        if self.get(key, supported) != supported:
            self.refuse(key)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def refuse(self, key: str) -> NoReturn:
        raise HotcoldError(
            f"{self.header.file} sets {self.architecture}.{key} to {self.get(key, None)!r:.80}, "
            "which hotcold does not support. Choose a model without that setting."
        )

    @property
    def layers(self) -> range:
        """Without those that predict tokens after the next."""
        count = self.get("block_count") - self.get("nextn_predict_layers", 0)
        if not 0 < count <= MOST_LAYERS:
            self.refuse("block_count")
        return range(count)

    def has(self, name: str) -> bool:
        """Whether any layer has such a tensor, that has not been taken."""
        return any(f"blk.{layer}.{name}" in self.left for layer in self.layers)

    def take(self, name: str) -> Packed:
        if name not in self.left:
            raise self.header.damaged(f"it lacks the tensor {name}")
        return self.left.pop(name)

    def rename(self, old: str, new: str, change: Change | None = None) -> None:
        """A module's weight and bias, as far as the file has them."""
        for kind in _KINDS:
            if stored := self.left.pop(f"{old}.{kind}", None):
                self.tensors[f"{new}.{kind}"] = changed(change, stored) if change else stored

    def split(self, fused: str, **parts: int) -> None:
        """Where a block has joined these modules by rows, as if it had not."""
        block = fused.rpartition(".")[0]
        for kind in _KINDS:
            if stored := self.left.pop(f"{fused}.{kind}", None):
                if stored.shape[0] != sum(parts.values()):
                    raise self.header.damaged(f"{fused} has another shape than its settings say")
                first = 0
                for name, count in parts.items():
                    self.left[f"{block}.{name}.{kind}"] = stored.rows(first, count)
                    first += count

    def check_all_used(self) -> None:
        self.require("attention.causal", True)
        for key, value in self._settings.items():
            is_on = any(value) if isinstance(value, list) else value
            if is_on and key not in self._read and not _HARMLESS.fullmatch(key):
                self.refuse(key)
        for key in (key for key in self.header.settings if ".hadamard." in key):
            raise HotcoldError(
                f"{self.header.file} has rotated weights ({key[:64]}), which hotcold does not "
                "undo. Choose another quantisation."
            )
        ahead = tuple(f"blk.{n}." for n in range(len(self.layers), self.get("block_count")))
        for name in (name for name in self.left if not name.startswith(ahead)):
            raise HotcoldError(
                f"{self.header.file} holds {name[:64]}, which hotcold does not know in a model of "
                f"the architecture {self.architecture}. Give the model's Hugging Face checkpoint."
            )


def decimal(value: Any) -> Any:
    """A float32 as the short number that its config had, such as 1e-5."""
    if isinstance(value, list):
        return list(map(decimal, value))
    with np.errstate(over="ignore"):
        return float(str(np.float32(value))) if isinstance(value, float) else value
