"""Checks a `where`, and compiles it to ranges of keys.

A key is a field's name, a kind and a value, as bytes that sort as the values do. So every comparison is a
range of keys, whatever the type, and `Columns` answers it with two binary searches.
"""

import math
import struct
import sys
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tilemul._contract.collections import MAX_FILTER_OPERATORS, MAX_FILTER_VALUES, check_filter_depth
from tilemul._contract.errors import InvalidRequestError

KeyRange: TypeAlias = tuple[bytes, bytes]  # from the first, up to but without the second

_END = b"\xff"  # UTF-8 never holds this byte, so it ends a name, and sorts after any kind
_BOOL, _NUMBER, _STRING, _NULL, _OTHER = b"b", b"n", b"s", b"z", b"o"
_FIELD_OPERATORS = ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$in", "$nin", "$exists")
_DOUBLE = struct.Struct(">d")
_BELOW_EVERY_INTEGER = -(1 << 16384)  # that JSON can carry: Python reads at most 4,300 digits


@dataclass(frozen=True)
class Filter:
    """A checked filter. Equal ones match the same rows.

    `keys` matches a row that has a key in one of `ranges`. The other kinds combine `parts`.
    """

    kind: Literal["keys", "and", "or", "not"]
    parts: tuple["Filter", ...] = ()
    ranges: tuple[KeyRange, ...] = ()

    @property
    def nbytes(self) -> int:
        """An estimate of the filter's memory."""
        own = sum(150 + len(low) + len(high) for low, high in self.ranges)
        return 200 + own + sum(part.nbytes for part in self.parts)

    @property
    def is_empty(self) -> bool:
        """True if empty objects alone make it match every row."""
        parts = (part.is_empty for part in self.parts)
        return all(parts) if self.kind == "and" else self.kind == "or" and any(parts)


EVERY_ROW = Filter("and")


def key(field: str, value: Any) -> bytes:
    """The key of one value. Objects and lists share a key, which only `$exists` finds."""
    name = field.encode(errors="surrogatepass") + _END
    if isinstance(value, str):
        return name + _STRING + value.encode(errors="surrogatepass")
    if isinstance(value, bool):
        return name + _BOOL + bytes([value])
    if isinstance(value, int | float):
        return name + _NUMBER + _sortable(value)
    return name + (_NULL if value is None else _OTHER)


def _sortable(number: float) -> bytes:
    """The greatest float64 that is not above the number, and then what an integer has beyond that."""
    floor, rest = number, b""
    if isinstance(number, int) and abs(number) > 2**53:
        floor = float(max(-sys.float_info.max, min(number, sys.float_info.max)))
        if floor > number:
            floor = math.nextafter(floor, -math.inf)
        if excess := number - (int(floor) if floor > -math.inf else _BELOW_EVERY_INTEGER):
            length = (excess.bit_length() + 7) // 8
            rest = length.to_bytes(2) + excess.to_bytes(length)
    bits = int.from_bytes(_DOUBLE.pack(floor + 0.0))  # adding turns -0.0 into 0.0
    return (bits ^ (2**64 - 1 if floor < 0 else 2**63)).to_bytes(8) + rest


def parse_filter(where: Any) -> Filter:
    """The filter that a JSON value stands for. None and an empty object give `EVERY_ROW`."""
    check_filter_depth(where)
    return EVERY_ROW if where is None else _Parser().filter(where, "where")


def parse_filter_to_delete(where: Any) -> Filter:
    """As `parse_filter`, but a filter that matches every row only because it is empty is refused."""
    if (parsed := parse_filter(where)).is_empty and where is not None:
        raise InvalidRequestError(
            "an empty object in `where` makes it match every row; leave that out, or drop the collection"
        )
    return parsed


def _combined(kind: Literal["and", "or"], parts: list[Filter]) -> Filter:
    return parts[0] if len(parts) == 1 else Filter(kind, tuple(parts))


def _invalid(fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"in the filter, {fault}")


def _kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "a string", bool: "a bool", type(None): "null"}
    return kinds.get(type(value), "a number")


class _Parser:
    """Reads one filter, and counts its operators and values against the limits."""

    def __init__(self) -> None:
        self._operators = self._values = 0

    def filter(self, where: Any, within: str) -> Filter:
        if not isinstance(where, dict):
            raise _invalid(f"{within} takes an object of fields and operators, not {_kind_of(where)}")
        if not where:
            self._count(within, values=0)
        parts = []
        for name, operand in where.items():
            if name.startswith("$"):
                parts.append(self._logical(name, operand))
            elif not isinstance(operand, dict):
                parts.append(self._condition(name, "$eq", operand))
            elif not operand:
                raise _invalid(f"the field {name[:60]!r} has no operator; use {', '.join(_FIELD_OPERATORS)}")
            else:
                parts += [self._condition(name, *condition) for condition in operand.items()]
        return _combined("and", parts)

    def _count(self, operator: str, values: int) -> None:
        self._operators, self._values = self._operators + 1, self._values + values
        if self._operators > MAX_FILTER_OPERATORS:
            raise _invalid(f"{operator} passes the limit of {MAX_FILTER_OPERATORS:,} operators")
        if self._values > MAX_FILTER_VALUES:
            raise _invalid(f"{operator} passes the limit of {MAX_FILTER_VALUES:,} values")

    def _logical(self, operator: str, operand: Any) -> Filter:
        if operator not in ("$and", "$or", "$not"):
            raise _invalid(f"{operator[:60]!r} is an unknown operator here; use a field, $and, $or or $not")
        self._count(operator, values=0)
        if operator == "$not":
            return Filter("not", (self.filter(operand, operator),))
        if not isinstance(operand, list) or not operand:
            raise _invalid(f"{operator} takes a list of one filter or more")
        parts = [self.filter(item, f"each item of {operator}") for item in operand]
        return _combined("and" if operator == "$and" else "or", parts)

    def _condition(self, field: str, operator: str, operand: Any) -> Filter:
        if operator not in _FIELD_OPERATORS:
            raise _invalid(
                f"{operator[:60]!r} is an unknown operator for the field {field[:60]!r}; "
                f"use {', '.join(_FIELD_OPERATORS)}"
            )
        what = f"{operator} on {field[:60]!r}"
        self._count(what, len(operand) if isinstance(operand, list) else 1)
        name = key(field, None).removesuffix(_NULL)
        if operator == "$exists":
            if not isinstance(operand, bool):
                raise _invalid(f"{what} takes true or false, not {_kind_of(operand)}")
            ranges, negated = [(name, name + _END)], not operand
        elif operator in ("$eq", "$ne", "$in", "$nin"):
            takes_list = operator in ("$in", "$nin")
            if takes_list != isinstance(operand, list):
                advice = "a list" if takes_list else "one value (for several, use $in or $nin)"
                raise _invalid(f"{what} takes {advice}, not {_kind_of(operand)}")
            keys = {_checked_key(field, value, what) for value in (operand if takes_list else [operand])}
            ranges, negated = [(at, at + b"\0") for at in sorted(keys)], operator in ("$ne", "$nin")
        else:
            if isinstance(operand, bool) or not isinstance(operand, int | float | str):
                raise _invalid(f"{what} takes a number or a string, not {_kind_of(operand)}")
            at = _checked_key(field, operand, what)
            cut = at + b"\0" if operator in ("$gt", "$lte") else at
            first, beyond = (name + bytes([at[len(name)] + step]) for step in (0, 1))  # of the same kind
            ranges, negated = [(cut, beyond) if operator in ("$gt", "$gte") else (first, cut)], False
        found = Filter("keys", ranges=tuple(ranges))
        return Filter("not", (found,)) if negated else found


def _checked_key(field: str, value: Any, what: str) -> bytes:
    if isinstance(value, list | dict):
        raise _invalid(f"{what} compares with strings, numbers, bools and null, not {_kind_of(value)}")
    if isinstance(value, float) and not math.isfinite(value):
        raise _invalid(f"{what} has {value}, which is not a finite number")
    return key(field, value)
