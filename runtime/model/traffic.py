"""How much of what decoding needs has to come from a slower memory."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Literal, Protocol, runtime_checkable

SlowTier = Literal["ram", "disk"]  # below VRAM, and below RAM


@dataclass
class Traffic:
    """Running totals at one boundary, of FFN rows while decoding. Prompts are not counted."""

    needed_bytes: int = 0
    missed_bytes: int = 0  # of those, the ones that the faster side did not hold
    slow_bytes: int = 0  # all taken from the slower side: misses, swaps and reads made in vain

    @property
    def hit_rate(self) -> float | None:
        return 1 - self.missed_bytes / self.needed_bytes if self.needed_bytes else None

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


@runtime_checkable
class Tiered(Protocol):
    """A backend that has neurons in more than one memory."""

    @property
    def traffic(self) -> Mapping[SlowTier, Traffic]: ...


@runtime_checkable
class Adapting(Protocol):
    def start_afresh(self) -> None:
        """Go back to the placement's hot set, and forget what the text has taught."""


def traffic_of(backend: object) -> Mapping[SlowTier, Traffic]:
    return backend.traffic if isinstance(backend, Tiered) else {}


def slowest(traffic: Mapping[SlowTier, Traffic]) -> Traffic:
    return traffic.get("disk") or traffic.get("ram") or Traffic()
