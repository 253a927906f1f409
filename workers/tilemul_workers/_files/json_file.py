"""A JSON file: one matrix, or an object of matrices by name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tilemul._contract import long_json
from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.raw import Buffer
from tilemul_workers._files.json_values import from_json
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.text import Line, Skipped, Text, content
from tilemul_workers._operands.operand import Operand

_COMMENT = re.compile("//|#")
_OPENING = re.compile(r'\s*(\{|\[\s*([-\d\[\]{"]|NaN|Infinity|true|false|null|$))')  # not "[m],[kg]"
_SKIPPED_LINE = re.compile(
    r"\n[^\S\n]*+(?:(?://|#|```).*|(?<=[^ \t\n])$)", re.MULTILINE
)  # or of odd white space
_PIECE_CHARACTERS = 1 << 16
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
    skipped = Skipped()
    source = reading.scratch.join(_without_comments(Text(buffer), skipped, reading))
    value = long_json.loads(
        source, "the file", max_nesting=reading.max_nesting, check_wanted=reading.check_wanted
    )
    notes = skipped.notes()
    if isinstance(value, Mapping) and "data" not in value:
        _refuse_shard_index(value, reading)
        value = value[reading.pick(list(value))]
    else:
        reading.expect_no_name()
    if isinstance(value, dict):
        notes += [f"skipped the labels in {name!r}" for name in _PANDAS_LABELS if name in value]
        value = {name: member for name, member in value.items() if name not in _PANDAS_LABELS}
    operand = from_json(value, scratch=reading.scratch, max_bytes=reading.max_bytes)
    return Operand(operand.data, typed=operand.typed, notes=notes)


def _without_comments(text: Text, skipped: Skipped, reading: Reading) -> Iterator[bytes]:
    """The text in UTF-8 with its comment lines emptied: in pieces, since one line may be all of it."""
    number, lead = 1, "\n"  # `lead` shows the pattern that a piece starts a line
    with text.open() as file:
        while piece := file.read(_PIECE_CHARACTERS):
            reading.check_wanted()
            # Joined files keep their byte order marks, and DOS programs end a file with Ctrl-Z.
            piece = (
                (lead + piece + file.readline(_PIECE_CHARACTERS))
                .replace("\n\ufeff", "\n")
                .replace("\x1a", " ")
            )
            if _SKIPPED_LINE.search(piece):
                lines = [Line(*line) for line in enumerate(piece.split("\n")[1:], number + 1 - len(lead))]
                list(content((line for line in lines if line.text.strip()), _COMMENT, skipped))
            yield _SKIPPED_LINE.sub("\n", piece)[len(lead) :].encode()
            number, lead = number + piece.count("\n") - len(lead), "\n" * piece.endswith("\n")


def _refuse_shard_index(members: Mapping[str, Any], reading: Reading) -> None:
    """Refuses a model's `model.safetensors.index.json`, which only says which file holds each tensor."""
    shards = members.get("weight_map")
    if not isinstance(shards, Mapping) or "data" in shards:
        return
    lead = "the file is the index of a model saved in shards, and holds no numbers"
    if reading.tensor is None:
        raise BadFileError(f"{lead}; send one of the shards, or give `tensor` to learn which one holds it")
    name = reading.pick(list(shards))
    raise BadFileError(f"{lead}; {name[:200]!r} is in {str(shards[name])[:200]!r}, so send that file")
