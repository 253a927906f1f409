"""Decodes and checks the bodies that `collection_schemas` describes.

A `where` comes out as plain JSON, which `parse_filter` checks.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pydantic
from pydantic import BaseModel

from tilemul._contract import collections as checks, long_json
from tilemul._contract.collections import CollectionSettings, Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.json_text import from_json
from tilemul._contract.names import check_name
from tilemul._contract.raw import CHUNK_BYTES, Buffer, chunks
from tilemul._contract.wire import collection_schemas as schemas, tensors
from tilemul._contract.wire.collection_requests import Edit, Search, Upsert

_MAX_NESTING = 120  # room for a filter that is too deep, so that its error can name the operator
_MAX_LINE_BYTES = 6 * checks.MAX_METADATA_BYTES  # another writer may escape every character


def decode_settings(body: Buffer) -> tuple[CollectionSettings, bool]:
    """Decodes a collection's settings, and whether one that exists may change."""
    try:
        given = schemas.CreateBody.model_validate(_members(body, schemas.CreateBody))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise InvalidRequestError(f"{first['loc'][0]}: {first['msg']}") from None
    if given.text_field is None and given.dim is None:
        raise InvalidRequestError("give 'dim', or for rows without vectors a 'text_field'")
    if given.text_field is None and given.language is not None:
        raise InvalidRequestError("language applies to a text_field, so name that too")
    return CollectionSettings(**given.model_dump(exclude={"may_change"})), given.may_change


def decode_upsert(body: Buffer, dim: int | None, dtype: str) -> Upsert:
    members = _members(body, schemas.UpsertBody)
    ids = _ids(members["ids"])
    checks.check_distinct(ids)
    vectors = checks.checked_row_vectors(members.get("vectors"), len(ids), dim, dtype)
    checks.check_dtype(members.get("dtype"), dtype)
    if "metadata" not in members:
        return Upsert(ids, vectors, [b"{}"] * len(ids))
    texts = checks.metadata_texts(_values(members["metadata"], "metadata"))
    checks.check_lengths(len(ids), metadata=len(texts))
    return Upsert(ids, vectors, texts)


def decode_search(body: Buffer, settings: CollectionSettings) -> Search:
    members = _members(body, schemas.SearchBody)
    queries, texts, single, count = _queries(members, settings)
    threshold, group_by = members.get("threshold"), members.get("group_by")
    if threshold is not None and not _is_number(threshold):
        raise InvalidRequestError("threshold must be a finite number")
    if group_by is not None and not (
        isinstance(group_by, str) and 0 < len(group_by) <= checks.MAX_FIELD_CHARACTERS
    ):
        raise InvalidRequestError(
            f"group_by must name a field, in up to {checks.MAX_FIELD_CHARACTERS:,} characters"
        )
    group_size = _whole(members.get("group_size", 1), "group_size", checks.MAX_GROUP_SIZE)
    if group_by is None and group_size > 1:
        raise InvalidRequestError("group_size needs group_by, which names the field to group by")
    return Search(
        queries,
        single,
        _whole(members.get("k", 10), "k", 2**63 - 1),
        _where(members),
        threshold,
        _exclusions(members["exclude"], count, single) if "exclude" in members else None,
        _flag(members.get("with_metadata", True), "with_metadata"),
        texts,
        group_by,
        group_size,
        _whole(members.get("offset", 0), "offset", checks.MAX_OFFSET, least=0),
        _flag(members.get("with_vectors", False), "with_vectors"),
    )


def _queries(
    members: Mapping[str, Any], settings: CollectionSettings
) -> tuple[Array | None, list[str] | None, bool, int]:
    """A search's vectors and texts, whether they were given as one query, and how many queries they make."""
    given = members.get("text")
    texts = None if given is None else _texts(given, settings)
    if "queries" not in members:
        if texts is None:
            raise InvalidRequestError("a search needs a vector in 'queries', keywords in 'text', or both")
        return None, texts, isinstance(given, str), len(texts)
    dim = checks.check_has_vectors(settings.dim, "search it by text=")
    queries = checks.checked_queries(members["queries"], dim, settings.dtype)
    if settings.dtype == "float64":  # against no other type would a list have kept more digits
        checks.check_dtype(members.get("dtype"), settings.dtype)
    single, queries = queries.ndim == 1, queries.reshape(-1, dim)
    checks.check_count(len(queries), "queries")
    if texts is not None and (single, len(queries)) != (isinstance(given, str), len(texts)):
        each = "one string, for one vector" if single else f"a list of {len(queries):,}, one for each vector"
        raise InvalidRequestError(f"text must be {each}")
    return queries, texts, single, len(queries)


def _texts(given: Any, settings: CollectionSettings) -> list[str]:
    if settings.text_field is None:
        raise InvalidRequestError(
            "the collection has no keyword index, so it cannot be searched by text; "
            "create it again with text_field= and exist_ok=True, which keeps its rows"
        )
    texts = list(_values(given, "text")) if isinstance(given, checks.LISTS) else [given]
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidRequestError(
                f"text must be a string, or a list of them; only {settings.text_field!r} has an index"
            )
        if len(text) > checks.MAX_QUERY_CHARACTERS:
            raise InvalidRequestError(
                f"text, row {row}: it has {len(text):,} characters; "
                f"the limit is {checks.MAX_QUERY_CHARACTERS:,}"
            )
    return texts


def decode_delete(body: Buffer) -> tuple[list[Id] | None, Any]:
    """Decodes a delete's ids and filter. At least one is not None."""
    members = _members(body, schemas.DeleteBody)
    if not members or members.get("where") == {}:
        raise InvalidRequestError(
            "say which rows to delete, with `ids` or a `where` that is not empty; or drop the collection"
        )
    return _ids(members["ids"]) if "ids" in members else None, _where(members)


def decode_update(body: Buffer) -> tuple[list[Id] | None, Any, Edit]:
    """Decodes an update's ids and filter, of which at least one is not None, and its change."""
    members = _members(body, schemas.UpdateBody)
    if "ids" not in members and "where" not in members:
        raise InvalidRequestError("say which rows to update, with `ids` or `where`")
    edit = Edit.checked(checks.plain(members.get("set")), checks.plain(members.get("unset")))
    return _ids(members["ids"]) if "ids" in members else None, _where(members), edit


def decode_get(body: Buffer) -> list[Id]:
    return _ids(_members(body, schemas.GetBody)["ids"])


def decode_count(body: Buffer) -> Any:
    """Decodes a count's filter, which may be None."""
    return _where(_members(body, schemas.CountBody))


def decode_rows(body: Buffer) -> tuple[Any, str | None, int]:
    """Decodes a page's filter, where it starts, and the most rows that it may have."""
    members = _members(body, schemas.PageBody)
    if not isinstance(members.get("after", ""), str):
        raise InvalidRequestError("after must be the `next` of the page before")
    limit = _whole(members.get("limit", checks.DEFAULT_PAGE_ROWS), "limit", checks.MAX_CALL_ROWS)
    return _where(members), members.get("after"), limit


def decode_matrix(body: Buffer) -> tuple[str | None, Any]:
    """Decodes an export's name and filter."""
    members = _members(body, schemas.MatrixBody)
    if not isinstance(name := members.get("name"), str | None):
        raise InvalidRequestError("name must be a string")
    if name is not None:
        check_name(name)
    return name, _where(members)


@functools.cache
def _names_of(model: type[BaseModel]) -> tuple[list[str], list[str]]:
    """The names of a body's members, and of those that it needs."""
    return list(model.model_fields), [name for name, x in model.model_fields.items() if x.is_required()]


def _members(body: Buffer, model: type[BaseModel]) -> dict[str, Any]:
    """The members that are not null, whichever form the body has. An empty body has none."""
    fields, required = _names_of(model)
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
    for name in required:
        if name not in given:
            raise InvalidRequestError(f"the body lacks the member {name!r}")
    for name in ("vectors", "queries"):
        if isinstance(given.get(name), long_json.LongList):
            checks.check_count(len(given[name]), name)
    return given


def _values(given: Any, what: str) -> Iterable[Any]:
    """The items of a list, a vector or a tensor of JSON lines. Long text is parsed only as they are taken."""
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        text = given.ravel()
        text = text[:-1] if text[-1:].tobytes() == b"\n" else text
        starts = range(0, len(text), CHUNK_BYTES)
        checks.check_count(sum(text[at : at + CHUNK_BYTES].tobytes().count(b"\n") for at in starts) + 1, what)
        return _parsed(_lines_of(text), what)
    if isinstance(given, np.ndarray | list | long_json.LongList):
        checks.check_count(given.size if isinstance(given, np.ndarray) else len(given), what)
    return checks.items(given) if isinstance(given, long_json.LongList) else checks.listed(given, what)


def _lines_of(text: Array) -> Iterator[bytes]:
    """Splits text at its line feeds, a chunk at a time."""
    begun: list[bytes] = []
    for chunk in chunks(text):
        *whole, rest = bytes(chunk).split(b"\n")
        if whole:
            whole[0], begun = b"".join([*begun, whole[0]]), []
        yield from whole
        begun.append(rest)
    if begun:
        yield b"".join(begun)


def _parsed(texts: Iterable[bytes], what: str) -> Iterator[Any]:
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


def _whole(value: Any, what: str, most: int, least: int = 1) -> int:
    if not _is_number(value) or value % 1 or not least <= value <= most:
        raise InvalidRequestError(f"{what} must be a whole number from {least} to {most:,}")
    return int(value)


def _flag(value: Any, what: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{what} must be true or false")
    return value
