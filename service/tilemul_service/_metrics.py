"""What the server counts, for Prometheus."""

from collections.abc import Callable, Iterator, Mapping

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_BOUNDS = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0)


class Metrics(Collector):
    """The counts and readings that `/metrics` shows."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = own = CollectorRegistry()
        self.requests = Counter(
            "tilemul_requests", "Requests answered.", ["method", "route", "status"], registry=own
        )
        self.filled_bytes = Counter("tilemul_filled_bytes", "Bodies' bytes received in place.", registry=own)
        self.jobs = Counter("tilemul_jobs", "Jobs finished.", ["state"], registry=own)
        for state in ("succeeded", "failed", "cancelled"):
            self.jobs.labels(state)
        self.request_seconds = Histogram(
            "tilemul_request_seconds", "Time to answer.", ["route"], registry=own, buckets=_BOUNDS
        )
        self._stage_seconds = Histogram(
            "tilemul_stage_seconds", "A product's time by stage.", ["stage"], registry=own, buckets=_BOUNDS
        )
        self._readings: list[tuple[str, str, Callable[[], float]]] = []
        own.register(self)
        ProcessCollector(registry=own)

    def add_reading(self, name: str, help: str, read: Callable[[], float]) -> None:
        """Adds a value that each scrape reads: a counter if its name ends in `_total`, and else a gauge."""
        self._readings.append((f"tilemul_{name}", help, read))

    def count_stages(self, seconds: Mapping[str, float]) -> None:
        for stage, duration in seconds.items():
            self._stage_seconds.labels(stage).observe(duration)

    def collect(self) -> Iterator[Metric]:
        for name, help, read in self._readings:
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(name, help, value=read())
