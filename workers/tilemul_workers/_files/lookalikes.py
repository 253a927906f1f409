"""Refuses text that would pass for a table of numbers, but means another matrix."""

import itertools
import re

from tilemul._contract.dtypes import Array
from tilemul_workers._files.text import Line, Text

_OCTAVE_TYPE = re.compile(r"^[#%] (?:type: [\w ]*(?:matrix|scalar|range|string|bool)|ndims: \d+)$")
_OCTAVE_TABLE = re.compile(r". type: (global )?((float )?matrix|\w* ?scalar|bool)")
_VECTOR = re.compile(r'(^|[,;|\t]) *"?(\w+\(|c)?[\[({]+ *(np\.\w+\()?-?\d[-+\d.e]*+\)?([,; ]+-?\w|]"?$)')


def refuse_octave(text: Text) -> None:
    """Refuses a file of Octave's `save`, unless its comments say that it is one plain matrix."""
    lines = (line for block in text.blocks() if " type: " in block.text for line in block.lines())
    for count, line in enumerate(line for line in lines if _OCTAVE_TYPE.match(line.text)):
        if count or not _OCTAVE_TABLE.fullmatch(line.text):
            cause = "of Octave's own format only one plain matrix can be read"
            raise line.error(f"{cause}; save it with dlmwrite('x.csv', full(x), 'precision', 17)")


def refuse_vectors(sample: list[Line]) -> None:
    """Refuses a column with a vector in each cell, which would pass for text."""
    for line in sample[1:]:
        if vector := _VECTOR.search(line.text[: 1 << 20]):
            before = re.split(r"[,;|\t]", re.sub(r'"[^"]*"', "", line.text[: vector.end(1)]))
            name = "".join(re.split(r"[,;|\t]", sample[0].text)[len(before) - 1 :][:1]).strip('"')[:40]
            raise line.error(f"the column {name!r} holds vectors; save as Parquet, or with one number a cell")


def refuse_split_numbers(sample: list[Line]) -> None:
    """Refuses a column with decimal commas that looks like two. One name above it, or 1,05, shows it."""
    rows = list(itertools.dropwhile(lambda line: not re.match(r"-?\d+,", line.text), sample))
    above = next((line.text for line in sample if rows and line.number == rows[0].number - 1), "")
    odd = [line for line in rows if re.search(r",0\d", line.text)] or rows * (len(above.split()) == 1)
    if odd and "," not in above and all(re.fullmatch(r"-?\d+,\d+", line.text) for line in rows):
        raise odd[0].error(f"{odd[0].text[:40]!r} could be one number or two; set `delimiter` to ';' or ','")


def refuse_entries(data: Array, first_row: Line) -> None:
    """Refuses Matrix Market without its banner, whose first row counts the others and bounds them."""
    counts, at = data.shape[1] == 3 and 0 < data[0, 2] == len(data) - 1, data[:, :2]
    if counts and ((at >= 1) & (at <= at[0]) & (at == at.round())).all():
        raise first_row.error(
            "this line counts and bounds the others, as in Matrix Market; put the banner `%%MatrixMarket "
            "matrix coordinate real general` above it, or set `header` to false to read a table"
        )
