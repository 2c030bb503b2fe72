"""What /metrics reports, for Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..generate.generation import Completion
from ..generate.runner import Runner
from ..model.traffic import SlowTier, Traffic

_TOTALS = {
    "prompt_tokens": "Prompt tokens computed densely.",
    "cached_tokens": "Prompt tokens found in a KV cache.",
    "decoded_tokens": "Tokens that went through a batch.",
    "drafted_tokens": "Tokens that were guessed, and checked along with another.",
    "accepted_tokens": "Drafted tokens that were right.",
    "batches": "Decoding steps, each for all that were running.",
}
_TRAFFIC = {
    "needed_bytes": "Bytes of FFN rows that decoding needed, in layers that use the slow tier.",
    "missed_bytes": "Those that the faster tier did not hold.",
    "slow_bytes": "Bytes that decoding took from the slow tier, swaps and wrong guesses included.",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self._runners, self.registry = list[Runner](), CollectorRegistry()
        self._of_unloaded = dict.fromkeys(_TOTALS, 0)
        self._traffic_of_unloaded = dict[SlowTier, Traffic]()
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
        self._traffic_of_unloaded = self._traffic([runner])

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
        yield from self._collect_traffic()

    def _collect_traffic(self) -> Iterator[Metric]:
        traffic = self._traffic(self._runners)
        for name, meaning in _TRAFFIC.items():
            counter = CounterMetricFamily(f"hotcold_tier_{name}", meaning, labels=["slow_tier"])
            for tier, totals in traffic.items():
                counter.add_metric([tier], getattr(totals, name))
            yield counter
        meaning = "The share of needed bytes that the faster tier held, since the start."
        rates = GaugeMetricFamily("hotcold_hit_rate", meaning, labels=["slow_tier"])
        for tier, totals in traffic.items():
            if totals.hit_rate is not None:
                rates.add_metric([tier], totals.hit_rate)
        yield rates

    def _traffic(self, runners: list[Runner]) -> dict[SlowTier, Traffic]:
        """Theirs, and that of the models that have been unloaded."""
        totals = dict(self._traffic_of_unloaded)
        for tier, traffic in (pair for runner in runners for pair in runner.traffic().items()):
            totals[tier] = totals.get(tier, Traffic()) + traffic
        return totals
