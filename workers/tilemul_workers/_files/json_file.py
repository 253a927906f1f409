"""A JSON file: one matrix, an object of matrices by name, or records, in a list or one on each line."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tilemul._contract import long_json
from tilemul._contract.collections import LISTS, items
from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.raw import Buffer
from tilemul_workers._files.columns import ID_NAME, Rows
from tilemul_workers._files.json_values import from_json
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.records import from_arrays, from_records
from tilemul_workers._files.text import Line, Skipped, Text, content
from tilemul_workers._operands.operand import Operand

_COMMENT = re.compile("//|#")
# Not a header such as "[m],[kg]", nor a bracket as a word of GloVe.
_OPENING = re.compile(r'(?!\S+( [-+.\de]+){2,} *$)\s*(\{|\[\s*([-\d\[\]{"]|NaN|Infinity|true|false|null|$))')
_SKIPPED_LINE = re.compile(r"(?m)\n[^\S\n]*+(?:(?://|#|```).*|(?<=[^ \t\n])$)")  # or of odd white space
_PANDAS_LABELS = ("columns", "index")


def recognises(head: str) -> bool:
    return bool(_OPENING.match(next(content(Line(1, head).lines(), _COMMENT), Line(1, "")).text))


def read(buffer: Buffer, reading: Reading) -> Operand | Iterator[Rows]:
    def parsed(text: Buffer, what: str) -> Any:
        return long_json.loads(text, what, max_nesting=reading.max_nesting, check_wanted=reading.check_wanted)

    if len(buffer) > (limit := reading.max_json_bytes):
        raise TooLargeError(f"the JSON file has {len(buffer):,} bytes; the limit is {limit:,}. Send .npy")
    lines = content((text := Text(buffer, reading)).lines(), _COMMENT)
    with contextlib.suppress(TooLargeError, StopIteration):  # one line may be all of it
        first = [next(lines), next(lines)]
        if first[0].text.rstrip()[-1] in "]}" and first[1].text.lstrip()[0] in "[{":  # with no comma between
            values = (parsed(x.encode(), f"the record on line {n}") for n, x in itertools.chain(first, lines))
            return from_records(values, reading)
    value = parsed(reading.scratch.join(_without_comments(text, reading)), "the file")
    if rows := _table(value if isinstance(value, Mapping) else {"data": value}, reading):
        return rows
    if isinstance(value, Mapping) and "data" not in value:
        value = value[reading.options.pick(list(value))]
    else:
        reading.expect_no_name()
    if isinstance(value, dict):
        reading.notes.extend(f"skipped the labels in {name!r}" for name in _PANDAS_LABELS if name in value)
        value = {name: member for name, member in value.items() if name not in _PANDAS_LABELS}
    return from_json(value, scratch=reading.scratch, max_bytes=reading.max_bytes)


def _table(members: Mapping[str, Any], reading: Reading) -> Iterator[Rows] | None:
    """The rows, if an object is a table: records, pandas' "split" form, one record, or arrays with ids."""
    rows, names, shards = (members.get(name) for name in ("data", "columns", "weight_map"))
    if isinstance(shards, Mapping) and "data" not in shards:  # model.safetensors.index.json
        name = reading.options.tensor and reading.options.pick(list(shards))
        where = f"{name[:200]!r} is in {str(shards[name])[:200]!r}" if name else "`tensor` tells which"
        raise BadFileError(f"the file is the index of a model saved in shards, so send one of those: {where}")
    if isinstance(rows, LISTS) and isinstance(next(items(rows), None), Mapping):
        return from_records(items(rows), reading)
    if isinstance(rows, LISTS) and isinstance(names, list) and "id" in names:
        return from_records((dict(zip(names, items(row), strict=False)) for row in items(rows)), reading)
    telling = [members[name] for name in members if ID_NAME.fullmatch(name)] or members.values()
    may_be_record = "data" not in members and (reading.for_collection or reading.options.tensor is None)
    if may_be_record and any(isinstance(member, str | int) for member in telling):
        return from_records([members], reading)
    return from_arrays(list(members), members.__getitem__, reading)


def _without_comments(text: Text, reading: Reading) -> Iterator[bytes]:
    """The text in UTF-8 with its comment lines emptied: in pieces, since one line may be all of it."""
    number, lead, skipped = 1, "\n", Skipped()  # `lead` shows the pattern that a piece starts a line
    for piece in text.pieces():
        if _SKIPPED_LINE.search(lead + piece):
            list(content(Line(number, "." * (not lead) + piece).lines(), _COMMENT, skipped))
            piece = _SKIPPED_LINE.sub("\n", lead + piece)[len(lead) :]
        yield piece.encode()
        number, lead = number + piece.count("\n"), "\n" * piece.endswith("\n")
    reading.notes.extend(skipped.notes())
