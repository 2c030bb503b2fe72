"""What /metrics reports, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..generate.generation import Completion
from ..generate.runner import Runner


class Metrics(Collector):
    def __init__(self, runner: Runner) -> None:
        self._runner, self.registry = runner, CollectorRegistry()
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

    def observe(self, completion: Completion) -> None:
        if completion.token_ids:
            self._first_token.observe(completion.first_token_seconds)
        if len(completion.token_ids) > 1:
            self._speed.observe(completion.tokens_per_second)

    def collect(self) -> Iterator[Metric]:
        """The scheduler keeps plain numbers, which cost its thread nothing."""
        scheduler, totals = self._runner.scheduler, self._runner.scheduler.totals
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens computed densely.", totals.prompt_tokens),
            ("cached_tokens", "Prompt tokens found in a KV cache.", totals.cached_tokens),
            ("decoded_tokens", "Tokens that went through a batch.", totals.decoded_tokens),
            ("batches", "Decoding steps, each for all that were running.", totals.batches),
        ):
            yield CounterMetricFamily(f"hotcold_{name}", meaning, value)
        for name, meaning, value in (
            ("slots", "KV caches.", self._runner.slots),
            ("running", "Completions that have a slot.", len(scheduler.running)),
            ("waiting", "Completions in the queue.", len(scheduler.waiting)),
        ):
            yield GaugeMetricFamily(f"hotcold_{name}", meaning, value)
