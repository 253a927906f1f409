"""Reads one field of a segment's rows, for the indexes that are made from it."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tilemul_workers._collections.paths import places_of
from tilemul_workers._collections.segment import LabelledRows

Join: TypeAlias = Callable[[list[Any]], Any]
"""Makes one value of the several that a dotted name leads to in a row."""


def field_runs(rows: LabelledRows, name: str, start: int = 0, join: Join = list) -> Iterator[list[Any]]:
    """Yields the field's value in each row from `start`, a run of rows at a time. None is for no value."""
    for run in rows.labels.metadata.value_runs(start):
        yield [_reached(row, name, join) for row in run] if "." in name else [row.get(name) for row in run]


def _reached(row: dict[str, Any], name: str, join: Join) -> Any:
    """The value of a dotted name, from all the places that a filter or an update would look at."""
    found = [within[own] for within, own in places_of(row, name) if within[own] is not None]
    return join(found) if len(found) > 1 else next(iter(found), None)
