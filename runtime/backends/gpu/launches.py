"""Blocks on a GPU only queue work. A token's launches are bound once and reused."""

from collections.abc import Callable, Hashable

from .card import Launch
from .workspace import Workspace


class Launcher:
    def __init__(self, work: Workspace) -> None:
        self.work = work
        self._bound: dict[Hashable, list[Launch]] = {}

    def launch(self, tokens: int, key: Hashable, bind: Callable[[], list[Launch]]) -> None:
        if tokens == 1 and key not in self._bound:
            self._bound[key] = bind()
        for launch in self._bound[key] if tokens == 1 else bind():
            launch()
