"""The bodies of requests to `/v1/collections/{name}`. The SDK encodes; the server decodes and checks.

A body is a JSON object, or safetensors with the object in `__metadata__.options`. There `vectors` and
`queries` are tensors, and `ids` and `metadata` may be: U8 text with one JSON value on each line, which is
read without holding the GIL for long. `ids` may also be a vector of integers. Null means the default.

A `where` comes out as plain JSON, which `parse_filter` checks.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import BaseModel, Field

from tilemul._contract import collections as checks, json_arrays, long_json
from tilemul._contract.collections import CollectionSettings, Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.json_text import from_json, to_json
from tilemul._contract.metadata import filter_value
from tilemul._contract.names import check_name
from tilemul._contract.raw import Body, Buffer
from tilemul._contract.wire import tensors

_MAX_NESTING = 120  # room for a filter that is too deep, so that its error can name the operator
_MAX_LINE_BYTES = 6 * checks.MAX_METADATA_BYTES  # another writer may escape every character


_Ids = Annotated[list[Id], Field(max_length=checks.MAX_CALL_ROWS)]
_Where = Annotated[
    dict[str, Any] | None,
    Field(
        description="Maps fields to values, or to `$eq $ne $gt $gte $lt $lte $in $nin $exists`. "
        "`$and` and `$or` take lists of filters, and `$not` takes one."
    ),
]


_DType = Annotated[
    str | None,
    Field(description="The type that the numbers were rounded for. If that lost digits, it is a 409."),
]


class _Body(BaseModel, extra="forbid", defer_build=True):
    """Names a body's members, for `_members` and for OpenAPI. The `decode_` functions check their values."""


class UpsertBody(_Body):
    ids: _Ids
    vectors: list[list[float | bool]]
    metadata: list[dict[str, Any] | None] | None = None
    dtype: _DType = None


class SearchBody(_Body):
    queries: list[float | bool] | list[list[float | bool]] = Field(description="A vector, or a list of them.")
    k: int | None = Field(10, ge=1)
    where: _Where = None
    threshold: float | None = Field(None, description="Keep only scores at least this good.")
    exclude: _Ids | list[_Ids] | None = Field(None, description="Ids to leave out: a list for each query.")
    with_metadata: bool | None = True
    dtype: _DType = None


class DeleteBody(_Body):
    ids: _Ids | None = Field(None, description="With `where` too, the rows among these that match.")
    where: _Where = None


class GetBody(_Body):
    ids: _Ids


class CountBody(_Body):
    where: _Where = None


class PageBody(CountBody):
    after: str | None = Field(None, description="The `next` of the page before.")
    limit: int | None = Field(checks.DEFAULT_PAGE_ROWS, ge=1, le=checks.MAX_CALL_ROWS)


class MatrixBody(CountBody):
    name: str | None = None


@dataclass(frozen=True, eq=False)
class Upsert:
    """Rows to write. The ids are distinct, and the vectors finite and of the collection's type."""

    ids: list[Id]
    vectors: Array  # may be a view of the body
    texts: list[bytes]  # each row's metadata as compact JSON, with no line break


@dataclass(frozen=True, eq=False)
class Search:
    """A search. `queries` is always a matrix, and `single` says that it was given as one vector."""

    queries: Array
    single: bool
    k: int
    where: Any
    threshold: float | None
    exclude: list[list[Id]] | None  # one list a query
    with_metadata: bool


def lines(texts: Sequence[bytes]) -> Array:
    """Joins JSON texts into a tensor, one on each line."""
    return np.frombuffer(b"\n".join(texts), np.uint8)


def id_tensor(ids: Sequence[Id]) -> Array:
    if set(map(type, ids)) == {int} and int(max(ids)) < 2**63:
        return np.array(ids, np.int64)
    return lines(list(map(to_json, ids)))


def encode(members: Mapping[str, Any], **arrays: Array) -> Body:
    """Encodes any route's body: as JSON, or as safetensors if there are arrays."""
    checks.check_filter_depth(members.get("where"))
    texts = []
    for name, given in members.items():
        # A float32 threshold is a score, which must keep its exact value.
        value = given.tolist() if name == "threshold" and hasattr(given, "tolist") else given
        try:
            texts += [] if value is None else [b'"%s":%s' % (name.encode(), to_json(filter_value(value)))]
        except ValueError as error:
            raise InvalidRequestError(f"{name} cannot be sent as JSON: {str(error)[:200]}") from None
    text = b"{%s}" % b",".join(texts)
    if not arrays:
        return Body(json_arrays.MEDIA_TYPE, text)
    return tensors.encode(arrays, {"options": text.decode()})


def encode_upsert(
    ids: Sequence[Id], vectors: Array, texts: Sequence[bytes] | None, dtype: str | None = None
) -> Body:
    metadata = {} if texts is None else {"metadata": lines(texts)}
    return encode({"dtype": dtype}, ids=id_tensor(ids), vectors=vectors, **metadata)


def decode_settings(body: Buffer) -> CollectionSettings:
    members = _members(body, CollectionSettings)
    try:
        return CollectionSettings.model_validate(members)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequestError(f"{first['loc'][0]}: {first['msg']}") from None


def decode_upsert(body: Buffer, dim: int, dtype: str) -> Upsert:
    members = _members(body, UpsertBody)
    ids = _ids(members["ids"])
    checks.check_distinct(ids)
    vectors = checks.checked_vectors(members["vectors"], dim, dtype)
    checks.check_dtype(members.get("dtype"), dtype)
    checks.check_lengths(len(ids), vectors=len(vectors))
    if "metadata" not in members:
        return Upsert(ids, vectors, [b"{}"] * len(ids))
    texts = checks.metadata_texts(_values(members["metadata"], "metadata"))
    checks.check_lengths(len(ids), metadata=len(texts))
    return Upsert(ids, vectors, texts)


def decode_search(body: Buffer, dim: int, dtype: str) -> Search:
    members = _members(body, SearchBody)
    queries = checks.checked_queries(members["queries"], dim, dtype)
    if dtype == "float64":  # against no other type would a list have kept more digits
        checks.check_dtype(members.get("dtype"), dtype)
    single = queries.ndim == 1
    queries = queries.reshape(-1, dim)
    checks.check_count(len(queries), "queries")
    threshold, with_metadata = members.get("threshold"), members.get("with_metadata", True)
    if threshold is not None and not _is_number(threshold):
        raise InvalidRequestError("threshold must be a finite number")
    if not isinstance(with_metadata, bool):
        raise InvalidRequestError("with_metadata must be true or false")
    exclude = _exclusions(members["exclude"], len(queries), single) if "exclude" in members else None
    k = _whole(members.get("k", 10), "k", 2**63 - 1)
    return Search(queries, single, k, _where(members), threshold, exclude, with_metadata)


def decode_delete(body: Buffer) -> tuple[list[Id] | None, Any]:
    """Decodes a delete's ids and filter. At least one is not None."""
    members = _members(body, DeleteBody)
    if not members or members.get("where") == {}:
        raise InvalidRequestError(
            "say which rows to delete, with `ids` or a `where` that is not empty; or drop the collection"
        )
    return _ids(members["ids"]) if "ids" in members else None, _where(members)


def decode_get(body: Buffer) -> list[Id]:
    return _ids(_members(body, GetBody)["ids"])


def decode_count(body: Buffer) -> Any:
    """Decodes a count's filter, which may be None."""
    return _where(_members(body, CountBody))


def decode_rows(body: Buffer) -> tuple[Any, str | None, int]:
    """Decodes a page's filter, where it starts, and the most rows that it may have."""
    members = _members(body, PageBody)
    if not isinstance(members.get("after", ""), str):
        raise InvalidRequestError("after must be the `next` of the page before")
    limit = _whole(members.get("limit", checks.DEFAULT_PAGE_ROWS), "limit", checks.MAX_CALL_ROWS)
    return _where(members), members.get("after"), limit


def decode_matrix(body: Buffer) -> tuple[str | None, Any]:
    """Decodes an export's name and filter."""
    members = _members(body, MatrixBody)
    if not isinstance(name := members.get("name"), str | None):
        raise InvalidRequestError("name must be a string")
    if name is not None:
        check_name(name)
    return name, _where(members)


def _members(body: Buffer, model: type[BaseModel]) -> dict[str, Any]:
    """The members that are not null, whichever form the body has. An empty body has none."""
    fields = model.model_fields
    arrays: dict[str, Any] = {}
    if tensors.recognises(body):
        file = tensors.decode(body)
        arrays = {name: file.array(name) for name in file.entries}
        body = file.metadata.get("options", "").encode(errors="surrogatepass")
    members = long_json.loads(body, max_nesting=_MAX_NESTING) if len(body) else {}
    if not isinstance(members, Mapping):
        raise InvalidRequestError("the body must be a JSON object, or safetensors")
    for name in (*members, *arrays):
        if name not in fields:
            raise InvalidRequestError(f"unknown member {name[:60]!r}; use {', '.join(fields)}")
        if name in arrays and name not in ("ids", "vectors", "metadata", "queries"):
            raise InvalidRequestError(f"{name!r} cannot be a tensor; put it in __metadata__.options")
        if name in arrays and members.get(name) is not None:
            raise InvalidRequestError(f"{name!r} is given twice: as a tensor, and in the options")
    given = {name: value for name, value in members.items() if value is not None} | arrays
    for name, field in fields.items():
        if name not in given and field.is_required():
            raise InvalidRequestError(f"the body lacks the member {name!r}")
    for name in ("vectors", "queries"):
        if isinstance(given.get(name), long_json.LongList):
            checks.check_count(len(given[name]), name)
    return given


def _values(given: Any, what: str) -> Iterable[Any]:
    """The items of a list, a vector or a tensor of JSON lines. Long text is parsed only as they are taken."""
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        text = given.tobytes().removesuffix(b"\n")
        checks.check_count(text.count(b"\n") + 1, what)
        return _parsed(text.split(b"\n") if text else [], what)
    if isinstance(given, np.ndarray | list | long_json.LongList):
        checks.check_count(given.size if isinstance(given, np.ndarray) else len(given), what)
    return checks.items(given) if isinstance(given, long_json.LongList) else checks.listed(given, what)


def _parsed(texts: list[bytes], what: str) -> Iterator[Any]:
    for row, text in enumerate(texts):
        try:
            if len(text) > _MAX_LINE_BYTES:
                raise ValueError(f"it has {len(text):,} bytes; the limit is {checks.MAX_METADATA_BYTES:,}")
            yield from_json(text)
        except ValueError as error:
            raise BadFileError(f"{what}, row {row} cannot be read as JSON: {error}") from None


def _ids(given: Any) -> list[Id]:
    return checks.checked_ids(_values(given, "ids"))


def _where(members: Mapping[str, Any]) -> Any:
    return checks.plain(members.get("where"))


def _exclusions(given: Any, queries: int, single: bool) -> list[list[Id]]:
    lists = [given] if single else list(_values(given, "exclude"))
    if len(lists) != queries or not all(isinstance(ids, checks.LISTS) for ids in lists):
        each = "" if single else f" for each of the {queries:,} queries"
        raise InvalidRequestError(f"exclude must hold a list of ids{each}")
    return [
        checks.checked_ids(_values(ids, "exclude"), "exclude" if single else f"exclude of query {query}")
        for query, ids in enumerate(lists)
    ]


def _is_number(value: Any) -> bool:
    return abs(value) < 2**63 if type(value) is int else isinstance(value, float) and math.isfinite(value)


def _whole(value: Any, what: str, most: int) -> int:
    if not _is_number(value) or value % 1 or not 1 <= value <= most:
        raise InvalidRequestError(f"{what} must be a whole number from 1 to {most:,}")
    return int(value)
