"""How a table separates its cells, and how it writes its numbers."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilemul_workers._files.text import Line, is_number

SPACES = " "

_DELIMITERS = ("\t", ";", "|", ",", SPACES)  # on a tie the earlier wins, since a comma may be a decimal one
_SPACED_CELL = re.compile(r'"[^"]*"|[^ \t]+')
_MOST_CHARACTERS_TRIED = 400
_GROUP_MARKS = " '\u2019\u00a0\u2009\u202f"
_GROUPED = {
    decimal: re.compile(
        rf"[-+\u2212]?[1-9]\d?\d?([{other}{_GROUP_MARKS}])\d\d\d(?:\1\d\d\d)*+(?=[{decimal}]|$)"
    )
    for decimal, other in ((".", ","), (",", "."))
}


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str = "."

    def cells(self, line: Line) -> list[str]:
        """The cells of a line, without their quotes and padding."""
        if self.delimiter == SPACES:
            cells = [_unquoted(cell, '"') for cell in _SPACED_CELL.findall(line.text)]
        elif self.delimiter == "|" and line.text.startswith("|"):  # a Markdown table
            cells = line.text[1:].split("|")
        elif '"' not in line.text:
            cells = line.text.split(self.delimiter)
        else:
            try:
                [cells] = csv.reader([line.text], delimiter=self.delimiter, skipinitialspace=True)
            except csv.Error:
                raise line.error("a cell is too long to be a number; is a quote left open?") from None
        return [_unquoted(cell.strip(), "'") for cell in cells]

    def with_point(self, cell: str) -> str:
        """The cell with a decimal point and no marks between thousands, or "" if it has a stray mark."""
        if grouped := _GROUPED[self.decimal].match(cell):
            cell = cell.replace(grouped[1], "", grouped[0].count(grouped[1]))
        if self.decimal == ".":
            return cell
        return "" if "." in cell else cell.replace(",", ".")


def decimal_marks(cell: str) -> set[str]:
    """The decimal marks under which the cell is a number: none, one, or both as for 12 and 1,234."""
    marks = set()
    for mark in ".,":
        if is_number(Dialect(SPACES, mark).with_point(cell)) and "," not in (cell[:1], cell[-1:]):
            marks.add(mark)
    return marks


def is_numeral(cell: str) -> bool:
    """A number in digits. Words such as `nan` and `true` could as well be labels."""
    return any(map(str.isdigit, cell)) and bool(decimal_marks(cell))


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells at the end."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def find_delimiter(sample: Sequence[Line]) -> str:
    """The one that makes the most rows of numbers from these lines, and then the most numbers."""
    starts = [Line(line.number, line.text[:_MOST_CHARACTERS_TRIED]) for line in sample]

    def score(delimiter: str) -> tuple[int, int]:
        rows = numbers = 0
        for index, line in enumerate(starts):
            cells = trimmed(Dialect(delimiter).cells(line))
            if len(line.text) == _MOST_CHARACTERS_TRIED:
                del cells[-1:]  # it may be cut short
            found = sum(bool(decimal_marks(cell)) for cell in cells)
            rows += 1 < found == len(cells) - cells.count("")
            numbers += found if index >= len(starts) // 2 else 0  # not those in a title
        return rows, numbers

    return max(_DELIMITERS, key=score)


def find_decimal(lines: Iterable[Line], delimiter: str) -> tuple[Dialect, list[str]]:
    """The dialect, by the first number that reads only one way, and notes on what had to be assumed."""
    doubtful: dict[str, tuple[Line, str]] = {}
    whole_numbers = False
    for line in lines:
        bare_commas = delimiter == "," and '"' not in line.text
        if whole_numbers and "." not in line.text and (bare_commas or "," not in line.text):
            continue
        for cell in Dialect(delimiter).cells(line):
            if "." not in cell and "," not in cell:
                whole_numbers = whole_numbers or is_numeral(cell)
                continue
            marks = decimal_marks(cell)
            if marks == {","}:
                return Dialect(delimiter, ","), [f"read commas as decimal marks, as in {cell[:40]!r}"]
            if marks == {"."} or (marks and bare_commas):
                return Dialect(delimiter), []
            if marks:
                doubtful.setdefault("," if "," in cell else ".", (line, cell))
    if not doubtful or (delimiter != ";" and "," not in doubtful):
        return Dialect(delimiter), []
    # Semicolons come from lands with decimal commas. There a point means thousands, unless a program has
    # given every cell three decimals.
    mark = "," if "," in doubtful else "."
    line, cell = doubtful[mark]
    if delimiter != ";" or len(doubtful) > 1 or (mark == "." and whole_numbers):
        raise line.error(
            f"{cell!r} is ambiguous: its {mark!r} could mark decimals or thousands; save the file with "
            "commas between cells, decimal points, and no marks between thousands"
        )
    return Dialect(delimiter, mark), [f"read {cell!r} on line {line.number} as decimals, not thousands"]


def _unquoted(cell: str, quote: str) -> str:
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == quote == cell[-1] else cell
