"""How much of each draft to check: what gives the most tokens a second, which may be none."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from statistics import median
from typing import NamedTuple

_USUAL_ROW = 0.3  # what one more row costs until that is measured, in passes of a single row
_PLAIN_EVERY = 32  # passes, at least, so that what the others are compared with stays fresh
_REMEMBERED = 256  # passes. A length that was once timed badly is then tried again.
_TIMINGS = 5  # of each length
_LEAST_GAIN = 1.04  # neither costs nor chances are known any better
_LEAST_CHANCE = 0.1


class _Timing(NamedTuple):
    when: int  # in passes
    cost: float


class Costs:
    """Of passes for one number of streams: those with extra rows, against a plain one.

    As ratios, they outlast changes in the context's length and in the machine's load.
    """

    def __init__(self, streams: int) -> None:
        self._usual_slope = _USUAL_ROW / (1 + _USUAL_ROW * (streams - 1))
        self._plain = deque[float](maxlen=3)  # seconds
        self._timings = defaultdict[int, deque[_Timing]](lambda: deque(maxlen=_TIMINGS))
        self._passes = self._last_plain = 0

    @property
    def known(self) -> bool:
        """If not, the next pass should be plain. The very first may be slow for other reasons."""
        return len(self._plain) > 1 and self._passes - self._last_plain < _PLAIN_EVERY

    def restart(self) -> None:
        """For another text, with a context of another length."""
        self._plain.clear()

    def record(self, extra_rows: int, seconds: float) -> None:
        self._passes += 1
        if not extra_rows:
            self._plain.append(seconds)
            self._last_plain = self._passes
        elif self._plain and (plain := min(self._plain)):  # other programs only ever add to it
            self._timings[extra_rows].append(_Timing(self._passes, seconds / plain))

    def curve(self, most: int) -> list[float]:
        """From no extra rows up. A straight line through the timings counts as one more of each."""
        oldest = self._passes - _REMEMBERED
        costs = {
            rows: [timing.cost for timing in timings if timing.when > oldest]
            for rows, timings in self._timings.items()
        }
        slopes = [(cost - 1) / rows for rows, own in costs.items() for cost in own]
        slope = max(0, median([self._usual_slope, *slopes]))
        lines = (median([1 + slope * rows, *costs.get(rows, ())]) for rows in range(most + 1))
        return [max(1.0, cost) for cost in lines]


def choose_lengths(
    chances: Sequence[Sequence[float]], costs: Costs, room: int, behind: int, replays: bool
) -> list[int]:
    """For each stream, from its guesses' chances, with `room` for so many in all.

    The pass has `behind` extra rows in any case. With `replays`, a draft that fails leaves all
    that was accepted of its pass to be computed again.
    """
    offers = []
    for stream, own in enumerate(chances):
        reached = [1.0, *accumulate(own, mul)]
        for length in range(1, len(reached)):
            if reached[length] >= _LEAST_CHANCE:
                replayed = replays * length * (reached[length - 1] - reached[length])
                offers.append((reached[length], stream, replayed))
    offers = sorted(offers, key=lambda offer: -offer[0])[:room]
    lengths = [0] * len(chances)
    if not offers:
        return lengths

    curve = costs.curve(behind + len(offers))[behind:]
    tokens, owed, rates = float(len(chances)), 0.0, [_LEAST_GAIN * len(chances) / curve[0]]
    for count, (chance, _, replayed) in enumerate(offers, 1):
        tokens, owed = tokens + chance, owed + replayed
        rates.append(tokens / (curve[count] + owed * max(0, curve[count] - curve[0]) / count))
    for _, stream, _ in offers[: rates.index(max(rates))]:
        lengths[stream] += 1
    return lengths
