"""From a Hugging Face checkpoint to a bundle: `prepare`, or its four stages one at a time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundling import bundle
    from .evaluation import evaluate
    from .exchange.exporting import export
    from .exchange.importing import import_model
    from .finetuning.converting import finetune
    from .outlook import plan
    from .preparing import prepare
    from .reporting.page import report
    from .solving import solve
    from .tracing import trace
    from .training import train

__all__ = [
    "bundle",
    "evaluate",
    "export",
    "finetune",
    "import_model",
    "plan",
    "prepare",
    "report",
    "solve",
    "trace",
    "train",
]

_MODULES = {
    "bundle": "bundling",
    "evaluate": "evaluation",
    "export": "exchange.exporting",
    "finetune": "finetuning.converting",
    "import_model": "exchange.importing",
    "plan": "outlook",
    "prepare": "preparing",
    "report": "reporting.page",
    "solve": "solving",
    "trace": "tracing",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    # torch is slow to import, and `plan`, `solve` and `evaluate` do not need it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
