"""Refuses text that would pass for a table of numbers, but means another matrix."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from tilemul_workers._files.columns import Rows
from tilemul_workers._files.text import Line, Text

_OCTAVE_TYPE = re.compile(r"^[#%] (?:type: [\w ]*(?:matrix|scalar|range|string|bool)|ndims: \d+)$")
_OCTAVE_TABLE = re.compile(r". type: (global )?((float )?matrix|\w* ?scalar|bool)")
_VECTOR = re.compile(r'(^|[,;|\t]) *"?(c\(|(\w+\()?[\[{]+) *(np\.\w+\()?-?\d[-+\d.e]*+\)?([,; ]+-?\w|]"?$)')


def refuse(text: Text, sample: list[Line], *, knows_delimiter: bool) -> None:
    """Refuses Octave's forms but for one plain matrix, and a column that would pass for text, or for two."""
    lines = (line for block in text.blocks() if " type: " in block.text for line in block.lines())
    for count, line in enumerate(line for line in lines if _OCTAVE_TYPE.match(line.text)):
        if count or not _OCTAVE_TABLE.fullmatch(line.text):
            cause = "of Octave's own format only one plain matrix can be read"
            raise line.error(f"{cause}; save it with dlmwrite('x.csv', full(x), 'precision', 17)")
    for line in sample[1:]:
        if (vector := _VECTOR.search(line.text[: 1 << 20])) and not re.fullmatch(
            r"\S+( [-+.\de]+)+ ?", line.text
        ):
            before = re.split(r"[,;|\t]", re.sub(r'"[^"]*"', "", line.text[: vector.end(1)]))
            name = "".join(re.split(r"[,;|\t]", sample[0].text)[len(before) - 1 :][:1]).strip('"')[:40]
            raise line.error(f"the column {name!r} holds vectors; save as Parquet, or with one number a cell")
    # One name above a column with decimal commas shows it, and so does 1,05.
    rows = list(itertools.dropwhile(lambda line: not re.match(r"-?\d+,", line.text), sample))
    above = next((line.text for line in sample if rows and line.number == rows[0].number - 1), "")
    odd = [line for line in rows if re.search(r",0\d", line.text)] or rows * (len(above.split()) == 1)
    if odd and not (knows_delimiter or "," in above) and all(re.fullmatch(r"-?\d+,\d+", x) for _, x in rows):
        raise odd[0].error(f"{odd[0].text[:40]!r} could be one number or two; set `delimiter` to ';' or ','")


def refuse_entries(batches: Iterable[Rows], first_row: Line) -> Iterator[Rows]:
    """Passes rows on, unless the first counts and bounds the rest, as Matrix Market's without a banner."""
    first, count, are_bounded = np.zeros(3), 0, True
    for rows in batches:
        first, at = first if count else rows.vectors[0], rows.vectors[:, :2].astype(float)
        are_bounded = are_bounded and bool(((at >= 1) & (at <= first[:2]) & (at == at.round())).all())
        count += len(at)
        yield rows
    if are_bounded and 0 < first[2] == count - 1:
        raise first_row.error(
            "this line counts and bounds the others, as in Matrix Market; put the banner `%%MatrixMarket "
            "matrix coordinate real general` above it, or set `header` to false to read a table"
        )
