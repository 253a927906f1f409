"""A JSON file: one matrix, or an object of matrices by name."""

import re

from tilemul._contract.errors import TooLargeError
from tilemul._contract.wire import json_arrays
from tilemul._contract.wire.raw import Buffer
from tilemul_workers._files.json_values import from_json
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import Skipped, Text, content
from tilemul_workers._product.request import Operand

_COMMENT = re.compile("//|#")
_OPENING = re.compile(r'\s*(\{|\[\s*([-\d\[\]{"]|NaN|Infinity|true|false|null|$))')  # not "[m],[kg]"
_PANDAS_LABELS = ("columns", "index")


def recognises(text: Text) -> bool:
    first = next(content(text.lines(), _COMMENT, Skipped()), None)
    return first is not None and bool(_OPENING.match(first.text))


def read(buffer: Buffer, reading: Reading) -> Operand:
    if len(buffer) > reading.max_json_bytes:
        raise TooLargeError(
            f"the JSON file has {len(buffer):,} bytes; the limit is {reading.max_json_bytes:,}. "
            "Send it as .npy or CSV"
        )
    skipped, pieces, previous = Skipped(), [], 1
    for line in content(Text(buffer, longest_line=len(buffer)).lines(), _COMMENT, skipped):
        pieces.append("\n" * (line.number - previous) + line.text)  # so that an error names the right line
        previous = line.number
    value = json_arrays.loads("".join(pieces), "the file", max_nesting=reading.max_nesting)
    notes = skipped.notes()
    if isinstance(value, dict) and "data" not in value:
        value = value[reading.pick(list(value))]
    else:
        reading.expect_no_name()
    if isinstance(value, dict):
        notes += [f"skipped the labels in {name!r}" for name in _PANDAS_LABELS if name in value]
        value = {name: member for name, member in value.items() if name not in _PANDAS_LABELS}
    operand = from_json(value)
    return Operand(operand.data, typed=operand.typed, notes=notes)
