"""Runs bundles. Imports neither torch nor transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .system.errors import HotcoldError

if TYPE_CHECKING:
    from .engine import Completion, Engine
    from .generate.sampling import Sampling
    from .loading.placements import Devices

__all__ = ["Completion", "Devices", "Engine", "HotcoldError", "Sampling"]


def __getattr__(name: str) -> Any:
    # Numba is slow to import, and commands that only read a bundle do not need it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".engine", __name__), name)
