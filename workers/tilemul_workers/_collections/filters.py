"""Checks a `where`, and compiles it to ranges of keys (see `keys`), which `Columns` looks up."""

import functools
import math
import operator as ops
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from tilemul._contract.collections import (
    MAX_FILTER_OPERATORS,
    MAX_FILTER_VALUES,
    Id,
    check_filter_depth,
    checked_ids,
)
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._collections.keys import NUMERAL, Field, KeyRange, is_ordered_as_text, is_unindexed

ID = "$id"
_TEXT_TESTS: dict[str, Callable[[str, Any], bool]] = {
    "$gt": ops.gt,
    "$gte": ops.ge,
    "$lt": ops.lt,
    "$lte": ops.le,
    "$contains": ops.contains,
    "$prefix": str.startswith,
}
_FIELD_OPERATORS = ("$eq", "$ne", "$in", "$nin", "$exists", *_TEXT_TESTS)
_TRIED_CONDITIONS = 10  # in all their combinations, to find a filter that is true whatever a row holds
_ALL_CASES: int = 2**2**_TRIED_CONDITIONS - 1  # a bit for each combination


class TextTest(NamedTuple):
    """A test of a field's texts, for those that no range of keys decides."""

    field: str
    operator: str
    operand: str | frozenset[str]  # a set for `$in`

    def passes(self, text: str) -> bool:
        return (
            text in self.operand if self.operator == "$in" else _TEXT_TESTS[self.operator](text, self.operand)
        )


@dataclass(frozen=True)
class Filter:
    """A checked filter. Equal ones match the same rows.

    `keys` matches a row that has a key in one of `ranges`, or a text that passes `text`. `ids` matches the
    rows with those ids, and `id` those whose id matches its one part. The other kinds combine `parts`.
    """

    kind: Literal["keys", "ids", "id", "and", "or", "not"]
    parts: tuple["Filter", ...] = ()
    ranges: tuple[KeyRange, ...] = ()
    text: TextTest | None = None
    ids: frozenset[Id] = frozenset()

    @property
    def nbytes(self) -> int:
        """An estimate of the filter's memory."""
        own = sum(150 + len(low) + len(high) for low, high in self.ranges)
        own += sum(80 + len(str(each)) for each in (*self.ids, *(self.text or ())))
        return 200 + own + sum(part.nbytes for part in self.parts)

    @property
    def is_condition(self) -> bool:
        """True if it combines no others, and a row can match it."""
        return bool(self.ranges or self.text or self.ids) or self.kind == "id"

    def conditions(self) -> Iterator["Filter"]:
        if self.is_condition:
            yield self
        else:
            for part in self.parts:
                yield from part.conditions()


EVERY_ROW = Filter("and")


def parse_filter(where: Any) -> Filter:
    """The filter that a JSON value stands for. None and an empty object give `EVERY_ROW`."""
    check_filter_depth(where)
    return EVERY_ROW if where is None else _Parser().filter(where, "where")


def parse_filter_to_delete(where: Any) -> Filter:
    """As `parse_filter`, but a filter that is true whatever a row holds is refused."""
    parsed = parse_filter(where)
    if where is not None and _is_always_true(parsed):
        raise InvalidRequestError(
            "`where` matches every row, whatever it holds, as `{}` or `$nin` of an empty list does; "
            "say which rows to delete, or drop the collection"
        )
    return parsed


def parse_filter_to_update(where: Any) -> Filter:
    """As `parse_filter_to_delete`, but one filter says plainly that every row is meant."""
    parsed = parse_filter(where)
    if where not in (None, {ID: {"$exists": True}}) and _is_always_true(parsed):
        raise InvalidRequestError(
            "`where` matches every row, whatever it holds, as `{}` or `$nin` of an empty list does; "
            'say which rows to update, or for all of them use {"$id": {"$exists": true}}'
        )
    return parsed


def _is_always_true(where: Filter) -> bool:
    """True for a tautology. The truth table has only repeated conditions, since no other can cancel."""
    counts = Counter(where.conditions()).most_common(_TRIED_CONDITIONS)
    columns = {each: _ALL_CASES // (2**2**bit + 1) for bit, (each, count) in enumerate(counts) if count > 1}
    return _cases(where, columns, unknown=0) == _ALL_CASES


def _cases(where: Filter, columns: Mapping[Filter, int], unknown: int) -> int:
    """The cases in which a filter is true. A condition that has no column is true in `unknown`."""
    if where.kind in ("keys", "ids", "id"):
        return columns.get(where, unknown) if where.is_condition else 0
    if where.kind == "not":
        return _ALL_CASES ^ _cases(where.parts[0], columns, _ALL_CASES ^ unknown)
    parts = [_cases(part, columns, unknown) for part in where.parts]
    return (
        functools.reduce(ops.and_, parts, _ALL_CASES)
        if where.kind == "and"
        else functools.reduce(ops.or_, parts)
    )


def _combined(kind: Literal["and", "or"], parts: list[Filter]) -> Filter:
    """Joins filters. Tests of text come last, so they read only the rows that the others leave open."""
    if len(parts) == 1:
        return parts[0]
    return Filter(kind, tuple(sorted(parts, key=lambda part: any(x.text for x in part.conditions()))))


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
            if name.startswith("$") and name != ID:
                parts.append(self._logical(name, operand))
            elif not isinstance(operand, dict) or _is_decimal(operand):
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
            raise _invalid(
                f"{operator[:60]!r} is an unknown operator here; use a field, $id, $and, $or or $not"
            )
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
                f"use {', '.join(_FIELD_OPERATORS)}, or name a field within it as 'outer.inner'"
            )
        what = f"{operator} on {field[:60]!r}"
        self._count(what, len(operand) if isinstance(operand, list) else 1)
        if operator == "$exists":
            if not isinstance(operand, bool):
                raise _invalid(f"{what} takes true or false, not {_kind_of(operand)}")
            if field == ID:
                return EVERY_ROW if operand else Filter("ids")
            found, negated = Filter("keys", ranges=(Field(field).every_value(),)), not operand
        elif operator in _TEXT_TESTS:
            found = _ordered_or_searched(field, operator, operand, what)
            return Filter("id", (found,)) if field == ID else found
        else:
            takes_list = operator in ("$in", "$nin")
            if takes_list != isinstance(operand, list):
                advice = "a list" if takes_list else "one value (for several, use $in or $nin)"
                raise _invalid(f"{what} takes {advice}, not {_kind_of(operand)}")
            found = _one_of(field, operand if takes_list else [operand], what)
            negated = operator in ("$ne", "$nin")
        return Filter("not", (found,)) if negated else found


def _one_of(field: str, values: list[Any], what: str) -> Filter:
    if field == ID:
        return Filter("ids", ids=frozenset(checked_ids(values, f"in the filter, {what}")))
    checked = (x if type(x) in (str, int) else _checked_value(x, what) for x in values)
    texts = frozenset(filter(is_unindexed, values))
    test = TextTest(field, "$in", texts) if texts else None
    return Filter("keys", ranges=tuple(Field(field).one_of(checked)), text=test)


def _ordered_or_searched(field: str, operator: str, operand: Any, what: str) -> Filter:
    keys, test = Field(field), TextTest(field, operator, operand)
    if operator in ("$contains", "$prefix"):
        if not isinstance(operand, str):
            raise _invalid(f"{what} takes a string, not {_kind_of(operand)}")
        return Filter("keys", ranges=(keys.short_texts(operand),) if operator == "$prefix" else (), text=test)
    if isinstance(operand, bool) or not (isinstance(operand, int | float | str) or _is_decimal(operand)):
        raise _invalid(f"{what} takes a number or a string, not {_kind_of(operand)}")
    value = _checked_value(operand, what)
    ranges = keys.beyond(value, above=operator in ("$gt", "$gte"), inclusive=operator in ("$gte", "$lte"))
    return Filter("keys", ranges=tuple(ranges), text=test if is_ordered_as_text(value) else None)


def _is_decimal(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"$decimal"}


def _checked_value(value: Any, what: str) -> Any:
    if _is_decimal(value):
        if not isinstance(text := value["$decimal"], str) or not NUMERAL.fullmatch(text):
            raise _invalid(f'{what} has a $decimal that is not text such as "-9.50"')
        return Decimal(text)
    if isinstance(value, list | dict):
        raise _invalid(f"{what} compares with strings, numbers, bools and null, not {_kind_of(value)}")
    if isinstance(value, float) and math.isnan(value):
        raise _invalid(f"{what} has NaN or another missing value; to find a missing field, use $exists")
    if isinstance(value, float) and math.isinf(value):
        raise _invalid(f"{what} has {value}, which is not a finite number")
    return value
