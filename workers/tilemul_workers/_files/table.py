"""CSV, TSV, GloVe and other tables in text. Memory does not grow with the number of rows."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tilemul._contract.errors import BadFileError
from tilemul._contract.raw import Buffer
from tilemul_workers._files import lookalikes
from tilemul_workers._files.columns import ID_NAME, LABELS, Rows, choose
from tilemul_workers._files.conversion import exact_vector
from tilemul_workers._files.dialect import Dialect, find_decimal, find_delimiter, is_number, typed_label
from tilemul_workers._files.heading import MISSING, NUMERAL, SPREADSHEET_ERROR, WORD, find_heading, kind
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import INNER_BREAK, Line, Skipped, Text

_NO_ROW = re.compile(
    r'(?P<no_values>(?: *+(?:"")?+ *+[,;|\t])++ *+(?:"")?+ *+$)|(?P<blank>\s*+$)|(?P<a_code_fence>\s*+```)'
    rf"|(?P<a_comment>\s*+(?!{SPREADSHEET_ERROR})(?:#|%|//))"
)
_SEPARATOR_LINE = re.compile(r'"?sep=([\t;|, ])"?[,;\t]*', re.IGNORECASE)  # tells Excel the delimiter
_MAYBE_DECIMAL_COMMA = {",": r'"[^",\n]*\d,\d', ";": "[.,]"}  # by delimiter; with others, any comma
_TOTAL = re.compile(r"((grand |sub)?totals?|sum):?", re.IGNORECASE)
_SAMPLE_LINES, _FEWEST_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 5, 1 << 16


def read(buffer: Buffer, reading: Reading) -> Iterator[Rows]:
    heading = (table := _Table(Text(buffer, reading), reading)).heading
    is_bare = heading.width == 3 and not (heading.names or heading.labels) and reading.options.header is None
    may_be_entries = is_bare and table.dialect.delimiter.isspace()
    return lookalikes.refuse_entries(table.read(), heading.first_row) if may_be_entries else table.read()


def _sample(lines: Iterable[Line]) -> list[Line]:
    """Takes enough lines to see past the heading, but few where they are long."""
    sample: list[Line] = []
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if len(sample) >= _FEWEST_SAMPLE_LINES and sum(len(text) for _, text in sample) > _SAMPLE_CHARACTERS:
            break
    return sample


class _Table:
    """A table's rows. PyArrow parses each block that it can; the others go a line, or a cell, at a time."""

    def __init__(self, text: Text, reading: Reading) -> None:
        self._text, self._reading, options = text, reading, reading.options
        sample = _sample(line for line in text.lines(of_table=True) if not _NO_ROW.match(line.text))
        if options.index_column and len(sample) < 2:  # every label may start as a comment does
            sample = _sample(line for line in text.lines(of_table=True) if line.text.strip())
        if not sample:
            raise BadFileError("the file holds no numbers: it is empty but for blank lines and comments")
        declared = _SEPARATOR_LINE.fullmatch(sample[0].text)
        lookalikes.refuse(text, sample, knows_delimiter=bool(options.delimiter or declared))
        delimiter = options.delimiter or (declared[1] if declared else find_delimiter(sample))
        self.heading = heading = find_heading(sample, Dialect(delimiter), options)
        self.dialect = Dialect(delimiter, quotes=not heading.has_words)
        index, kinds = 0 if heading.indexed else None, dict.fromkeys(heading.labels, LABELS)
        self._roles = roles = choose(heading.names or [""] * heading.width, kinds, reading, index)
        if not roles.names:
            raise BadFileError("the table has no vectors; save rows of text alone as JSON Lines or Parquet")
        # A column that passed for text by its first cells may yet be data, unless something else tells.
        known = {n for n, x in enumerate(heading.names) if x in reading.named or ID_NAME.fullmatch(x)}
        self._doubted = set() if options.tensor else heading.labels - {index, *known}
        rows = (self.dialect.cells(row.text, heading.width) for row in sample if row >= heading.first_row)
        self._has_text_ids = any(typed_label(x) is x for row in rows for x in row[roles.ids or 0 :][:1])
        mark, assumed = (options.decimal, []) if options.decimal else find_decimal(self._cells(), delimiter)
        self.dialect, self._skipped = self.dialect._replace(decimal=mark), Skipped()
        self._gap: Line | None = None  # an empty row, which no other row may follow
        reading.notes.extend(heading.notes + assumed)

    def read(self) -> Iterator[Rows]:
        heading, roles, last, count = self.heading, self._roles, self.heading.first_row, 0
        numeric = np.delete(np.arange(heading.width), list(roles.others))
        kept = {n for n in (roles.ids, *roles.metadata, *self._doubted) if n is not None}
        for block in self._text.table_blocks():
            texts = block.text.split("\n")
            filled, plain = list(filter(None, texts)), block.number > heading.last_line and not self._gap
            plain = plain and INNER_BREAK not in block.text
            if plain and (found := self.dialect.parse(filled, heading.width, numeric, kept)):
                lines = [Line(block.number + block.text.rstrip("\n").count("\n"), filled[-1])]
                if len(filled) < len(texts):
                    self._skipped.add("blank", [n for n, text in enumerate(texts, block.number) if not text])
            elif lines := list(self._rows(block.lines())):
                found = self.dialect.parse([line.text for line in lines], heading.width, numeric, kept)
            else:
                continue
            doubted = (x for n in self._doubted if found for x in found[1][n] if not x[:1].isalpha())
            if not found or NUMERAL in map(kind, doubted):
                lines = [line for line in block.lines() if not self._why_skipped(line)]
                rows = [self.dialect.cells(line.text, heading.width) for line in lines]
                numbers = [n for line, row in zip(lines, rows, strict=True) for n in self._numbers(line, row)]
                found = exact_vector(numbers).reshape(len(rows), -1), {n: [r[n] for r in rows] for n in kept}
            (vectors, cells), last, count = found, lines[-1], count + len(found[0])
            given = [x.replace(INNER_BREAK, "\n") for x in cells[roles.ids]] if roles.ids is not None else []
            ids = [(x if self._has_text_ids else typed_label(x)) if x else None for x in given]
            fields = [[(heading.names[n], self._value(n, x, last)) for x in cells[n]] for n in roles.metadata]
            metadata = [{name: x for name, x in row if x != ""} for row in zip(*fields, strict=True)]
            yield Rows(vectors, ids or None, metadata or None, False, roles.names)
        if heading.rows not in (None, count):
            cause = f"the word2vec file declares {heading.rows:,} words, and has {count:,}"
            raise Line(heading.last_line, "").error(cause)
        may_be_totals = roles.others and not (heading.rows or self._reading.options.index_column)
        if may_be_totals and any(map(_TOTAL.fullmatch, self.dialect.cells(last.text))):
            raise last.error("this row seems to hold totals; delete it, or set `index_column` if it is data")
        self._reading.notes[:0] = self._skipped.notes()

    def _value(self, column: int, cell: str, line: Line) -> Any:
        """A cell as metadata. Empty text stands for a missing value."""
        if column in self.heading.labels or INNER_BREAK in cell:
            return cell.replace(INNER_BREAK, "\n")
        if re.fullmatch(r"-?[0-9]+", cell):
            return typed_label(cell)
        if kind(cell) == MISSING:
            return {"true": True, "false": False}.get(cell.lower(), "")
        return cell if (number := self.dialect.number(cell, line)) is None else number

    def _cells(self) -> Iterator[tuple[Line, int, str]]:
        """The cells of data: only the first few, if the file has nothing that could be a decimal comma."""
        comma, heading = _MAYBE_DECIMAL_COMMA.get(self.dialect.delimiter, ","), self.heading
        found = any(re.search(comma, block.text) for block in self._text.blocks(after=heading.last_line))
        rows = itertools.filterfalse(self._why_skipped, self._text.lines(of_table=True))
        cells = ((row, n, cell) for row in rows for n, cell in enumerate(self.dialect.cells(row.text)))
        return itertools.islice((c for c in cells if c[1] not in self._roles.others), None if found else 1000)

    def _rows(self, lines: Iterable[Line]) -> Iterator[Line]:
        heading = self.heading
        for line in lines:
            if reason := self._why_skipped(line):
                self._skipped.add(reason.replace("_", " "), [line.number])
                # Spreadsheets leave empty rows around a table. Within one, pandas means a row of NaN.
                within = line.number > (heading.last_line if heading.names[1:] else heading.first_row.number)
                self._gap = self._gap or (line if within and reason == "no_values" else None)
            elif self._gap:
                raise self._gap.error("every cell is empty; delete the row, or write 0 or NaN in it")
            else:
                yield line

    def _why_skipped(self, line: Line) -> str | None:
        heading, reason = self.heading, (match := _NO_ROW.match(line.text)) and match.lastgroup
        if reason and line.text.isspace() and (self.dialect.delimiter != "\t" or heading.width == 1):
            return "blank"
        if line.number <= heading.last_line:
            return reason or "a title or header"
        if reason in ("a_comment", "a_code_fence") and 0 in self._roles.others:  # `##ing` may be a label
            values = [kind(cell) != WORD for cell in self.dialect.cells(line.text, heading.width)[1:]]
            return None if any(values) and (all(values) or len(values) == heading.width - 1) else reason
        return reason

    def _numbers(self, line: Line, cells: list[str]) -> Iterator[float]:
        heading = self.heading
        if_header = ", or set `header` to true" * (line == heading.first_row and not heading.names)
        if len(cells) != heading.width:
            cause = f"the table is ragged: this row has {len(cells)} cells, and others {heading.width}"
            raise line.error(f"{cause}; mend it, or set `delimiter`{if_header}")
        for column, cell in enumerate(cells):
            self._reading.check_wanted()
            if column not in self._roles.others:
                if (value := self.dialect.number(cell, line)) is not None:
                    yield value
                    continue
                cause = f"does not fit the decimal mark {self.dialect.decimal!r}" if is_number(cell) else ""
                cause = f"{cell[:40]!r} {cause or 'is not a number'}" if cell else "the cell is empty"
            elif column and cell[:1] == '"' and cell.count('"') % 2:
                cause = "a quote is left open"
            elif column in self._doubted and kind(cell) == NUMERAL:
                cause = "a number stands in a column of text"
            else:
                continue
            if_index = ", or set `index_column` to true" * (column == 0 and heading.width > 1)
            raise line.error(f"{cause}; {'mend it' if cell else 'write NaN'}{if_header}{if_index}", column)
