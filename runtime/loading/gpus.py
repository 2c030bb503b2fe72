"""The GPUs that a run can use: those that open and pass their check, and what they have free."""

from dataclasses import dataclass

from ...solver.hardware import GIB, MIB, Hardware, from_peaks
from ..backends.gpu import driver
from ..backends.gpu.driver import Card, CudaUnavailable
from ..system.errors import HotcoldError
from . import checking
from .checking import Verdict

_DISPLAY_HEADROOM = 512 * MIB
_COPY_SHARE = 0.85  # of its peak bandwidth, what a card's own copy is taken to reach


@dataclass(frozen=True)
class GpusAtHand:
    """Sizes are for every card, include the reserve, and are zero if it cannot be used."""

    cards: list[Card]
    verdicts: dict[int, Verdict]  # of the usable ones
    free: tuple[int, ...]
    budgets: tuple[int, ...]  # those given, or else about what is free
    hardware: Hardware
    warnings: str


def gpus_at_hand(budgets: tuple[int, ...] | None, hardware: Hardware | None) -> GpusAtHand:
    """Both are the user's, if any were given. Raises CudaUnavailable if no card is usable."""
    cards = driver.find_cards([gpu for gpu, size in enumerate(budgets or ()) if size] or None)
    if budgets and len(budgets) > len(cards):
        raise HotcoldError(
            f"{len(budgets)} VRAM budgets for {len(cards)} GPU. Give at most one for each."
        )
    verdicts, warnings = dict[int, Verdict](), list[str]()
    for gpu, card in enumerate(cards):
        if card.failure:
            warnings.append(f"GPU {gpu} does not work ({card.failure}).")
        elif card.total_bytes:
            verdict = checking.check(gpu, card)
            warnings += filter(None, [verdict.warning(card)])
            verdicts |= {gpu: verdict} if verdict.usable else {}
    if not verdicts:
        raise CudaUnavailable(" ".join(warnings))

    largest = max(verdicts, key=lambda gpu: cards[gpu].total_bytes)
    hardware = hardware or profile_of(cards[largest], verdicts[largest])
    # Opening a card has already taken the reserve from what is free.
    spare = ((c.free_bytes - _DISPLAY_HEADROOM) * (gpu in verdicts) for gpu, c in enumerate(cards))
    free = tuple(size + hardware.reserve_bytes if size > 0 else 0 for size in spare)
    # Rounded down, so that the display's changing needs do not defeat the cache of placements.
    sizes = budgets or (size - size % (128 * MIB) for size in free)
    usable = tuple(size * (gpu in verdicts) for gpu, size in enumerate(sizes))
    return GpusAtHand(cards, verdicts, free, usable, hardware, " ".join(warnings))


def profile_of(card: Card, verdict: Verdict) -> Hardware:
    """The card's own size and bandwidth, in a typical PC."""
    peak = card.peak_bytes_per_second or verdict.copy_bytes_per_second / _COPY_SHARE
    return from_peaks(card.name, card.total_bytes / GIB, peak / 1e9)
