"""Tells a table's titles, headers and labels from its first rows.

A line with one bad cell must never pass for a header, or a row would vanish. So a line is skipped only when
it holds words and no numerals, or is a label with too few values for a row, such as `Rows:,3`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tilemul_workers._files.dialect import Dialect, decimal_marks, is_numeral, trimmed
from tilemul_workers._files.text import Line

SPREADSHEET_ERROR = r"#(?:[A-Z/0]+[!?]|N/?[AV]\b|#{2,}(?=[,;\t]))"

_MISSING = re.compile(rf"n/?a|n\.a\.|null|none|missing|<na>|[-.?]?|{SPREADSHEET_ERROR}", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"[-+\u2212(<>~$€£¥ ]*+\.?\d")
_UNNAMED = ("", "Unnamed: 0")
_INDEX_ADVICE = "save the table without it (pandas: index=False; R: row.names=FALSE)"


@dataclass(frozen=True)
class Heading:
    lines: int  # titles and headers above the first row
    names_columns: bool  # whether the last of them has a name for each column
    width: int
    labels: frozenset[int]  # the named columns that hold only text
    notes: list[str]


def find_heading(sample: Sequence[Line], dialect: Dialect) -> Heading:
    table = [trimmed(dialect.cells(line)) for line in sample]
    widths = Counter(len(cells) for cells in table if any(map(is_numeral, cells)))
    width = max(widths, key=lambda width: (widths[width], width), default=len(table[-1]))
    count = _count_heading_lines(table, width)
    if count == len(table) or not width:
        raise sample[0].error(f"the file holds no rows of numbers; it starts with {sample[0].text[:60]!r}")
    headers, rows = list(zip(sample[:count], table[:count], strict=True)), table[count:]
    # A named column without values is missing data, not a trailing separator.
    cells_in_row = len(dialect.cells(sample[count]))
    width = max([width, *(len(names) for _, names in headers if len(names) <= cells_in_row)])
    _refuse_index_column(headers, sample[count], rows, width)
    names = next((names for _, names in headers if len(names) == width), None)
    if names is None:
        if dialect.delimiter == "," and width == 2:
            _refuse_split_numbers(sample[count:])
        return Heading(count, False, width, frozenset(), _doubt_numbered_header(sample[count], rows))
    labels = [column for column in range(width) if names[column] and _holds_text(rows, column)]
    if len(labels) == width:
        labels = []
    notes = [f"skipped column {column + 1}, {names[column][:40]!r}: text" for column in labels[:10]]
    notes += [f"skipped {len(labels) - 10:,} more columns of text"] if len(labels) > 10 else []
    return Heading(count, width > 1 and len(table[count - 1]) == width, width, frozenset(labels), notes)


def _is_word(cell: str) -> bool:
    return not decimal_marks(cell) and not _MISSING.fullmatch(cell)


def _is_label(cell: str) -> bool:
    """A word that is not a number with a unit or a currency."""
    return not _STARTS_AS_NUMBER.match(cell) and _is_word(cell)


def _holds_text(rows: list[list[str]], column: int) -> bool:
    cells = [cells[column] for cells in rows if column < len(cells) and cells[column]]
    if len(rows) < 2 or any(map(is_numeral, cells)):
        return False
    return 2 * sum(map(_is_label, cells)) > len(cells)


def _count_heading_lines(table: list[list[str]], width: int) -> int:
    rows_have_labels = bool(table[-1]) and _is_label(table[-1][0])
    doubtful = None
    for index, cells in enumerate(table):
        if any(map(is_numeral, cells)):
            unlike_row = len(cells) != width or cells[0].endswith((":", "="))
            if rows_have_labels or not (unlike_row and _is_label(cells[0])):
                return index
            if sum(map(is_numeral, cells)) >= width:
                return index
        elif not any(map(_is_word, cells[1:] if len(cells) == width > 1 else cells)):
            return index  # missing values or NaN, perhaps after a label
        elif len(cells) == width and not any(map(_is_label, cells)):
            # "1st,2nd" may be a header, but a lone "5%", or a second such line, is a bad row.
            if width == 1 or doubtful is not None:
                return index if doubtful is None else doubtful
            doubtful = index
    return len(table)


def _refuse_index_column(
    headers: list[tuple[Line, list[str]]], first: Line, rows: list[list[str]], width: int
) -> None:
    full = [(line, names) for line, names in headers if len(names) == width]
    firsts = [cells[0] for cells in rows if cells]
    if full and any(firsts) and all(names[0] in _UNNAMED for _, names in full):
        raise full[0][0].error(f"the first column has no name, so it may be an index; {_INDEX_ADVICE}")
    if not full and len(firsts) > 1 and firsts[0] in _UNNAMED and all(firsts[1:]):
        raise first.error(
            "the first cell is empty. Fill it in if it is a missing value; if it heads an unnamed index "
            f"column, {_INDEX_ADVICE}"
        )
    if not full and headers and 1 < len(headers[-1][1]) == width - 1 and _counts(firsts):
        raise headers[-1][0].error(
            f"{width - 1} names stand over {width} columns, so the first may be an unnamed index; "
            f"{_INDEX_ADVICE}"
        )


def _refuse_split_numbers(lines: Sequence[Line]) -> None:
    """One column with decimal commas looks like two. Only a leading zero, as in 1,05, gives it away."""
    if all(re.fullmatch(r"-?\d+,\d+", line.text) for line in lines):
        for line in lines:
            if re.search(r",0\d", line.text):
                raise line.error(
                    f"{line.text[:40]!r} could be one number or two; use decimal points, or name the columns"
                )


def _doubt_numbered_header(first: Line, rows: list[list[str]]) -> list[str]:
    """pandas heads columns that have no names with 0, 1, 2, ..., which could as well be data."""
    if len(rows) < 2 or len(rows[0]) < 3 or rows[0][0] != "0" or not _counts(rows[0]):
        return []
    if not any(cell.lstrip("-").isdigit() for cells in rows[1:] for cell in cells):
        raise first.error(
            "0, 1, 2, ... above decimals could be column numbers or data; save the table without a header "
            "(pandas: header=False), or write the first value as 0.0"
        )
    return [f"read line {first.number} as data, though 0, 1, 2, ... could be column numbers"]


def _counts(cells: list[str]) -> bool:
    """Whether the cells count up from 0 or from 1."""
    return any(all(cell == str(index) for index, cell in enumerate(cells, start)) for start in (0, 1))
