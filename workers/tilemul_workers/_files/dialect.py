"""How a text file separates its cells and spells its numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.json_arrays import EXACT_BELOW, parse_number
from tilemul_workers._files.text import Line

SPACES = " "  # as a delimiter: any run of spaces and tabs

_DELIMITERS = ("\t", ";", "|", ",", SPACES)  # on a tie the earlier wins, since a comma may be a decimal one
_CHARACTERS_TRIED = 400
_PIECE_CHARACTERS = 1 << 18  # NumPy gets a longer line in pieces, so that it lets go of the GIL
_SPACED_CELL = r'"(?:[^"]|"")*+"(?![^ \t])|[^ \t]+'
_QUOTED = re.compile(r"""^(["'])(.*)\1$""")
_TO_ASCII = {0x2212: "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
_SWAP_MARKS = str.maketrans(".,", ",.")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d?\d?([, '\u2019\u00a0\u2009\u202f])\d\d\d(?:\1\d\d\d)*+(?=\.|$)")
NUMBER = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[ed][-+]?\d{1,9})?|nan|inf|infinity)", re.ASCII)


class Dialect(NamedTuple):
    """A delimiter and a decimal mark."""

    delimiter: str
    decimal: str = "."

    def parse(self, lines: list[str], width: int, labels: dict[int, Any]) -> Array | None:
        """The float64 rows, by NumPy's reader. `labels` has its converter for each column of text.

        None if a line needs `cells` and `number`, which know more spellings and keep 64-bit integers exact.
        """
        if lines and lines[0].endswith(self.delimiter) and width - 1 not in labels:
            lines = [line.rstrip(self.delimiter + " ") for line in lines]
        text, delimiter = "\n".join(lines), self.delimiter
        if not text.strip() or not (labels or text.isascii()):
            return None
        if self.decimal == ",":
            lines, delimiter = text.translate(_SWAP_MARKS).split("\n"), delimiter.translate(_SWAP_MARKS)
        cut = rf"(.{{{_PIECE_CHARACTERS}}}.*?|.+)(?:{re.escape(delimiter)}(?=.)|$)"
        pieces = [lines] if len(lines) > 1 or labels else [[piece] for piece in re.findall(cut, lines[0])]
        form: dict[str, Any] = {"delimiter": delimiter.strip(SPACES) or None, "converters": labels}
        try:
            rows = np.hstack([np.loadtxt(p, comments=None, quotechar='"', ndmin=2, **form) for p in pieces])
        except ValueError:
            return None
        sizes = np.abs(rows)  # no integer type goes beyond 2**64, and an infinity may be an overflow
        doubtful = ((sizes >= EXACT_BELOW) & (sizes <= 2.0**64)) | np.isinf(sizes)
        return rows if rows.shape == (len(lines), width) and not doubtful.any() else None

    def cells(self, text: str, fewest: int = 0) -> list[str]:
        """The cells of a line, without quotes and padding. Empty ones at the end go, down to `fewest`."""
        text = text.removeprefix("|") if self.delimiter == "|" else text  # a Markdown table
        mark = re.escape(self.delimiter)
        cell = rf'{mark} *+((?:"(?:[^"]|"")*+")?[^{mark}]*+)' if self.delimiter != SPACES else _SPACED_CELL
        bare = '"' not in text and text.isascii()  # then splitting will do, and is much quicker
        cells = (
            text.split(self.delimiter.strip(SPACES) or None)
            if bare
            else re.findall(cell, self.delimiter + text)
        )
        while len(cells) > fewest and not cells[-1].strip():
            cells.pop()
        quoted = '"' in text or "'" in text
        return [(_QUOTED.sub(r"\2", cell.strip()) if quoted else cell).strip() for cell in cells]

    def number(self, cell: str, line: Line) -> float | None:
        """The value of a cell, or None if it is not a number."""
        if (plain := _respelled(cell, self.decimal)) is None or plain[-1].isalpha():
            return None if plain is None else float(plain)
        if math.isinf(float(plain)):
            raise line.error(f"the number {cell[:40]} is out of range for every type")
        return parse_number(plain)


def _respelled(cell: str, decimal: str) -> str | None:
    """A number as Python spells it, or None if the cell is no number under that decimal mark."""
    cell = (cell if cell.isascii() else cell.translate(_TO_ASCII)).lower()
    cell = cell.translate(_SWAP_MARKS) if decimal == "," else cell
    if grouped := _THOUSANDS.match(cell):
        cell = grouped[0].replace(grouped[1], "") + cell[grouped.end() :]
    return cell.replace("d", "e") if NUMBER.fullmatch(cell) else {"true": "1", "false": "0"}.get(cell)


def is_number(cell: str) -> bool:
    """True if the cell is a number under either decimal mark."""
    return bool(_respelled(cell, ".") or (cell == cell.strip(",") and _respelled(cell, ",")))


def find_delimiter(sample: Sequence[Line]) -> str:
    """Finds the delimiter that makes the most rows of numbers, and then the most numbers."""

    def score(delimiter: str) -> tuple[int, int]:
        rows = numbers = 0
        for index, (_, text) in enumerate(sample):
            cells = Dialect(delimiter).cells(text[:_CHARACTERS_TRIED])
            cells = cells[:-1] if len(text) >= _CHARACTERS_TRIED else cells  # the last may be cut short
            found = sum(map(is_number, cells))
            rows += 1 < found == len(cells) - cells.count("")
            numbers += found if index >= len(sample) // 2 else 0  # not those in a title
        return rows, numbers

    return max(_DELIMITERS, key=score)


def find_decimal(cells: Iterable[tuple[Line, int, str]], delimiter: str) -> tuple[str, list[str]]:
    """The decimal mark of the first number that reads only one way, and notes on what was assumed."""
    first: dict[str, tuple[Line, str]] = {}  # by its mark, the first cell such as 1,234 or 1.234
    whole, padded = set(), set()  # the columns that hold a number such as 12, and such as 1.200
    for line, column, cell in cells:
        point, comma = _respelled(cell, "."), is_number(cell) and _respelled(cell, ",")
        if comma and not point:
            return ",", [f"read commas as decimal marks, as in {cell[:40]!r}"]
        if point and "." in cell and (not comma or (delimiter == "," and '"' not in line.text)):
            return ".", []
        if point and point != comma:
            first.setdefault("," if "," in cell else ".", (line, cell))
            padded |= {column} if cell.endswith("00") else set()
        elif point and cell[-1].isdigit():
            whole.add(column)
    mark = "," if "," in first else "."
    if not first or (mark == "." and delimiter != ";" and not whole & padded):
        return ".", []
    # Semicolons come from lands with decimal commas. There a point means thousands, unless a program has
    # given every cell three decimals.
    line, cell = first[mark]
    if delimiter != ";" or len(first) > 1 or (mark == "." and whole):
        raise line.error(f"{cell!r} is ambiguous: decimals, or thousands? Set `decimal` to '.' or ','")
    return mark, [f"read {cell!r} on line {line.number} as decimals, not thousands"]
