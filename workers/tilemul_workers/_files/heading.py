"""Tells a table's titles, header and labels from its data, by its first lines.

Lines of words above the first row are titles or a header, and so are captions such as `Rows:,3`. Labels are
named columns that hold no numbers, R's row names under a header that is one name short, and the words of
word2vec and GloVe.

A line or column that could be data is never dropped, and a label never becomes data: in doubt, an error
names the option that settles it. A line's `shape` is a string with the `kind` of each of its cells.
"""

import functools
import itertools
import re
from collections import Counter
from typing import NamedTuple

from tilemul._contract.file_options import FileOptions
from tilemul_workers._files.dialect import NUMBER, SPACES, Dialect, is_number
from tilemul_workers._files.text import Line

SPREADSHEET_ERROR = r"#(?:[A-Z/0]+[!?]|N/?[AV]\b|#{2,}(?=[,;\t]))"
NUMERAL, MISSING, EMPTY, QUANTITY, WORD = "n", "m", " ", "q", "w"

_MISSING = re.compile(rf"n/?a|n\.a\.|null|none|missing|<na>|[-.?]|{SPREADSHEET_ERROR}", re.IGNORECASE)
_QUANTITY = re.compile(r"[-+\u2212(<>~$€£¥ ]*+\.?\d|\W*+[lIOo]?\d*+[.,]\d+$")  # 5%, $5, 1st, l.5
_MISTYPED = re.compile(r"(?=.*\d)\W*+(?:[lIOo\d]*+[.,]?[lIOo\d]*+|([^\WX]|\S+ )\d*+[.,]\d+)")  # l0, ca. 1.5
_DATE_OR_HASH = re.compile(r"(?i)\d{4}([-/.]\d\d?){2}|\d\d?[-/. ]\w+[-/. ]\d{4}|[0-9a-f]{8}[-0-9a-f]{8}")
_WORD2VEC_SIZES = re.compile(r"\s*([0-9]{1,18})\s+([1-9][0-9]{0,17})\s*")
_END_CELLS = 5000
_ROW_NAME = re.compile(r'"[^",]*".[^"].*')  # R quotes a row's name, and not its numbers
_UNNAMED = ("", "Unnamed: 0")
_MAY_BE_INDEX = "may be an unnamed index; set `index_column` to true if so, or to false if it is data"


class _Row(NamedTuple):
    line: Line
    cells: list[str]
    shape: str


class Heading(NamedTuple):
    """What stands above and beside a table's numbers."""

    last_line: int  # of the titles and the header, or 0
    first_row: Line
    width: int  # with the labels
    names: list[str]  # the header's, if there is one
    indexed: bool  # whether the first column labels the rows, whatever it holds
    labels: set[int]  # the columns that are not data: the index, and named ones that hold only text
    notes: list[str]
    has_words: bool = False  # whether the index is a vocabulary, in which a quote is a character like another
    rows: int | None = None  # where the file states how many it has


@functools.lru_cache(maxsize=1 << 8)
def kind(cell: str) -> str:
    """Classifies a cell. Words such as `nan` and `true` count as `MISSING`, since they may be labels."""
    if NUMBER.fullmatch(cell) or is_number(cell):  # the first is a short cut
        return MISSING if cell[-1].isalpha() else NUMERAL
    if not cell or _MISSING.fullmatch(cell):
        return MISSING if cell else EMPTY
    return QUANTITY if _QUANTITY.match(cell) and not _DATE_OR_HASH.match(cell) else WORD


def find_heading(sample: list[Line], dialect: Dialect, options: FileOptions) -> Heading:
    table = [_row(line, dialect.cells(line.text, 1)) for line in sample]
    if stated := _word2vec(table, options):
        return stated
    widths = Counter(len(row.shape) for row in table if NUMERAL in row.shape)
    width = max(widths, key=lambda width: (widths[width], width), default=len(table[-1].shape))
    above = list(itertools.takewhile(lambda row: not _is_row(row, table, width, options), table))
    rows, index = table[len(above) :], options.index_column
    for count in [len(row.cells) for row in above if rows]:  # a named column without values is missing data
        width = count if width < count == len(dialect.cells(rows[0].line.text, count)) else width
    headers = [row.cells for row in above if len(row.cells) == width]
    if rows and not headers and options.header is not False:
        corner = rows[0].cells[0] in _UNNAMED and rows[1:] and all(row.cells[0] for row in rows[1:])
        corner = corner and not (dialect.delimiter == SPACES and rows[0].line.text.count('"') == 2)  # a word
        words = dialect.cells(above[-1].line.text, width) if above and NUMERAL not in above[-1].shape else []
        if 0 < len(words) == width - 1 and not corner and _heads_row_names(above[-1], rows, index):
            headers, index = [["", *above[-1].cells]], index is not False
        elif options.header or (corner and index is not False):
            above, headers, rows = [*above, rows[0]], [rows[0].cells], rows[1:]
    if not any(row.shape.strip() for row in rows):
        raise sample[0].error(f"the file holds no rows of numbers; it starts with {sample[0].text[:60]!r}")

    others = {0, *(cell.start() for cell in re.finditer(f"[^{NUMERAL}]", rows[0].shape.ljust(width)[:width]))}
    columns = {n: "".join(row.shape[n : n + 1] for row in rows) for n in others}  # those that may be labels
    is_spaced, from_r = dialect.delimiter == SPACES, all(_ROW_NAME.fullmatch(row.line.text) for row in rows)
    if index is None and not headers and is_spaced and rows[1:]:  # GloVe, whose words may be marks
        marks = {row.cells[0] for row in rows if row.shape[0] != WORD and re.fullmatch(r"\W*", row.cells[0])}
        index = _mostly_words(columns[0], len(marks)) and not all(map(_is_whole, rows[0].cells[1:]))
        index = index or (width > 1 and from_r)
    text = {n for n, kinds in columns.items() if headers and NUMERAL not in kinds and _mostly_words(kinds)}
    labels = text if index is None else text | {0} if index else text - {0}
    labels = labels if len(labels) < width else set()
    unnamed = headers and all(names[0] in _UNNAMED for names in headers)
    if unnamed and index is None and 0 not in labels and columns[0].strip():
        raise above[-1].line.error(f"the first column has no name or lacks a value, and {_MAY_BE_INDEX}")
    notes = [] if headers or options.header is False else _doubt_first_row(rows, len(labels))
    last_line = above[-1].line.number if above else 0
    names = [name.strip("'") for name in headers[0]] if headers else []
    has_words = bool(index) and is_spaced and not (headers or from_r)
    return Heading(last_line, rows[0].line, width, names, bool(index and labels), labels, notes, has_words)


def _word2vec(table: list[_Row], options: FileOptions) -> Heading | None:
    """The heading, if the first line counts words and dimensions, and a word starts each row."""
    sizes, rows = _WORD2VEC_SIZES.fullmatch(table[0].line.text), table[1:]
    if not (sizes and rows) or False in (options.header, options.index_column):
        return None
    width, has_numerals = int(sizes[2]) + 1, any(row.shape[0] == NUMERAL for row in rows)
    # With one dimension, line 1 is as wide as a row, so it takes more to tell it from one.
    if len(rows[0].cells) != width or (width == 2 and has_numerals and not options.index_column):
        return None
    return Heading(table[0].line.number, rows[0].line, width, [], True, {0}, [], True, int(sizes[1]))


def _row(line: Line, cells: list[str]) -> _Row:
    """The middle of a very long line is not looked at. It counts as numbers if its start has any."""
    start, end = ("".join(map(kind, part)) for part in (cells[:_END_CELLS], cells[_END_CELLS:][-_END_CELLS:]))
    return _Row(line, cells, start.ljust(len(cells) - len(end), NUMERAL if NUMERAL in start else WORD) + end)


def _is_row(row: _Row, table: list[_Row], width: int, options: FileOptions) -> bool:
    """True if the data starts here. A row with a bad cell must not pass for a title, or it would vanish."""
    shape, full, position = row.shape, len(row.shape) == width, table.index(row)
    rows = [other.shape for other in table if NUMERAL in other.shape and not _is_caption(other, width)]
    if NUMERAL in shape:
        labelled = options.index_column or any(other[0] == WORD for other in rows)
        return labelled or not _is_caption(row, width) or shape.count(NUMERAL) >= width
    named = any(len(other.shape) == width and EMPTY not in other.shape[1:] for other in table[:position])
    if named and WORD in "".join(rows[-1:]) and row.cells[0][:1] not in '"':  # labels, perhaps without values
        return not full or bool(shape.strip(WORD + QUANTITY))
    if not shape[full and width > 1 :].strip(MISSING + EMPTY):
        return True
    below = "".join(other.shape for other in table[position + 1 :][:1])
    mistyped = all(map(_MISTYPED.fullmatch, row.cells)) and (width == 1 or "." in "".join(row.cells))
    # "1st,2nd" may be a header, but not a lone "5%", or a line above another like it.
    quantities = WORD not in shape and (width == 1 or QUANTITY in below)
    return full and ((mistyped and below != WORD * width) or quantities or options.header is False)


def _is_caption(row: _Row, width: int) -> bool:
    """A line such as `Rows:,3` or `Results of run 3`."""
    return row.shape[0] == WORD and (len(row.shape) != width or row.cells[0][-1] in ":=")


def _heads_row_names(short: _Row, rows: list[_Row], index: bool | None) -> bool:
    """True if a line one name short is a header over row names, as R writes it, and not a title."""
    firsts, several, unspaced = [row.cells[0] for row in rows], short.cells[1:], " " not in short.line.text
    ids = all(map(str.isdigit, firsts)) and len(set(firsts)) == len(firsts)
    plain_names = (several and unspaced) or re.fullmatch(r"(V\d+)+", "".join(short.cells))
    quoted_or_words = _ROW_NAME.fullmatch(rows[0].line.text) or _mostly_words("".join(map(kind, firsts)))
    if index or quoted_or_words or (ids and plain_names):
        return True
    counts = ids and firsts[:2] in (["0", "1"], ["1", "2"]) and " " not in short.cells[0]
    if (doubt := counts or (several and (ids or unspaced))) and index is None:
        raise short.line.error(f"this line is one name short, so the first column {_MAY_BE_INDEX}")
    return bool(doubt)


def _doubt_first_row(rows: list[_Row], labels: int) -> list[str]:
    """Refuse column numbers or years above decimals, and whole numbers in quotes above bare ones."""
    line, (first, *others) = rows[0].line, [row.cells[labels:] for row in rows]
    if not others or not first or not all(map(str.isdigit, first)):
        return []
    start = int(first[0]) if first[1:] and re.fullmatch(r"(19|20)[0-9][0-9]", first[0]) else 0
    counts = all(cell == str(number) for number, cell in enumerate(first, start))
    decimals = (not any(map(_is_whole, column)) for column in zip(*others, strict=False))
    quoted = line.text.count('"') >= 2 * len(first) and rows[1].line.text.count('"') <= 2 * labels
    if quoted or (counts and (any if others[1:] else all)(decimals)):
        raise line.error("this could be data, or a header of column numbers; set `header` to true or false")
    note = f"read line {line.number} as data, though 0, 1, 2, ... could be column numbers"
    return [note] if counts and not start else []


def _mostly_words(kinds: str, more: int = 0) -> bool:
    return 2 * (kinds.count(WORD) + more) > len(kinds) - kinds.count(EMPTY)


def _is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdigit()
