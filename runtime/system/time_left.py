"""The time left in a job of several stages, from their forecasts and the pace so far."""

from collections.abc import Callable
from time import monotonic

# A short first stage says little, so the forecast counts as this share of the job, already seen.
_TRUST = 0.1


class TimeLeft:
    def __init__(
        self,
        forecast: dict[str, float],
        *,
        resumed: bool = False,
        faster: bool = False,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """`forecast` has each stage's seconds, in order.

        If `resumed`, the first stage with work to do may have only some of it left. If `faster`,
        the forecast is for a slower device. Either makes it a ceiling until a whole stage is seen.
        """
        self._later, self._clock, self._partial = dict(forecast), clock, resumed
        self._is_ceiling = resumed or faster
        self._forecast_so_far = self._taken = 0 if faster else _TRUST * sum(forecast.values())
        self._stage, self._began, self._worked = 0.0, clock(), False

    def begin(self, stage: str) -> None:
        """The one before it ends. If that had nothing to do, it says nothing of the pace."""
        now = self._clock()
        if self._worked and not self._partial:
            self._forecast_so_far += self._stage
            self._taken += now - self._began
            self._is_ceiling = False
        self._partial &= not self._worked
        self._stage, self._began, self._worked = self._later.pop(stage), now, False

    def note_work(self) -> None:
        self._worked = True

    def seconds(self, step_left: float = 0) -> float:
        """`step_left` is what the stage is known to have left, at the least."""
        spent = self._clock() - self._began
        pace = self._taken / self._forecast_so_far if self._forecast_so_far else 1
        if spent + step_left <= pace * self._stage:
            return pace * (self._stage + sum(self._later.values())) - spent
        pace = (self._taken + spent + step_left) / (self._forecast_so_far + self._stage)
        return step_left + pace * sum(self._later.values())

    def describe(self, step_left: float = 0) -> str:
        seconds = self.seconds(step_left)
        if seconds < 45:
            return "under a minute left in all"
        return f"{'up to' if self._is_ceiling else 'about'} {show_duration(seconds)} left in all"


def show_duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return f"{minutes} min" if minutes < 100 else f"{minutes / 60:,.1f} hours"
