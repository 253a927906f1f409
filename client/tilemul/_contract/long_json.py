"""Reads JSON of any size without making it all into Python objects, and without holding the GIL for long.

Parsed at once, `[[1],[1],...]` takes thirty times its size, in one call that no other thread can interrupt.
So a long list or object is cut at its own commas into spans of a few kilobytes. Each span is checked by an
ordinary parser and then dropped. What comes back, a `LongList` or a `LongObject`, remembers where its spans
lie, and parses them again one at a time when they are used. Values and errors are those of `json_arrays`.

ijson is no substitute: it refuses a bare NaN, gives no line or column, and overflows at 2**63 unless it makes
a Decimal of every number, which takes three times as long.
"""

import codecs
import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from tilemul._contract import json_arrays
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.json_arrays import EXACT_BELOW, MAX_NESTING
from tilemul._contract.raw import Buffer

_WHOLE_BYTES = 128 << 10  # text up to this size is parsed at once
_SPAN_BYTES = 32 << 10  # a millisecond or two of parsing
_MAX_NAMES = 1 << 20  # in all long objects together, since the names stay in memory
# What holds the long lists, such as a request, comes back as plain dicts and lists within these bounds.
_PLAIN_ITEMS = 64
_PLAIN_BYTES = 1 << 20

_SPACE = re.compile(rb"[ \t\r\n]*")
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_WITHIN_STRING = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
_WORD = re.compile(rb"[^ \t\r\n,\]}]*")
_DEPTH_STEPS = bytes((byte in b"[{") + 255 * (byte in b"]}") for byte in range(256))  # as int8
_CLOSERS = {b"[": b"]", b"{": b"}"}
_EXPECTED = {b"[": "Expecting value", b"{": "Expecting property name enclosed in double quotes"}


class _Span(NamedTuple):
    """Whole items of a list, or whole members of an object, without the commas before and after them."""

    start: int
    stop: int


class LongList:
    """A list that is still text. Each of its pieces is a span, or one item that is long itself."""

    def __init__(self, text: "_Text", pieces: list[_Span | list[Any]], length: int, text_bytes: int) -> None:
        self._text, self._pieces, self._length = text, pieces, length
        self.text_bytes = text_bytes

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"a list of {self._length:,} items"

    def batches(self) -> Iterator[list[Any]]:
        """The items, some at a time. A long item comes alone."""
        for piece in self._pieces:
            yield self._text.parse(piece, b"[") if isinstance(piece, _Span) else piece

    def blocks(self) -> Iterator[Array | list[Any]]:
        """Yields the batches as float64 arrays wherever that loses nothing, which is much faster."""
        for piece in self._pieces:
            yield self._text.numbers(piece) if isinstance(piece, _Span) else piece


class LongObject(Mapping[str, Any]):
    """An object whose values are still text. Reading them in their order parses each span once."""

    def __init__(self, text: "_Text", pieces: dict[str, _Span | dict[str, Any]]) -> None:
        self._text, self._pieces = text, pieces
        self._parsed: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._parsed:
            piece = self._pieces[name]
            self._parsed = self._text.parse(piece, b"{") if isinstance(piece, _Span) else piece
        return self._parsed[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"an object of {len(self):,} members"


def loads(
    source: Buffer,
    what: str = "the body",
    *,
    max_nesting: int = MAX_NESTING,
    check_wanted: Callable[[], None] = lambda: None,
) -> Any:
    """The value of a JSON text; `what` names it in errors. Its long parts keep using `source`.

    `check_wanted` is called for each span, now and when the span is used, and may raise to end the work.
    """
    if len(source) <= _WHOLE_BYTES:
        return json_arrays.loads(source, what, max_nesting=max_nesting)
    text = _Text(source, what, max_nesting, check_wanted)
    value, end = text.value(text.skip_space(0), depth=0)
    if len(text.read(end := text.skip_space(end), 1)):
        raise text.fault("Extra data", end)
    return value


class _Text:
    """A JSON text in UTF-8. Positions count its bytes."""

    def __init__(self, source: Buffer, what: str, max_nesting: int, check_wanted: Callable[[], None]) -> None:
        self._bytes = memoryview(source)[3 if source[:3] == codecs.BOM_UTF8 else 0 :]
        self._what, self._max_nesting, self._check_wanted = what, max_nesting, check_wanted
        self._spare_names, self._spare_plain_bytes = _MAX_NAMES, _PLAIN_BYTES

    def read(self, at: int, nbytes: int) -> bytes:
        return bytes(self._bytes[at : at + nbytes])

    def skip_space(self, at: int) -> int:
        return self._skip(_SPACE, at)

    def value(self, at: int, depth: int) -> tuple[Any, int]:
        """The value that starts here, inside `depth` lists and objects, and where it ends."""
        first = self.read(at, 1)
        if first in _CLOSERS:
            return self._container(at, depth + 1)
        end = self._skip(_WITHIN_STRING, at + 1) + 1 if first == b'"' else self._match(_WORD, at)
        if end == at:
            raise self.fault("Expecting value", at)
        parse = self._check if first == b'"' else self.parse
        return parse(_Span(at, end), b"[")[0], end

    def parse(self, span: _Span, opener: bytes) -> Any:
        """A span as a list or a dict of its own."""
        try:
            return json_arrays.DECODER.decode(self._enclosed(span, opener).decode())
        except json.JSONDecodeError as error:
            raise self.fault(error.msg, span.start + len(error.doc[1 : error.pos].encode())) from None
        except ValueError as error:
            raise json_arrays.refusal(error, self._what) from None

    def numbers(self, span: _Span) -> Array | list[Any]:
        """A span of a list: as float64 if it is a regular array of numbers that this holds exactly."""
        text = self._enclosed(span, b"[")
        if b'"' not in text and b"null" not in text:  # NumPy would take these for numbers
            with contextlib.suppress(ValueError, TypeError, OverflowError):
                array = np.array(pydantic_core.from_json(text), np.float64)
                if not (np.abs(array) >= EXACT_BELOW).any():
                    return array
        return list(self.parse(span, b"["))

    def fault(self, message: str, at: int) -> BadFileError:
        """The error for bad syntax at this position, with its line and column."""
        line, column, last, decoder = 1, 1, "", codecs.getincrementaldecoder("utf-8")("replace")
        for start in range(0, at, _SPAN_BYTES):
            passed = decoder.decode(self.read(start, min(_SPAN_BYTES, at - start)))
            line += passed.count("\n")
            column = len(passed) - passed.rfind("\n") if "\n" in passed else column + len(passed)
            last = passed.rstrip()[-1:] or last
        error = json.JSONDecodeError(message, last + self.read(at, 1).decode("latin-1"), len(last))
        error.lineno, error.colno = line, column
        return json_arrays.refusal(error, self._what)

    def _container(self, start: int, depth: int) -> tuple[Any, int]:
        opener = self.read(start, 1)
        pieces: list[Any] = []
        by_name: dict[str, Any] = {}
        at, length, has_only_scalars = start + 1, 0, True
        while True:
            cut, nested = self._cut(at)
            if depth + nested > self._max_nesting:
                raise json_arrays.too_deep(self._what, self._max_nesting)
            if cut is not None:
                piece: Any = _Span(at, cut)
                items, end = self._check(piece, opener), cut
                if not items and (length or self.read(end, 1) != _CLOSERS[opener]):
                    raise self.fault(_EXPECTED[opener], end)
            elif (after_space := self.skip_space(at)) > at:
                at = after_space
                continue
            else:
                piece, end = self._long_item(at, opener, depth)
                items, nested = piece, self.read(at, 1) in _CLOSERS
            pieces.append(piece)
            length, has_only_scalars = length + len(items), has_only_scalars and not nested
            if opener == b"{":
                self._add_names(by_name, items, piece)
            if self.read(end, 1) == _CLOSERS[opener]:
                break
            if self.read(end, 1) != b",":
                raise self.fault("Expecting ',' delimiter", end)
            at = end + 1
        end += 1
        if opener == b"{":
            members = LongObject(self, by_name)
            return (dict(members) if self._may_be_plain(pieces, length, depth) else members), end
        long = LongList(self, pieces, length, end - start)
        holds_objects = self.read(self.skip_space(start + 1), 1) == b"{"
        if (
            self._may_be_plain(pieces, length, depth)
            if holds_objects
            else has_only_scalars and length <= _PLAIN_ITEMS
        ):
            return [item for batch in long.batches() for item in batch], end
        return long, end

    def _cut(self, at: int) -> tuple[int | None, int]:
        """Finds where the span from here ends, and how deep it nests. None if its first item is too long."""
        self._pause()
        window = self.read(at, _SPAN_BYTES)
        steps, codes = np.frombuffer(window.translate(_DEPTH_STEPS), np.int8), np.frombuffer(window, np.uint8)
        commas = codes == ord(",")
        if b'"' in window:
            quotes = np.frombuffer(_ESCAPE.sub(b"  ", window), np.uint8) == ord('"')
            outside = ~np.logical_xor.accumulate(quotes)
            steps, commas = steps * outside, commas & outside
        depths = steps.cumsum(dtype=np.int32)
        ends = np.flatnonzero(depths < 0)[:1]
        if not len(ends) and not len(ends := np.flatnonzero(commas & (depths == 0))):
            return None, 0
        return at + int(ends[-1]), int(depths[: ends[-1]].max(initial=0))

    def _long_item(self, at: int, opener: bytes, depth: int) -> tuple[list[Any] | dict[str, Any], int]:
        """Reads one item as a list, or one member as a dict. Also returns where the space after it ends."""
        if opener == b"[":
            item, end = self.value(at, depth)
            return [item], self.skip_space(end)
        if self.read(at, 1) != b'"':
            raise self.fault(_EXPECTED[opener], at)
        name, end = self.value(at, depth)
        if self.read(end := self.skip_space(end), 1) != b":":
            raise self.fault("Expecting ':' delimiter", end)
        item, end = self.value(self.skip_space(end + 1), depth)
        return {name: item}, self.skip_space(end)

    def _check(self, span: _Span, opener: bytes) -> Any:
        """Parses a span, faster than `parse` for a list, whose large numbers may come out rounded."""
        text = self._enclosed(span, opener)
        if b"{" not in text:  # this parser overlooks repeated names
            with contextlib.suppress(ValueError):
                return pydantic_core.from_json(text, cache_strings=False)
        return self.parse(span, opener)

    def _add_names(self, by_name: dict[str, Any], members: Mapping[str, Any], piece: Any) -> None:
        self._spare_names -= len(members)
        if self._spare_names < 0:
            raise TooLargeError(f"{self._what} has more than {_MAX_NAMES:,} named members")
        for name in members:
            if by_name.setdefault(name, piece) is not piece:
                raise json_arrays.repeated_member(name)

    def _may_be_plain(self, pieces: list[Any], length: int, depth: int) -> bool:
        if length > _PLAIN_ITEMS:
            return False
        self._spare_plain_bytes -= sum(
            piece.stop - piece.start for piece in pieces if isinstance(piece, _Span)
        )
        return self._spare_plain_bytes >= 0 or depth == 1

    def _enclosed(self, span: _Span, opener: bytes) -> bytes:
        self._pause()
        return b"".join((opener, self._bytes[span.start : span.stop], _CLOSERS[opener]))

    def _skip(self, pattern: re.Pattern[bytes], at: int) -> int:
        while (end := self._match(pattern, at)) > at:
            at = end
            self._pause()
        return at

    def _match(self, pattern: re.Pattern[bytes], at: int) -> int:
        found = pattern.match(self._bytes, at, at + _SPAN_BYTES)
        return found.end() if found else at

    def _pause(self) -> None:
        self._check_wanted()
        # Otherwise a waiting thread gets the GIL only after 5 ms, and a request needs it many times.
        time.sleep(0)
