"""CSV, TSV, GloVe and other tables of numbers. Memory does not grow with the number of rows."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tilemul._contract.errors import BadFileError
from tilemul._contract.json_arrays import LargeNumber
from tilemul._contract.raw import Buffer
from tilemul_workers._files import lookalikes, word2vec
from tilemul_workers._files.dialect import Dialect, find_decimal, find_delimiter, is_number
from tilemul_workers._files.heading import NUMERAL, SPREADSHEET_ERROR, TEXT, WORD, Heading, find_heading, kind
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import Line, Skipped, Text
from tilemul_workers._operands.operand import Operand

_NO_ROW = re.compile(
    r'(?P<no_values>(?: *+(?:"")?+ *+[,;|\t])++ *+(?:"")?+ *+$)|(?P<blank>\s*+$)|(?P<a_code_fence>\s*+```)'
    rf"|(?P<a_comment>\s*+(?!{SPREADSHEET_ERROR})(?:#|%|//))"
)
_SEPARATOR_LINE = re.compile(r'"?sep=([\t;|, ])"?[,;\t]*', re.IGNORECASE)  # tells Excel the delimiter
_MAYBE_DECIMAL_COMMA = {",": r'"[^",\n]*\d,\d', ";": "[.,]"}  # by delimiter; with others, any comma
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?", re.IGNORECASE)
_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 5, 1 << 16
_OBJECT_BYTES = 48  # a pointer, a Python float, and the float64 that it came from


def read(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    text, options = Text(buffer, check_wanted=reading.check_wanted), reading.options
    lookalikes.refuse_octave(text)
    sample = _sample(line for line in text.lines() if not _NO_ROW.match(line.text))
    if options.index_column and len(sample) < 2:  # every label may start as a comment does
        sample = _sample(line for line in text.lines() if line.text.strip())
    if not sample:
        raise BadFileError("the file holds no numbers: it is empty but for blank lines and comments")
    lookalikes.refuse_vectors(sample)
    declared = _SEPARATOR_LINE.fullmatch(sample[0].text)
    dialect = Dialect(options.delimiter or (declared[1] if declared else find_delimiter(sample)))
    if not options.delimiter and not declared:
        lookalikes.refuse_split_numbers(sample)
    words = word2vec.find_heading(sample, dialect, options)
    heading = words or find_heading(sample, dialect, options)

    body = _Body(text, dialect, heading, reading)
    values = reading.collect(body.values(), "the table")
    data = np.frombuffer(values, np.float64).reshape(-1, heading.width - len(heading.labels))
    totals = heading.labels and any(map(_TOTAL.fullmatch, dialect.cells(body.last.text)))
    if words:
        word2vec.check_count(sample[0], len(data))
    elif totals and not options.index_column:
        raise body.last.error("this row seems to hold totals; delete it, or set `index_column` if it is data")
    elif not (heading.names or heading.labels) and options.header is None and dialect.delimiter.isspace():
        lookalikes.refuse_entries(data, heading.first_row)
    if body.large:
        data = data.astype(object)
        data.put(list(body.large), np.array(list(body.large.values()), object))
    return Operand(data, typed=False, notes=body.skipped.notes() + heading.notes + body.assumed)


def _sample(lines: Iterable[Line]) -> list[Line]:
    """Takes enough lines to see past the heading, but few where they are long."""
    sample: list[Line] = []
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if len(sample) >= _FEWEST_SAMPLE_LINES and sum(len(text) for _, text in sample) > _SAMPLE_CHARACTERS:
            break
    return sample


class _Body:
    """A table's rows. NumPy parses each block that it can; the others go a line, or a cell, at a time."""

    def __init__(self, text: Text, dialect: Dialect, heading: Heading, reading: Reading) -> None:
        self._text, self._dialect, self._heading, self._reading = text, dialect, heading, reading
        self._gap: Line | None = None  # an empty row, which no other row may follow
        self.skipped, self.last = Skipped(), heading.first_row
        self.large: dict[int, LargeNumber] = {}  # by flat position: those whose digits float64 would lose
        stated = reading.options.decimal
        decimal, self.assumed = (stated, []) if stated else find_decimal(self._cells(), dialect.delimiter)
        self._dialect = Dialect(dialect.delimiter, decimal)

    def values(self) -> Iterator[bytes]:
        """The rows as float64, a block at a time."""
        heading, parse, done = self._heading, self._dialect.parse, 0
        # NumPy's converters: any label will do for an index, but a numeral in a column of text is an error.
        labels: dict[int, Any] = dict.fromkeys(heading.labels, lambda cell: TEXT.index(kind(cell.strip())))
        labels |= {0: len} if heading.indexed else {}
        for block in self._text.blocks():
            texts = block.text.split("\n")
            filled, plain = list(filter(None, texts)), block.first > heading.last_line and not self._gap
            if plain and (rows := parse(filled, heading.width, labels)) is not None:
                lines = [Line(block.first + block.text.rstrip("\n").count("\n"), filled[-1])]
                if len(filled) < len(texts):
                    self.skipped.add("blank", [n for n, text in enumerate(texts, block.first) if not text])
            else:
                lines = list(self._rows(block.lines()))
                rows = parse([line.text for line in lines], heading.width, labels)
            if rows is None:
                values = np.array(numbers := [n for line in lines for n in self._numbers(line)], np.float64)
                large = ((at, n) for at, n in enumerate(numbers, done) if isinstance(n, LargeNumber))
                self.large |= {position: number for position, number in large if abs(number) <= 2**64}
            else:
                values = np.delete(rows, list(labels), 1)
            done, self.last = done + values.size, lines[-1] if lines else self.last
            objects = done + 8 * len(self.large) if self.large else 0
            self._reading.admit_in_memory(objects * _OBJECT_BYTES, "a table with numbers beyond 2**53")
            yield values.tobytes()

    def _cells(self) -> Iterator[tuple[Line, int, str]]:
        """The cells of data: only the first few, if the file has nothing that could be a decimal comma."""
        comma, heading = _MAYBE_DECIMAL_COMMA.get(self._dialect.delimiter, ","), self._heading
        found = any(re.search(comma, block.text) for block in self._text.blocks(after=heading.last_line))
        rows = itertools.filterfalse(self._why_skipped, self._text.lines())
        cells = ((row, n, cell) for row in rows for n, cell in enumerate(self._dialect.cells(row.text)))
        return itertools.islice((c for c in cells if c[1] not in heading.labels), None if found else 1000)

    def _rows(self, lines: Iterable[Line]) -> Iterator[Line]:
        heading = self._heading
        for line in lines:
            if reason := self._why_skipped(line):
                self.skipped.add(reason.replace("_", " "), [line.number])
                # Spreadsheets leave empty rows around a table. Within one, pandas means a row of NaN.
                within = line.number > (heading.last_line if heading.names[1:] else heading.first_row.number)
                self._gap = self._gap or (line if within and reason == "no_values" else None)
            elif self._gap:
                raise self._gap.error("every cell is empty; delete the row, or write 0 or NaN in it")
            else:
                yield line

    def _why_skipped(self, line: Line) -> str | None:
        heading, reason = self._heading, (match := _NO_ROW.match(line.text)) and match.lastgroup
        if reason and line.text.isspace() and (self._dialect.delimiter != "\t" or heading.width == 1):
            return "blank"
        if line.number <= heading.last_line:
            return reason or "a title or header"
        if reason in ("a_comment", "a_code_fence") and 0 in heading.labels:  # `##ing` may be a label
            values = [kind(cell) != WORD for cell in self._dialect.cells(line.text, heading.width)[1:]]
            return None if any(values) and (all(values) or len(values) == heading.width - 1) else reason
        return reason

    def _numbers(self, line: Line) -> Iterator[float]:
        heading, cells = self._heading, self._dialect.cells(line.text, self._heading.width)
        if_header = ", or set `header` to true" * (line == heading.first_row and not heading.names)
        if len(cells) != heading.width:
            cause = f"the table is ragged: this row has {len(cells)} cells, and others {heading.width}"
            raise line.error(f"{cause}; mend it, or set `delimiter`{if_header}")
        for column, cell in enumerate(cells):
            self._reading.check_wanted()
            if column not in heading.labels:
                if (value := self._dialect.number(cell, line)) is not None:
                    yield value
                    continue
                cause = f"does not fit the decimal mark {self._dialect.decimal!r}" if is_number(cell) else ""
                cause = f"{cell[:40]!r} {cause or 'is not a number'}" if cell else "the cell is empty"
            elif column and cell[:1] == '"' and cell.count('"') % 2:
                cause = "a quote is left open, and a cell cannot go on in the next line"
            elif kind(cell) == NUMERAL and (column or not heading.indexed):
                cause = "a number stands in a column of text"
            else:
                continue
            if_index = ", or set `index_column` to true" * (column == 0 and heading.width > 1)
            raise line.error(f"{cause}; {'mend it' if cell else 'write NaN'}{if_header}{if_index}", column)
