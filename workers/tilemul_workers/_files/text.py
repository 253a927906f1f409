"""Text as editors and spreadsheets save it, and numbers as they spell them.

A file is read a batch of lines at a time. NumPy's parser takes each batch if it can; what it refuses goes
through `number`, which knows more spellings and can name the line.
"""

import codecs
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.wire.json_arrays import EXACT_BELOW, parse_number
from tilemul._contract.wire.raw import Buffer
from tilemul_workers._files.stream import open_buffer

HEAD_BYTES = 1 << 16

_MAX_LINE_CHARACTERS = 16 << 20
_BATCH_CHARACTERS = 1 << 18  # NumPy holds the GIL for a batch: a few milliseconds
_MOST_LINES_NAMED = 5
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark begins this one
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DECIMAL = re.compile(r"[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eEdD][+-]?\d{1,9})?", re.ASCII)
_WORDS = {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")
} | {"true": 1.0, "false": 0.0}


class Line(NamedTuple):
    number: int
    text: str

    def error(self, cause: str, cell: int | None = None) -> BadFileError:
        column = "" if cell is None else f", column {cell + 1}"
        return BadFileError(f"line {self.number}{column}: {cause}")


@dataclass(frozen=True)
class Batch:
    """Lines without their ends. Most never become a `Line`, which costs more than parsing a short one."""

    numbers: Sequence[int]
    texts: list[str]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Line:
        # Joined files keep their byte order marks, and DOS programs end a file with Ctrl-Z.
        return Line(self.numbers[index], self.texts[index].lstrip("\ufeff").rstrip("\x1a"))

    def __iter__(self) -> Iterator[Line]:
        return map(self.__getitem__, range(len(self)))


@dataclass
class _Tally:
    count: int = 0
    first: list[int] = field(default_factory=list)


class Skipped:
    """The lines that were left out, by kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Tally] = {}

    def add(self, kind: str, line: Line) -> None:
        tally = self._kinds.setdefault(kind, _Tally())
        tally.count += 1
        if tally.count <= _MOST_LINES_NAMED:
            tally.first.append(line.number)

    def notes(self) -> list[str]:
        notes = []
        for kind, tally in sorted(self._kinds.items(), key=lambda item: item[1].first):
            lines = ", ".join(map(str, tally.first))
            more = f" and {tally.count - len(tally.first):,} more" if tally.count > len(tally.first) else ""
            notes.append(f"skipped line{'s' if tally.count > 1 else ''} {lines}{more}: {kind}")
        return notes


class Text:
    """A buffer in any common encoding, with any line ends."""

    def __init__(self, buffer: Buffer, longest_line: int = _MAX_LINE_CHARACTERS) -> None:
        self._buffer, self._longest_line = buffer, longest_line
        head = bytes(buffer[:HEAD_BYTES])
        self._encoding = _encoding(head)
        self.head = head.decode(self._encoding, "replace")

    def batches(self, after: int = 0) -> Iterator[Batch]:
        """The lines after that number. A byte that does not decode can spoil a title, but fits no number."""
        count = 0
        with io.TextIOWrapper(open_buffer(self._buffer), self._encoding, "replace") as file:
            while chunk := file.read(_BATCH_CHARACTERS):
                texts = (chunk + file.readline(self._longest_line + 1)).removesuffix("\n").split("\n")
                first, count = max(after, count) + 1, count + len(texts)
                if len(texts[-1]) > self._longest_line:
                    raise TooLargeError(f"line {count} is longer than {self._longest_line:,} characters")
                if first <= count:
                    yield Batch(range(first, count + 1), texts[first - count - 1 :])

    def lines(self) -> Iterator[Line]:
        return itertools.chain.from_iterable(self.batches())


def content(
    lines: Iterable[Line], comment: re.Pattern[str], skipped: Skipped, *, keep_tabs: bool = False
) -> Iterator[Line]:
    """The lines that are neither blank nor comments. A line of tabs may be a row of empty cells."""
    for line in lines:
        text = line.text.lstrip()
        if not text and not (keep_tabs and "\t" in line.text):
            skipped.add("blank", line)
        elif text.startswith("```"):
            skipped.add("a code fence", line)
        elif comment.match(text):
            skipped.add("a comment", line)
        else:
            yield line


def batched(lines: Iterable[Line]) -> Iterator[Batch]:
    numbers, texts, characters = [], [], 0
    for line in lines:
        numbers.append(line.number)
        texts.append(line.text)
        characters += len(line.text)
        if characters >= _BATCH_CHARACTERS:
            yield Batch(numbers, texts)
            numbers, texts, characters = [], [], 0
    if texts:
        yield Batch(numbers, texts)


def plain_rows(texts: list[str], width: int, delimiter: str | None) -> Array | None:
    """The float64 rows of these lines, or None unless all are plain numbers that it holds with no doubt."""
    joined = "".join(texts)
    if not joined.isascii() or not joined.strip():
        return None
    try:
        rows = np.loadtxt(texts, delimiter=delimiter, comments=None, ndmin=2)
    except ValueError:
        return None
    # Python numbers are needed from 2**53 until no integer type can follow; an infinity may be an overflow.
    sizes = np.abs(rows)
    doubtful = ((sizes >= EXACT_BELOW) & (sizes <= 2.0**64)) | np.isinf(sizes)
    return rows if rows.shape == (len(texts), width) and not doubtful.any() else None


def is_number(cell: str) -> bool:
    cell = _in_ascii(cell)
    return bool(_DECIMAL.fullmatch(cell)) or cell.lower() in _WORDS


def number(cell: str, line: Line) -> float | None:
    """The value of a cell with a decimal point, or None if it is not a number."""
    cell = _in_ascii(cell).lower()
    if not _DECIMAL.fullmatch(cell):
        return _WORDS.get(cell)
    cell = cell.replace("d", "e")  # Fortran's exponent
    if math.isinf(float(cell)):
        raise line.error(f"the number {cell[:40]} is out of range for every type")
    return parse_number(cell)


def _in_ascii(cell: str) -> str:
    """Full-width digits and signs, and the typographic minus. Superscripts and fractions stay as they are."""
    if cell.isascii():
        return cell
    wide = (unicodedata.normalize("NFKC", char) if "\uff01" <= char <= "\uff5e" else char for char in cell)
    return "".join(wide).replace("\u2212", "-")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKED_ENCODINGS.items():
        if head.startswith(mark):
            return encoding
    # Digits in UTF-16 show themselves by a zero in every second byte.
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) * 0.75:
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
