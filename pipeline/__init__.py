"""From a Hugging Face checkpoint to a bundle: `prepare`, or its four stages one at a time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .torch_setup import load_torch

if TYPE_CHECKING:
    from .evaluation.against_dense import evaluate
    from .evaluation.questions import evaluate_answers
    from .finetuning.converting import finetune
    from .powerinfer.exporting import export
    from .powerinfer.importing import import_model
    from .reporting.page import report
    from .stages.bundling import bundle
    from .stages.planning import plan
    from .stages.preparing import prepare
    from .stages.solving import solve
    from .stages.tracing import trace
    from .stages.training import train

__all__ = [
    "bundle",
    "evaluate",
    "evaluate_answers",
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
    "bundle": "stages.bundling",
    "evaluate": "evaluation.against_dense",
    "evaluate_answers": "evaluation.questions",
    "export": "powerinfer.exporting",
    "finetune": "finetuning.converting",
    "import_model": "powerinfer.importing",
    "plan": "stages.planning",
    "prepare": "stages.preparing",
    "report": "reporting.page",
    "solve": "stages.solving",
    "trace": "stages.tracing",
    "train": "stages.training",
}


def __getattr__(name: str) -> Any:
    # torch is slow to import, and `plan`, `solve` and `evaluate` do not need it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("prepare", "trace", "train", "bundle"):
        load_torch()
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
