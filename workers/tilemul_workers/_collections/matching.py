"""Marks the rows that match a filter: from their columns, and from their ids or long texts where it must."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.filters import ID, Filter
from tilemul_workers._collections.labels import Lines, parsed
from tilemul_workers._collections.paths import items_of, places_of
from tilemul_workers._collections.segment import IdIndex, LabelledRows, hashes_of


def matches(rows: LabelledRows, where: Filter) -> Array:
    """Marks the rows that match, in an array that the caller may change."""
    return rows.columns().matches(where, functools.partial(_look_up, rows))


def _look_up(rows: LabelledRows, condition: Filter, candidates: Array) -> Array:
    if condition.kind == "ids":
        ids, mask = list(condition.ids), np.zeros(rows.rows, bool)
        if found := rows.find(ids, IdIndex.of(hashes_of(ids)), None):
            mask[found[1]] = True
        return mask
    if condition.kind == "id":
        read_ids = functools.partial(_read, rows.labels.ids, lambda id: {ID: id})
        return rows.id_columns().matches(condition.parts[0], read_ids)
    return _read(rows.labels.metadata, dict, condition, candidates)


def _read(
    lines: Lines, as_row: Callable[[Any], dict[str, Any]], condition: Filter, candidates: Array
) -> Array:
    """Tests the candidates' texts, which the columns do not hold."""
    test, mask = condition.text, np.zeros(len(candidates), bool)
    assert test is not None
    for run in lines.runs_of(np.flatnonzero(candidates)):
        mask[run] = [
            any(
                isinstance(item, str) and test.passes(item)
                for within, name in places_of(as_row(value), test.field)
                for item in items_of(within[name])
            )
            for value in parsed(lines.texts(run))
        ]
    return mask
