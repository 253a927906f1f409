"""Refuses a product whose pandas labels would be paired wrongly.

Products go by position. Two axes that meet, and have the same labels in another order, were meant to go by
label. Axes with different labels, or with none, say nothing about each other.
"""

import sys
from collections.abc import Mapping
from typing import Any

from tilemul._contract.errors import InvalidRequestError
from tilemul._sdk.foreign import holds_vectors
from tilemul._sdk.operands import Axes, Stored

Labels = dict[str, Axes]
"""The axes of each operand and option that has labels, by its name."""

_BY_CHANNEL = ("bias", "scale", "multiplier", "exponent")


def axes_of(value: Any) -> Axes:
    """The labels of a frame or a series, or of the one that a matrix was stored from."""
    if isinstance(value, Stored):
        return value._axes[::-1] if value._transposed else value._axes
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame | pandas.Series):
        return ()
    is_table = value.ndim == 1 and holds_vectors(value.iloc[:1].to_numpy())
    return (value.index, None) if is_table else tuple(value.axes)


def labels_of(values: Mapping[str, Any]) -> Labels:
    return {name: axes for name, value in values.items() if (axes := axes_of(value))}


def check_order(labels: Labels, options: Mapping[str, Any]) -> None:
    """Raises if two axes that meet in `a @ b`, or in one of its options, differ only in their order."""
    if len(labels) < 2:
        return
    a, b = (labels.get(name, (None, None))[:: -1 if options.get(f"transpose_{name}") else 1] for name in "ab")
    _compare("a", a[-1], "b", b[0])
    rows, columns = ("a", a[0] if len(a) > 1 else None), ("b", b[1] if len(b) > 1 else None)
    candidates = columns if len(b) > 1 else rows
    follows = dict.fromkeys(_BY_CHANNEL, rows if options.get("channel_axis") == 0 else columns)
    follows |= {"a_zero_point": rows, "b_zero_point": columns, "allow": candidates, "exclude": candidates}
    for name in follows.keys() & labels.keys():
        for position, axis in enumerate(labels[name]):
            is_by_row = name in ("allow", "exclude") and position < len(labels[name]) - 1
            _compare(*(rows if is_by_row else follows[name]), name, axis)


def _compare(name: str, axis: Any, other_name: str, other: Any) -> None:
    if axis is None or other is None or len(axis) != len(other) or axis.equals(other):
        return
    if set(axis) == set(other) and list(axis) != list(other):
        raise InvalidRequestError(
            f"{name} and {other_name} have the same labels in another order, {repr(list(axis[:4]))[:60]} and "
            f"{repr(list(other[:4]))[:60]}; align them with reindex(), or go by position with to_numpy()"
        )
