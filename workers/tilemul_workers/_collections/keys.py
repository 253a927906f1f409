"""The one rule for how values of metadata compare.

A key is a field, a kind and a value, as bytes that sort as the values do. So every comparison is a range of
keys, whatever the type.

JSON has no times, durations or decimals, so they are stored as text (see `tilemul._contract.metadata`).
Such text has two keys: one as text, and one by its value. The value in a filter decides which is asked for.

A long text's key is its digest, which finds equal ones, and a field's longest texts all share one key. Any
other test of them reads the row.
"""

import datetime
import hashlib
import math
import re
import struct
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3

from tilemul._contract.metadata import as_printed

KeyRange: TypeAlias = tuple[bytes, bytes]  # from the first, up to but without the second

_END = b"\xff"  # UTF-8 never holds this byte, so it ends a name, and sorts after any kind
_DIGEST = b"\xfe"  # nor this one, which begins what stands for a long name
_LONGEST_NAME = 32
_BOOL, _NUMBER, _STRING, _NULL, _OTHER = b"b", b"n", b"s", b"z", b"o"
_LONG, _LONG_DIGEST_BYTES = b"l", 12
_LONGEST_TEXT, _LONGEST_DIGESTED = 128, 512  # characters
_DIGITS = b"i"  # text that is a whole number, by its value
_DOUBLE, _SINGLE = struct.Struct(">d"), struct.Struct("f")
_INVERTED = bytes(range(255, -1, -1))
_LOOKALIKE_BYTES = 80  # more than any time or duration has, so the rest of a text cannot change their order

NUMERAL = re.compile(r"-?(?:0|[1-9]\d*)((?:\.\d+)?(?:[Ee][+-]\d{1,9})?)", re.ASCII)  # as `Decimal` prints
_CLOCK = (
    r"([01]\d|2[0-4])(?::?([0-5]\d)(?::?([0-5]\d|60)(?:[.,](\d{1,9}))?)?)?"
    r" ?(?:[Zz]|UTC|([+-])([01]\d|2[0-3])(?::?([0-5]\d)(?::([0-5]\d))?)?)?"
)
_TIME = re.compile(rf"(\d{{4}}-\d\d-\d\d|\d{{8}}(?=T))(?:[Tt ]{_CLOCK})?", re.ASCII)
_TIME_OF_DAY = re.compile(_CLOCK, re.ASCII)
_COUNT = r"(-?\d{1,18}(?:[.,]\d{1,9})?)"
_DURATION = re.compile(
    rf"(-?)P(?:{_COUNT}Y)?(?:{_COUNT}W)?(?:{_COUNT}D)?(?:T(?=.)(?:{_COUNT}H)?(?:{_COUNT}M)?(?:{_COUNT}S)?)?",
    re.ASCII,
)
_UNIT_SECONDS = (365 * 86400, 7 * 86400, 86400, 3600, 60, 1)


class Field:
    """A field's name as its keys begin. A long one is a digest, so that no value costs the name's length."""

    def __init__(self, name: str, parent: "Field | None" = None) -> None:
        """A field within `parent` is the same as one whose name joins theirs with a dot."""
        own = (b"." if parent else b"") + _utf8(name)
        self._head: bytes = ((parent._head if parent else b"") + own)[: _LONGEST_NAME + 1]
        self._hash: hashlib.blake2b = parent._hash.copy() if parent else hashlib.blake2b(digest_size=16)
        self._hash.update(own)
        self.prefix = (
            self._head if len(self._head) <= _LONGEST_NAME else _DIGEST + self._hash.digest()
        ) + _END

    def every_value(self) -> KeyRange:
        return self.prefix, self.prefix + _END

    def long_texts(self) -> KeyRange:
        return self.prefix + _LONG, self.prefix + _LONG + _END * (_LONG_DIGEST_BYTES + 1)

    def short_texts(self, beginning: str = "") -> KeyRange:
        """The keys of the short texts that begin so. The text is the rest of such a key."""
        low = self.prefix + _STRING + _utf8(beginning)
        return low, low + _END

    def one_of(self, values: Iterable[Any]) -> list[KeyRange]:
        """The keys that equal any of these values, rising."""
        keys = {self.prefix + key for value in values for key in _asked_keys(value, is_order=False)}
        return [(key, key + b"\0") for key in sorted(keys)]

    def beyond(self, value: Any, *, above: bool, inclusive: bool) -> list[KeyRange]:
        """The keys on one side of a value, among the kinds that it compares with, rising."""
        ranges = []
        for key in _asked_keys(value, is_order=True):
            cut = self.prefix + key + (b"" if above == inclusive else b"\0")
            first, after_last = self.prefix + key[:1], self.prefix + bytes([key[0] + 1])
            ranges.append((cut, after_last) if above else (first, cut))
        return sorted(ranges)


def value_key(value: Any) -> bytes:
    """A stored value's key, after its field. Objects and lists share one, which only `$exists` finds."""
    if isinstance(value, str):
        text = value.encode(errors="surrogatepass")
        return (
            _STRING + text if len(value) <= _LONGEST_TEXT else _LONG + blake3(text).digest(_LONG_DIGEST_BYTES)
        )
    if isinstance(value, bool):
        return _BOOL + bytes([value])
    if isinstance(value, int | float):
        return _NUMBER + _sortable(value)
    return _NULL if value is None else _OTHER


def is_unindexed(value: Any) -> bool:
    """True for a text that is too long to have a key of its own in an index."""
    return isinstance(value, str) and len(value) > _LONGEST_DIGESTED


def index_key(value: Any) -> bytes:
    return _LONG if is_unindexed(value) else value_key(value)


def meaning_keys(text: str) -> list[bytes]:
    """The keys that a stored text has beside `value_key`, if it reads as a decimal, a time or a duration."""
    if text[:1] not in _FIRST_CHARACTERS:
        return []
    keys = []
    if numeral := NUMERAL.fullmatch(text):
        is_short = len(text) <= 15 and "e" not in text.lower()  # so a float prints the same
        keys.append((_NUMBER if numeral[1] else _DIGITS) + (_bits(float(text)) if is_short else _exact(text)))
    if form := _form_of(text):
        keys.append(form.by_value(text) or form.as_text(text))
    return keys


def is_ordered_as_text(value: Any) -> bool:
    """True if a filter's value is ordered against all text, and so against long texts too."""
    return _asked_keys(value, is_order=True)[0].startswith(_STRING)


def _asked_keys(value: Any, *, is_order: bool) -> list[bytes]:
    """The keys that a filter's value is compared with: one for each kind."""
    if isinstance(value, str):
        if value[:1] in _FIRST_CHARACTERS and (form := _form_of(value)) and (key := form.by_value(value)):
            return [key, form.as_text(value)] if is_order else [key]
        if is_order:
            return [_STRING + _utf8(value)]
    elif isinstance(value, Decimal):
        return [kind + _exact(value) for kind in (_DIGITS, _NUMBER)]
    key = value_key(value)
    return [_DIGITS + key[1:], key] if is_order and key.startswith(_NUMBER) else [key]


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _sortable(number: float) -> bytes:
    if isinstance(number, int):
        return _bits(number) if abs(number) <= 2**53 else _exact(number)
    return _bits(as_printed(np.float32(number)) if _is_widened(number) else number)


def _is_widened(number: float) -> bool:
    """True for a float32 that was printed as a float64, such as 4.699999809265137 for 4.7."""
    is_single = abs(number) < 2**23 and _SINGLE.unpack(_SINGLE.pack(number))[0] == number
    return is_single and float(f"{number:.10g}") != number


def _bits(number: float) -> bytes:
    bits = int.from_bytes(_DOUBLE.pack(number + 0.0))  # adding turns -0.0 into 0.0
    return (bits ^ (2**64 - 1 if number < 0 else 2**63)).to_bytes(8)


def _exact(given: int | str | Decimal) -> bytes:
    """A sortable key for any number: the float at or below it, and if they differ, all its digits."""
    number = Decimal(given)
    floor = float(number)
    value = Decimal(repr(floor)) if abs(floor) < 2**53 else Decimal.from_float(floor)  # 0.1 is a tenth
    if value == number:
        return _bits(floor)
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    size = (number.adjusted() + 2**39).to_bytes(5) + digits.encode()
    rest = size.translate(_INVERTED) + _END if number < 0 else size
    return _bits(math.nextafter(floor, -math.inf) if value > number else floor) + rest


def _clock_nanoseconds(parts: tuple[str, ...]) -> int:
    """The nanoseconds from midnight in UTC, for the groups of `_CLOCK`."""
    hours, minutes, seconds, fraction, sign, *zone = parts
    whole = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
    if sign != "0":
        whole -= int(sign + "1") * (int(zone[0]) * 3600 + int(zone[1]) * 60 + int(zone[2]))
    return whole * 10**9 + int(fraction.ljust(9, "0"))


def _time(text: str) -> int | None:
    if not (found := _TIME.fullmatch(text)):
        return None
    try:
        days = datetime.date.fromisoformat(found[1]).toordinal()
    except ValueError:
        return None
    return days * 86400 * 10**9 + _clock_nanoseconds(found.groups("0")[1:])


def _time_of_day(text: str) -> int | None:
    return _clock_nanoseconds(found.groups("0")) if (found := _TIME_OF_DAY.fullmatch(text)) else None


def _duration(text: str) -> int | None:
    """A duration's nanoseconds. None for other text, and for months, which have no fixed length."""
    if len(text) >= _LOOKALIKE_BYTES or not (found := _DURATION.fullmatch(text)):
        return None
    total = 0
    for count, seconds in zip(found.groups()[1:], _UNIT_SECONDS, strict=True):
        if count:
            whole, _, fraction = count.replace(",", ".").partition(".")
            total += int(whole + fraction.ljust(9, "0")) * seconds
    return -total if found[1] else total


class _Form(NamedTuple):
    """A form of ISO 8601. Text that only begins like it, such as `2025-03`, orders against it as text."""

    beginning: str
    nanoseconds: Callable[[str], int | None]
    kind: bytes
    lookalike_kind: bytes

    def by_value(self, text: str) -> bytes | None:
        value = self.nanoseconds(text)
        return None if value is None else self.kind + (value + 2**119).to_bytes(15)

    def as_text(self, text: str) -> bytes:
        return self.lookalike_kind + _utf8(text[:_LOOKALIKE_BYTES])


_FORMS = (
    _Form(r"\d{4}(?:-|\Z)|\d{8}T", _time, b"t", b"T"),
    _Form(r"\d\d:", _time_of_day, b"c", b"C"),
    _Form(r"-?PT?-?\d", _duration, b"d", b"D"),
)
_BEGINNINGS = re.compile("|".join(f"({form.beginning})" for form in _FORMS), re.ASCII)
_FIRST_CHARACTERS = frozenset("-0123456789P")  # of these forms, and of numerals


def _form_of(text: str) -> _Form | None:
    found = _BEGINNINGS.match(text)
    return _FORMS[found.lastindex - 1] if found and found.lastindex else None
