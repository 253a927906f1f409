"""What the server counts, for Prometheus.

Only the event loop counts, so plain numbers do. The client library's own metrics take a lock for each value,
which for a small product would cost more than decoding it.
"""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_BOUNDS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)
_JOB_ENDS = ("succeeded", "failed", "cancelled")


class _Durations:
    """One series of a histogram."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds


def _counter(name: str, help: str, labels: list[str], counts: Mapping[tuple[object, ...], int]) -> Metric:
    family = CounterMetricFamily(name, help, labels=labels)
    for values, count in list(counts.items()):
        family.add_metric(list(map(str, values)), count)
    return family


def _histogram(name: str, help: str, label: str, series: Mapping[str, _Durations]) -> Metric:
    family = HistogramMetricFamily(name, help, labels=[label])
    for value, durations in list(series.items()):
        buckets = zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(durations.counts), strict=True)
        family.add_metric([value], list(buckets), durations.total)
    return family


class Metrics(Collector):
    """The counts and readings that `/metrics` shows."""

    def __init__(self) -> None:
        self.filled_bytes = 0
        self._requests: Counter[tuple[object, ...]] = Counter()
        self._jobs: Counter[tuple[object, ...]] = Counter({(state,): 0 for state in _JOB_ENDS})
        self._by_route: defaultdict[str, _Durations] = defaultdict(_Durations)
        self._by_stage: defaultdict[str, _Durations] = defaultdict(_Durations)
        self._readings: list[tuple[str, str, Callable[[], float]]] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def add_reading(self, name: str, help: str, read: Callable[[], float]) -> None:
        """A value that is read at each scrape: a counter if its name ends in `_total`, and else a gauge."""
        self._readings.append((f"tilemul_{name}", help, read))

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests[method, route, status] += 1
        self._by_route[route].add(seconds)

    def count_stages(self, seconds: Mapping[str, float]) -> None:
        for stage, duration in seconds.items():
            self._by_stage[stage].add(duration)

    def count_job(self, state: str) -> None:
        self._jobs[state,] += 1

    def collect(self) -> Iterator[Metric]:
        yield _counter(
            "tilemul_requests", "Requests answered.", ["method", "route", "status"], self._requests
        )
        yield CounterMetricFamily(
            "tilemul_filled_bytes", "Bodies' bytes received in place.", self.filled_bytes
        )
        yield _counter("tilemul_jobs", "Jobs finished.", ["state"], self._jobs)
        yield _histogram("tilemul_request_seconds", "Time to answer.", "route", self._by_route)
        yield _histogram("tilemul_stage_seconds", "A product's time by stage.", "stage", self._by_stage)
        for name, help, read in self._readings:
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(name, help, value=read())

    def render(self) -> bytes:
        """May block."""
        return generate_latest(self._registry)
