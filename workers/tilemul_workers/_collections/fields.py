"""Reads one field of a segment's rows, for the indexes that are made from it."""

from collections.abc import Iterator
from typing import Any

from tilemul_workers._collections.segment import LabelledRows


def field_runs(rows: LabelledRows, name: str, start: int = 0) -> Iterator[list[Any]]:
    """Yields the field's value in each row from `start`, a run of rows at a time. None is for no value."""
    return (values_of(run, name) for run in rows.labels.metadata.value_runs(start))


def values_of(rows: list[dict[str, Any]], name: str) -> list[Any]:
    return [_reached(row, name) for row in rows] if "." in name else [row.get(name) for row in rows]


def _reached(within: Any, name: str) -> Any:
    """As in a filter, a dot reaches into objects, and into lists of them, which give a list."""
    if isinstance(within, list):
        found = [_reached(item, name) for item in within if isinstance(item, dict)]
        return [value for value in found if value is not None] or None
    if not isinstance(within, dict):
        return None
    if name in within:
        return within[name]
    inner = (
        _reached(value, name[len(own) + 1 :]) for own, value in within.items() if name.startswith(own + ".")
    )
    return next((value for value in inner if value is not None), None)
