"""word2vec's text: the numbers of words and of dimensions, and then a table whose rows start with a word."""

import re

from tilemul._contract.file_options import FileOptions
from tilemul_workers._files.dialect import Dialect
from tilemul_workers._files.heading import NUMERAL, Heading, kind
from tilemul_workers._files.text import Line

_SIZES = re.compile(r"\s*([0-9]{1,18})\s+([1-9][0-9]{0,17})\s*")


def find_heading(sample: list[Line], dialect: Dialect, options: FileOptions) -> Heading | None:
    """The heading, if these are the first lines of such a file."""
    sizes, rows = _SIZES.fullmatch(sample[0].text), sample[1:]
    if not sizes or not rows or False in (options.header, options.index_column):
        return None
    width = len(dialect.cells(rows[0].text))
    words = [kind(dialect.cells(row.text, 1)[0]) != NUMERAL for row in rows]
    # With one dimension, line 1 is as wide as a row, so it takes more to tell it from one.
    if width != int(sizes[2]) + 1 or not (options.index_column or (any if width > 2 else all)(words)):
        return None
    return Heading(sample[0].number, rows[0], width, [], True, {0}, ["skipped column 1: labels"])


def check_count(first: Line, rows: int) -> None:
    if rows != (declared := int(first.text.split()[0])):
        raise first.error(f"the word2vec file declares {declared:,} words, and has {rows:,}")
