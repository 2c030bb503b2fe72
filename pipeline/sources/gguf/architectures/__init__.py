"""For each of llama.cpp's architectures, what undoes its converter. None needs torch.

A function fills in a translation's tensors, and returns the config.json of one of our families.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from .....runtime.system.errors import HotcoldError, first_line
from ..contents import Contents
from ..lazy import Lazy
from ..translation import Settings, Translation


def _discover() -> dict[str, Callable[[Translation], Settings]]:
    found: dict[str, Callable[[Translation], Settings]] = {}
    for file in pkgutil.iter_modules(__path__):
        found |= getattr(import_module(f"{__name__}.{file.name}"), "ARCHITECTURES", {})
    return dict(sorted(found.items()))


ARCHITECTURES = _discover()


def translate(contents: Contents) -> tuple[Settings, dict[str, Lazy]]:
    model = Translation(contents)
    if model.architecture not in ARCHITECTURES:
        raise HotcoldError(
            f"{contents.header.file} has the architecture {model.architecture[:40]!r}, which "
            f"hotcold does not read from GGUF. It reads: {', '.join(ARCHITECTURES)}."
        )
    try:
        config = ARCHITECTURES[model.architecture](model)
        model.check_all_used()
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise contents.header.damaged(f"a setting is impossible: {first_line(error)}") from None
    return config, model.tensors
