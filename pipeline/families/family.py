"""What a model family must say about itself."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from ...runtime.architecture import Activation, Architecture
from ...runtime.errors import HotcoldError

_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

# Settings that cannot change the logits: bookkeeping, training, and defaults for generating.
_HARMLESS = re.compile(
    r"_.*|.*_version|.*_token_id|.*dropout.*|.*layerdrop|init(ializer)?_.*|output_.*|return_dict.*"
    r"|(torch_)?dtype|architectures|model_type|use_cache|tokenizer_class|transformers\.js_config"
    r"|is_.*_config|unsloth_.*|gradient_checkpointing|id2label|label2id|num_labels|problem_type"
    r"|finetuning_task|prefix|task_specific_params|torchscript|use_bfloat16|tf_legacy_loss"
    r"|chunk_size_feed_forward|(min|max)_length|do_sample|early_stopping|num_beam.*|temperature"
    r"|top_[kp]|typical_p|.*_penalty|.*no_repeat_ngram_size|bad_words_ids|num_return_sequences"
    r"|.*suppress_tokens|remove_invalid_values|pretraining_tp|name_or_path"
)
_REQUIRED: Any = object()


class Config:
    """A `config.json` that notes which settings were read, so that none is silently ignored."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._read: set[str] = set()

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        self._read.add(name)
        value = self._settings.get(name)
        if value is None and default is _REQUIRED:
            raise HotcoldError(f"config.json has no {name}. Check that it is the model's own.")
        return default if value is None else value

    def require(self, name: str, supported: Any) -> None:
        if (value := self.get(name, supported)) != supported:
            self.refuse(name, value)

    def activation(self, name: str, default: str) -> Activation:
        if (value := self.get(name, default)) not in _ACTIVATIONS:
            self.refuse(name, value)
        return _ACTIVATIONS[value]

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise HotcoldError(
            f"config.json sets {name} to {value!r}, which hotcold does not support. "
            "Choose a model without that setting."
        )

    def refuse_unread(self) -> None:
        for name, value in self._settings.items():
            # Null, false and empty all mean that a feature is off.
            if value and name not in self._read and not _HARMLESS.fullmatch(name):
                raise HotcoldError(
                    f"config.json has a setting that hotcold does not know: {name}. If it does not "
                    "change what the model computes, remove it from a local copy."
                )


Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Description:
    """One checkpoint's architecture, and where its tensors are.

    `names` maps `shared`, `decoder` and `encoder` to our module names and the checkpoint's, in
    which `{}` is the layer. Several names are joined by rows. A norm's gain is its `weight`.
    """

    architecture: Architecture
    names: dict[str, dict[str, str | tuple[str, ...]]]
    convert: dict[str, Convert] = field(default_factory=dict)  # by our tensor name
    unused: str = "$^"  # a pattern for the checkpoint's tensors that are not needed
