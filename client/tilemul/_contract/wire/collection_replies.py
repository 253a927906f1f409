"""The replies of `/v1/collections/{name}`. The server encodes them, and the SDK decodes.

    PUT, GET      the collection's record. PUT gives 201; or 200 if it exists with these settings, else 409
    /upsert       {"upserted"}
    /update       {"updated"}
    /delete       {"deleted"}
    /count        {"count"}
    /matrix       {"matrix", "ids"}
    /get, /rows   {"ids", "vectors", "metadata", "next"}; `next` is null on the last page, and for /get
    /search       {"ids", "scores", "metadata"}: lists for one query, and lists of lists for several.
                  With `with_vectors`, also "vectors"

The last two are safetensors when the caller accepts that. Then `ids` and `metadata` are tensors as in a
request, and `next` is in `__metadata__`. A search lays its queries' hits end to end, and for a matrix the
tensor `counts` says how many each query has.

The server gives metadata as the JSON text that it stored, so it parses none.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from tilemul._contract import json_arrays
from tilemul._contract.collections import Id
from tilemul._contract.dtypes import Array
from tilemul._contract.hits import Hits
from tilemul._contract.json_text import from_json, to_json
from tilemul._contract.raw import Body, Buffer
from tilemul._contract.records import MatrixRecord
from tilemul._contract.wire import tensors
from tilemul._contract.wire.collection_encoding import id_tensor, lines
from tilemul._contract.wire.json_writer import list_pieces


class Upserted(BaseModel, defer_build=True):
    """How many rows were written."""

    upserted: int


class Updated(BaseModel, defer_build=True):
    """How many rows were updated."""

    updated: int


class Deleted(BaseModel, defer_build=True):
    """How many rows were deleted."""

    deleted: int


class Counted(BaseModel, defer_build=True):
    """How many live rows match."""

    count: int


class Exported(BaseModel, defer_build=True):
    """A collection's rows as a stored matrix."""

    matrix: MatrixRecord
    ids: list[Id] = Field(description="The id of each of its rows.")


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a collection: their ids, a matrix of their vectors, and a dict for each."""

    ids: list[Id]
    vectors: Array
    metadata: list[dict[str, Any]]

    def __len__(self) -> int:
        return len(self.ids)


def encode_exported(matrix: MatrixRecord, ids: list[Id]) -> bytes:
    return b'{"matrix":%s,"ids":%s}' % (matrix.model_dump_json().encode(), to_json(ids))


def decode_exported(body: Buffer) -> tuple[MatrixRecord, list[Id]]:
    exported = Exported.model_validate(from_json(bytes(body)))
    return exported.matrix, exported.ids


def encode_rows(
    ids: Sequence[Id], vectors: Array, texts: Sequence[bytes], next: str | None = None, *, binary: bool
) -> Body:
    if binary:
        arrays = {"ids": id_tensor(ids), "vectors": vectors, "metadata": lines(texts)}
        return tensors.encode(arrays, None if next is None else {"next": next})
    members = to_json(ids), b"".join(list_pieces(vectors)), _list(texts), json_arrays.dumps(next)
    return Body(json_arrays.MEDIA_TYPE, b'{"ids":%s,"vectors":%s,"metadata":%s,"next":%s}' % members)


def decode_rows(body: Buffer) -> tuple[Rows, str | None]:
    """The rows in a binary reply, and where the next page starts."""
    file = tensors.decode(body)
    rows = Rows(_values(file, "ids"), file.array("vectors"), _values(file, "metadata"))
    return rows, file.metadata.get("next")


def encode_hits(
    ids: Sequence[bytes],
    scores: Array,
    texts: Sequence[bytes] | None,
    counts: Sequence[int] | None,
    vectors: Array | None = None,
    *,
    binary: bool,
) -> Body:
    """Encodes all queries' hits, given end to end with ids as JSON. `counts` is None for one query."""
    if binary:
        arrays = {"scores": scores, "ids": lines(ids)}
        if counts is not None:
            arrays["counts"] = np.array(counts, np.int64)
        if texts is not None:
            arrays["metadata"] = lines(texts)
        if vectors is not None:
            arrays["vectors"] = vectors
        return tensors.encode(arrays)
    spans = _parts([len(ids)] if counts is None else counts)
    members = {
        b"ids": [_list(ids[span]) for span in spans],
        b"scores": [json_arrays.dumps(scores[span]) for span in spans],
        b"metadata": None if texts is None else [_list(texts[span]) for span in spans],
    }
    if vectors is not None:
        members[b"vectors"] = [b"".join(list_pieces(vectors[span])) for span in spans]
    joined = (b"null" if x is None else x[0] if counts is None else _list(x) for x in members.values())
    return Body(
        json_arrays.MEDIA_TYPE, b"{%s}" % b",".join(b'"%s":%s' % x for x in zip(members, joined, strict=True))
    )


def decode_hits(body: Buffer) -> Hits | list[Hits]:
    """The hits in a binary reply."""
    file = tensors.decode(body)
    ids, scores = _values(file, "ids"), file.array("scores")
    metadata = _values(file, "metadata") if "metadata" in file.entries else None
    counts = file.array("counts").tolist() if "counts" in file.entries else None
    return hits_of(
        ids, scores, metadata, counts, file.array("vectors") if "vectors" in file.entries else None
    )


def hits_of(
    ids: list[Id],
    scores: Array,
    metadata: list[dict[str, Any]] | None,
    counts: Sequence[int] | None,
    vectors: Array | None,
) -> Hits | list[Hits]:
    """Splits hits that lie end to end among their queries. `counts` is None for one query."""
    if counts is None:
        return Hits(ids, scores, metadata, vectors)
    return [
        Hits(
            ids[part],
            scores[part],
            None if metadata is None else metadata[part],
            None if vectors is None else vectors[part],
        )
        for part in _parts(counts)
    ]


def _parts(counts: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _list(texts: Sequence[bytes]) -> bytes:
    return b"[%s]" % b",".join(texts)


def _values(file: tensors.TensorFile, name: str) -> list[Any]:
    if (entry := file.entries.get(name)) is None or entry.code != "U8":
        return list(file.array(name).tolist())
    text = b"[%b]" % bytes(file.buffer[entry.start : entry.stop])
    values: list[Any] = from_json(text.replace(b"\n", b","))
    return values
