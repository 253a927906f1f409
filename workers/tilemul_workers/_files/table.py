"""CSV, TSV and other tables of numbers. Memory does not grow with the number of rows."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError
from tilemul._contract.wire.json_arrays import LargeNumber
from tilemul._contract.wire.raw import Buffer, blocks
from tilemul_workers._files.dialect import (
    SPACES,
    Dialect,
    decimal_marks,
    find_decimal,
    find_delimiter,
    is_numeral,
    trimmed,
)
from tilemul_workers._files.heading import SPREADSHEET_ERROR, Heading, find_heading
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import Batch, Line, Skipped, Text, batched, content, number, plain_rows
from tilemul_workers._product.request import Operand

_COMMENT = re.compile(rf"(?!{SPREADSHEET_ERROR})(#|%|//)")
_EMPTY_ROW = re.compile(r'(?: *+(?:"")?+ *+[,;|\t])++ *+(?:"")?+ *+')
_SEPARATOR_LINE = re.compile(r'"?sep=([\t;|, ])"?[,;\t]*', re.IGNORECASE)  # tells Excel the delimiter
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_SAMPLE_LINES = 100
_FEWEST_SAMPLE_LINES = 5
_SAMPLE_CHARACTERS = 1 << 16
_OBJECT_BYTES = 48  # a pointer, a Python float, and the float64 that it came from
_WRITTEN_CELLS = 1 << 16


def read(buffer: Buffer, request: Reading) -> Operand:
    request.expect_no_name()
    text, skipped = Text(buffer), Skipped()
    sample = _sample(_rows(text))
    if not sample:
        raise BadFileError("the file holds no numbers: it is empty but for blank lines and comments")
    declared = _SEPARATOR_LINE.fullmatch(sample[0].text)
    delimiter = declared[1] if declared else find_delimiter(sample)
    heading = find_heading(sample, Dialect(delimiter))
    dialect, assumed = find_decimal(itertools.islice(_rows(text), heading.lines, None), delimiter)

    lines = _data_rows(text, heading, delimiter, skipped)
    large: dict[tuple[int, int], LargeNumber] = {}
    values = request.collect(_values(lines, dialect, heading, large, request), "the table")
    data = np.frombuffer(values, np.float64).reshape(-1, heading.width - len(heading.labels))
    if large:
        request.admit_in_memory(data.size * _OBJECT_BYTES, "a table with numbers beyond 2**53")
        data = data.astype(object)
        for position, value in large.items():
            data[position] = value
    return Operand(data, typed=False, notes=skipped.notes() + heading.notes + assumed)


def write(file: IO[bytes], array: Array, delimiter: str) -> None:
    """One line a row, with digits enough to read each value back exactly as float64 or an integer."""
    rows = array.reshape(-1, 1) if array.ndim < 2 else array
    for block in blocks(rows.shape[:1], max(1, _WRITTEN_CELLS // rows.shape[1])):
        part = rows[block].astype(np.uint8) if rows.dtype.kind == "b" else rows[block]
        file.write("".join(delimiter.join(map(repr, row)) + "\n" for row in part.tolist()).encode())


def _rows(text: Text) -> Iterator[Line]:
    return (
        line for line in content(text.lines(), _COMMENT, Skipped()) if not _EMPTY_ROW.fullmatch(line.text)
    )


def _data_rows(text: Text, heading: Heading, delimiter: str, skipped: Skipped) -> Iterator[Line]:
    seen, gap, last = 0, None, None
    for line in content(text.lines(), _COMMENT, skipped, keep_tabs=delimiter == "\t" and heading.width > 1):
        if not line.text.strip() or _EMPTY_ROW.fullmatch(line.text):
            skipped.add("no values", line)
            # Spreadsheets leave such rows around a table. Within one, pandas means a row of NaN.
            gap = gap or (line if seen >= max(1, heading.lines) else None)
        elif (seen := seen + 1) <= heading.lines:
            skipped.add("a title or header", line)
        elif gap and (seen > heading.lines + 1 or heading.names_columns):
            raise gap.error("every cell is empty; delete the row, or write 0 or NaN, whichever is meant")
        else:
            gap, last = None, line
            yield line
    if last and heading.labels and any(map(_TOTAL.fullmatch, Dialect(delimiter).cells(last))):
        raise last.error("this row seems to hold totals; delete it, or label it otherwise if it is data")


def _sample(lines: Iterable[Line]) -> list[Line]:
    """Enough lines to see past the heading, but few where they are long."""
    sample: list[Line] = []
    characters = 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        characters += len(line.text)
        if characters > _SAMPLE_CHARACTERS and len(sample) >= _FEWEST_SAMPLE_LINES:
            break
    return sample


def _values(
    lines: Iterable[Line],
    dialect: Dialect,
    heading: Heading,
    large: dict[tuple[int, int], LargeNumber],
    request: Reading,
) -> Iterator[bytes]:
    """The rows as float64. Numbers whose digits that would lose are also put in `large`."""
    done = 0
    for batch in batched(lines):
        rows = None if heading.labels else _plain(batch, dialect, heading.width)
        if rows is None:
            numbers = [_row(line, dialect, heading) for line in batch]
            rows = np.array(numbers, np.float64)
            for row, cells in enumerate(numbers, done):
                for column, value in enumerate(cells):
                    if isinstance(value, LargeNumber) and abs(value) <= 2**64:
                        large[row, column] = value
            request.admit_in_memory(len(large) * 8 * _OBJECT_BYTES, "a table with numbers beyond 2**53")
        done += len(batch)
        yield rows.tobytes()


def _plain(batch: Batch, dialect: Dialect, width: int) -> Array | None:
    texts = [text.rstrip(dialect.delimiter + " ") for text in batch.texts]
    if dialect.decimal == ",":
        if dialect.delimiter == "," or any("." in text for text in texts):
            return None
        texts = [text.replace(",", ".") for text in texts]
    return plain_rows(texts, width, None if dialect.delimiter == SPACES else dialect.delimiter)


def _row(line: Line, dialect: Dialect, heading: Heading) -> list[float]:
    cells, width = dialect.cells(line), heading.width
    if len(cells) < width or len(trimmed(cells)) > width:
        raise line.error(f"the table is ragged: this row has {len(trimmed(cells))} cells, and others {width}")
    values = []
    for column, cell in enumerate(cells[:width]):
        if column in heading.labels:
            if is_numeral(cell):
                raise line.error("a number stands in a column of text", column)
        elif (value := number(dialect.with_point(cell), line)) is None:
            raise line.error(_fault(cell, dialect), column)
        else:
            values.append(value)
    return values


def _fault(cell: str, dialect: Dialect) -> str:
    if not cell:
        return "the cell is empty; write 0 or NaN, whichever is meant"
    if decimal_marks(cell):
        return f"{cell[:40]!r} does not fit the decimal mark {dialect.decimal!r} of the rest of the file"
    return f"{cell[:40]!r} is not a number; remove labels, and write plain numbers or NaN"
