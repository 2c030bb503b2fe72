"""What /metrics reports, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..generate.generation import Completion
from ..generate.runner import Runner

_TOTALS = {
    "prompt_tokens": "Prompt tokens computed densely.",
    "cached_tokens": "Prompt tokens found in a KV cache.",
    "decoded_tokens": "Tokens that went through a batch.",
    "batches": "Decoding steps, each for all that were running.",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self._runners, self.registry = list[Runner](), CollectorRegistry()
        self._of_unloaded = dict.fromkeys(_TOTALS, 0)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "hotcold_requests", "HTTP requests.", ["route", "status"], registry=self.registry
        )
        self._first_token = Histogram(
            "hotcold_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100),
            registry=self.registry,
        )
        self._speed = Histogram(
            "hotcold_tokens_per_second",
            "Of each completion, after its first token.",
            buckets=(1, 2, 5, 10, 20, 50, 100, 200, 500),
            registry=self.registry,
        )

    def watch(self, runner: Runner) -> None:
        self._runners.append(runner)

    def forget(self, runner: Runner) -> None:
        """Its totals stay, as a counter must never fall."""
        self._runners.remove(runner)
        for name in _TOTALS:
            self._of_unloaded[name] += getattr(runner.scheduler.totals, name)

    def observe(self, completion: Completion) -> None:
        if completion.token_ids:
            self._first_token.observe(completion.first_token_seconds)
        if len(completion.token_ids) > 1:
            self._speed.observe(completion.tokens_per_second)

    def collect(self) -> Iterator[Metric]:
        """The scheduler keeps plain numbers, which cost its thread nothing."""
        schedulers = [runner.scheduler for runner in self._runners]
        for name, meaning in _TOTALS.items():
            total = self._of_unloaded[name] + sum(getattr(one.totals, name) for one in schedulers)
            yield CounterMetricFamily(f"hotcold_{name}", meaning, total)
        for name, meaning, values in (
            ("slots", "KV caches.", (runner.slots for runner in self._runners)),
            ("running", "Completions that have a slot.", (len(one.running) for one in schedulers)),
            ("waiting", "Completions in the queue.", (len(one.waiting) for one in schedulers)),
        ):
            yield GaugeMetricFamily(f"hotcold_{name}", meaning, sum(values))
