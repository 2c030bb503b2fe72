"""From a Hugging Face checkpoint to a bundle: `prepare`, or its four stages one at a time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundling import bundle
    from .evaluation import evaluate
    from .finetuning.converting import finetune
    from .preparing import prepare
    from .solving import solve
    from .tracing import trace
    from .training import train

__all__ = ["bundle", "evaluate", "finetune", "prepare", "solve", "trace", "train"]

_MODULES = [
    "bundling",
    "evaluation",
    "finetuning.converting",
    "preparing",
    "solving",
    "tracing",
    "training",
]


def __getattr__(name: str) -> Any:
    # torch is slow to import, and neither `solve` nor `evaluate` needs it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[__all__.index(name)]}", __name__), name)
