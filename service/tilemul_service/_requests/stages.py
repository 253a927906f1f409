"""Where a product's time went: in sum for metrics and `Server-Timing`, and span by span as a trace."""

import json
import operator
from collections.abc import Iterable
from typing import Any

from tilemul_workers import Span

_START = operator.attrgetter("start")
_LEAST_WAIT_SECONDS = 0.05  # shorter gaps are the cost of handing work on


def seconds_by_stage(spans: Iterable[Span]) -> dict[str, float]:
    """Sums the time that each stage was under way. Spans that overlap, as tiles do, count once."""
    seconds: dict[str, float] = {}
    counted_until: dict[str, float] = {}
    for span in sorted(spans, key=_START):
        start = max(span.start, counted_until.get(span.stage, 0))
        counted_until[span.stage] = stop = max(start, span.stop)
        seconds[span.stage] = seconds.get(span.stage, 0) + stop - start
    return seconds


def waits_between(spans: Iterable[Span], end: float) -> list[Span]:
    """A `wait` for each stretch, from the first span to `end`, in which no span was under way."""
    waits, covered_until = [], None
    for span in (*sorted(spans, key=_START), Span("wait", "service", end, end)):
        if covered_until is not None and span.start - covered_until > _LEAST_WAIT_SECONDS:
            waits.append(Span("wait", "service", covered_until, span.start))
        covered_until = max(covered_until or span.stop, span.stop)
    return waits


def chrome_trace(
    spans: Iterable[Span],
    origin: float,
    title: str,
    plane: tuple[int, int] | None = None,
    tiles: int | None = None,
) -> str:
    """Chrome's trace event format, in microseconds since `origin`, with a thread for each lane.

    Viewers require the spans of a thread to nest, so a lane whose spans overlap gets further threads.
    `plane` is the rows and columns that the tiles cover, which a top-k's outputs do not show.
    `tiles` is how many were planned.
    """
    events: list[dict[str, Any]] = [_label("process_name", 0, title)]
    busy_until: dict[str, dict[int, int]] = {}  # by lane, then by thread
    threads = 0
    for span in sorted(spans, key=_START):
        start, stop = (max(0, round((moment - origin) * 1e6)) for moment in (span.start, span.stop))
        lane = busy_until.setdefault(span.lane, {})
        thread = next((thread for thread, until in lane.items() if until <= start), None)
        if thread is None:
            thread = threads = threads + 1
            events.append(_label("thread_name", thread, span.lane))
        lane[thread] = max(start, stop)
        details: dict[str, Any] = {"lane": span.lane}
        if span.extent is not None:
            details["extent"] = [int(edge) for edge in span.extent]
        timing = {"ts": start, "dur": lane[thread] - start, "pid": 1, "tid": thread}
        events.append({"name": span.stage, "cat": span.stage, "ph": "X", **timing, "args": details})
    trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"plane": plane, "tiles": tiles}}
    return json.dumps(trace, separators=(",", ":"))


def _label(kind: str, thread: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "ts": 0, "pid": 1, "tid": thread, "args": {"name": name}}
