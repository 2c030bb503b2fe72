"""One short description for each model family, found by its `model_type`."""

from dataclasses import replace
from typing import Any

import msgspec

from ...runtime.architecture import Architecture
from ...runtime.errors import HotcoldError, first_line
from . import llama, opt, t5
from .family import Config, Description

FAMILIES = {"llama": llama.describe, "opt": opt.describe, "t5": t5.describe}


def describe(settings: dict[str, Any]) -> Description:
    family = str(settings.get("model_type"))
    if family not in FAMILIES:
        raise HotcoldError(
            f"The model family {family!r} is not supported. "
            f"Choose a model whose model_type is one of: {', '.join(FAMILIES)}."
        )
    config = Config(settings)
    try:
        description = FAMILIES[family](config)
        # Only decoding checks the record's types and ranges.
        checked = msgspec.convert(msgspec.to_builtins(description.architecture), Architecture)
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise HotcoldError(
            f"config.json has an impossible value ({first_line(error)}). "
            "Check that it is the model's own."
        ) from None
    config.refuse_unread()
    return replace(description, architecture=checked)
