"""Applies an update's `set` and `unset` to rows' metadata."""

from collections.abc import Iterator
from typing import Any

from tilemul._contract.collections import metadata_texts
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_text import from_json, to_json
from tilemul._contract.wire.collection_requests import Edit
from tilemul_workers._collections.labels import RUN_BYTES, parsed
from tilemul_workers._collections.paths import new_place, places_of
from tilemul_workers._collections.snapshot import Part


def edited(part: Part, rows: Array, edit: Edit) -> Iterator[tuple[int, bytes]]:
    """Yields each of these rising rows with its new metadata. It raises if that would pass a limit."""
    step = max(1, RUN_BYTES // len(to_json(edit.set)))
    for run in part.segment.labels.metadata.runs_of(rows):
        for some in (run[at : at + step] for at in range(0, len(run), step)):
            values = [_applied(fields, edit) for fields in parsed(part.metadata(some))]
            try:
                texts = metadata_texts(values)
            except InvalidRequestError as error:
                number, _, fault = str(error).removeprefix("metadata, row ").partition(": ")
                [id] = parsed(part.segment.labels.ids.texts([some[int(number)]]))
                raise InvalidRequestError(
                    f"nothing was updated, since the row {repr(id)[:80]} would get bad metadata: {fault}"
                ) from None
            yield from zip(some, texts, strict=True)


def _applied(fields: dict[str, Any], edit: Edit) -> dict[str, Any]:
    for name in edit.unset:
        for within, own in list(places_of(fields, name)):
            del within[own]
    for name, value in edit.set.items():
        for within, own in list(places_of(fields, name)) or [new_place(fields, name)]:
            # A later name may lead into this value, which the next row must get as it was given.
            within[own] = from_json(to_json(value)) if isinstance(value, list | dict) else value
    return fields
