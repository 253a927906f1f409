"""What the server counts, for Prometheus."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


@dataclass(frozen=True)
class _Reading(Collector):
    name: str
    help: str
    read: Callable[[], float]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        yield family(self.name, self.help, value=self.read())


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter(
            "tilemul_requests", "Requests answered.", ["method", "route", "status"], registry=registry
        )
        request_seconds = Histogram(
            "tilemul_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        stage_seconds = Histogram(
            "tilemul_stage_seconds",
            "A product's time by stage.",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._jobs = Counter("tilemul_jobs", "Jobs finished.", ["state"], registry=registry)
        # `labels` costs more than the counting itself.
        self._requests = functools.cache(requests.labels)
        self._request_seconds = functools.cache(request_seconds.labels)
        self._stage_seconds = functools.cache(stage_seconds.labels)

    def add_reading(self, name: str, help: str, read: Callable[[], float]) -> None:
        """A value that is read at each scrape: a counter if its name ends in `_total`, and else a gauge."""
        self._registry.register(_Reading(f"tilemul_{name}", help, read))

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests(method, route, status).inc()
        self._request_seconds(route).observe(seconds)

    def count_stages(self, seconds: Mapping[str, float]) -> None:
        for stage, duration in seconds.items():
            self._stage_seconds(stage).observe(duration)

    def count_job(self, state: str) -> None:
        self._jobs.labels(state).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)
