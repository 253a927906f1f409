"""How a text file separates its cells and spells its numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tilemul._contract.dtypes import Array
from tilemul._contract.json_arrays import EXACT_BELOW, parse_number
from tilemul_workers._files.text import Line

SPACES = " "  # as a delimiter: any run of spaces and tabs
Parsed = tuple[Array, dict[int, list[str]]]  # rows of numbers, and the cells of other columns by position

_DELIMITERS = ("\t", ";", "|", ",", SPACES)  # on a tie the earlier wins, since a comma may be a decimal one
_CHARACTERS_TRIED = 400
_QUOTED = r'"(?:[^"]|"")*+"'
_PADDING, _ROW_END = " \t", "\x1e"
_AS_TEXT = csv.ConvertOptions(column_types={"cells": pa.string()}, check_utf8=False)
_TO_ASCII = {0x2212: "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
_SWAP_MARKS = str.maketrans(".,", ",.")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d?\d?([, '\u2019\u00a0\u2009\u202f])\d\d\d(?:\1\d\d\d)*+(?=\.|$)")
NUMBER = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[ed][-+]?\d{1,9})?|nan|inf|infinity)", re.ASCII)


class Dialect(NamedTuple):
    """A delimiter, a decimal mark, and whether quotes enclose cells. If not, a word keeps its own."""

    delimiter: str
    decimal: str = "."
    quotes: bool = True

    def parse(self, lines: list[str], width: int, numeric: Array, kept: Iterable[int] = ()) -> Parsed | None:
        """Reads lines with PyArrow. None if one needs `cells` and `number`, which know more spellings.

        PyArrow takes time and memory for each column, and a table may have millions. So it gets one column:
        each delimiter becomes a carriage return, which decoded text never holds, and a mark ends each row.
        """
        text, is_spaced = "\n".join([*lines, ""]), self.delimiter == SPACES
        if ' "' in text and not is_spaced and re.search(f'{re.escape(self.delimiter)} +"(?!")', text):
            return None  # after padding, PyArrow would keep the quotes
        if lines and lines[0].endswith(self.delimiter) and lines[0].count(self.delimiter) == width:
            text = text.replace(self.delimiter + "\n", "\n")
        text = (text.replace("\t", SPACES) if is_spaced else text).replace(self.delimiter, "\r")
        source = pa.py_buffer(text.replace("\n", f"\r{_ROW_END}\r").encode())
        read = csv.ReadOptions(use_threads=False, block_size=len(source) + 1, column_names=["cells"])
        form = csv.ParseOptions(
            delimiter="\x1f", quote_char=self.quotes and '"', ignore_empty_lines=is_spaced
        )
        try:
            cells = csv.read_csv(source, read, form, _AS_TEXT)["cells"].combine_chunks()
            cells = pc.replace_substring(cells, "\r", self.delimiter) if '"' in text else cells
            rows = np.arange(len(cells)).reshape(len(lines), width + 1)
            numbers = pc.ascii_trim_whitespace(_taken(cells, rows[:, numeric]))
            if self.decimal == ",":
                numbers = pc.replace_substring(pc.replace_substring(numbers, ".", "thousands"), ",", ".")
            vectors = np.from_dlpack(numbers.cast(pa.float64())).reshape(len(lines), -1)
        except ValueError:
            return None
        sizes = np.abs(vectors)  # no integer type goes beyond 2**64, and an infinity may be an overflow
        doubtful = ((sizes >= EXACT_BELOW) & (sizes <= 2.0**64)) | np.isinf(sizes)
        if doubtful.any() or _taken(cells, rows[:, width]).unique().to_pylist() != [_ROW_END]:
            return None
        return vectors, {n: [x.strip(_PADDING) for x in _taken(cells, rows[:, n]).to_pylist()] for n in kept}

    def cells(self, text: str, fewest: int = 0) -> list[str]:
        """The cells of a line, without quotes and padding. Empty ones at the end go, down to `fewest`."""
        text = text.removeprefix("|") if self.delimiter == "|" else text  # a Markdown table
        mark, quoted = re.escape(self.delimiter), '"' in (text if self.quotes else text.partition(" ")[2])
        if self.delimiter == SPACES:
            cells = re.findall(rf"{_QUOTED}(?![^ \t])|[^ \t]+" if quoted else r"[^ \t]+", text)
        else:
            cell = rf"{mark} *+((?:{_QUOTED})?[^{mark}]*+)"
            cells = re.findall(cell, self.delimiter + text) if quoted else text.split(self.delimiter)
        while len(cells) > fewest and not cells[-1].strip():
            cells.pop()
        cells = [cell.strip(_PADDING) for cell in cells]
        return list(map(_unquoted, cells)) if quoted else cells

    def number(self, cell: str, line: Line) -> float | None:
        """The value of a cell, or None if it is not a number."""
        if (plain := _respelled(cell, self.decimal)) is None or plain[-1].isalpha():
            return None if plain is None else float(plain)
        if math.isinf(float(plain)):
            raise line.error(f"the number {cell[:40]} is out of range for every type")
        return parse_number(plain)


def _taken(cells: Any, positions: Array) -> Any:
    indices = pa.py_buffer(np.ascontiguousarray(positions))  # `pa.array` would import pandas, which is slow
    return cells.take(pa.Array.from_buffers(pa.int64(), positions.size, [None, indices]))


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip(_PADDING) if cell[1:] and cell[0] == cell[-1] == '"' else cell


def _respelled(cell: str, decimal: str) -> str | None:
    """A number as Python spells it, or None if the cell is no number under that decimal mark."""
    cell = (cell if cell.isascii() else cell.translate(_TO_ASCII)).lower().strip().strip("'")
    cell = cell.translate(_SWAP_MARKS) if decimal == "," else cell
    if grouped := _THOUSANDS.match(cell):
        cell = grouped[0].replace(grouped[1], "") + cell[grouped.end() :]
    return cell.replace("d", "e") if NUMBER.fullmatch(cell) else {"true": "1", "false": "0"}.get(cell)


def typed_label(cell: str) -> str | int:
    """An integer if the cell is its plain spelling, perhaps with `.0`. So 007 stays text."""
    whole = re.fullmatch(r"(0|-?[1-9][0-9]{0,19})(\.0+)?", cell)
    return int(whole[1]) if whole and -(2**63) <= int(whole[1]) < 2**64 else cell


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
    line, cell = first[mark]
    if delimiter != ";" or "." in first:  # semicolons come from lands with decimal commas
        raise line.error(f"{cell!r} is ambiguous: decimals, or thousands? Set `decimal` to '.' or ','")
    return mark, [f"read {cell!r} on line {line.number} as decimals, not thousands"]
