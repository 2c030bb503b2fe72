"""An option that takes one value and is given several does not lose them silently."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from ..runtime.system.progress import notify

_HINTS = {
    "--vram-budget": " `plan` and `solve` compare budgets; two GPUs are written as 12GiB,8GiB.",
    "--weights": " `plan` and `solve` compare formats.",
}


class NoticingRepeats(TyperCommand):
    """The last one still counts, since scripts override their own defaults that way."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        single = (p for p in given if isinstance(p, TyperOption) and not (p.multiple or p.is_flag))
        for name, count in Counter(max(option.opts, key=len) for option in single).items():
            if count > 1:
                hint = _HINTS.get(name, "")
                notify(f"{name} is given {count} times, and only the last counts.{hint}")
        return super().parse_args(ctx, args)
