"""The routes under `/v1/collections`."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from blake3 import blake3
from fastapi import APIRouter, Path, Query, Request, Response

from tilemul._contract.collections import CollectionRecord
from tilemul._contract.names import NAME_PATTERN
from tilemul._contract.raw import Body, Buffer
from tilemul._contract.wire import (
    collection_decoding as decoding,
    collection_replies as replies,
    collection_schemas as models,
)
from tilemul_service._http.bodies import is_json, receive_body
from tilemul_service._http.exchange import exchange_of, service_of
from tilemul_service._http.negotiation import wants_binary
from tilemul_service._http.paging import AFTER, Limit, Page
from tilemul_service._http.replies import body_response, model_response
from tilemul_service._http.waiting import computed, in_thread_while_wanted
from tilemul_service._routes import schema
from tilemul_workers import (
    Query as SearchQuery,
    StoredCollection,
    StoredRows,
    is_small,
    parse_filter,
    parse_filter_to_delete,
    parse_filter_to_update,
    read_page,
    read_rows,
    to_matrix,
)

router = APIRouter(tags=["collections"])

_ON_LOOP_BYTES = 64 << 10  # of a search's body, or its hits' metadata
_ON_LOOP_HITS = 1024
_WHERE = {"tenant": "x", "year": {"$gte": 2020}}
_Name = Annotated[str, Path(json_schema_extra={"pattern": NAME_PATTERN}, examples=["docs"])]


async def _receive(request: Request, name: str) -> tuple[StoredCollection, Buffer]:
    body = await receive_body(request, json_advice="send safetensors, or fewer rows at a time")
    return service_of(request).collections[name], body


async def _once(
    request: Request, collection: StoredCollection, body: Buffer, write: Callable[[], int]
) -> int:
    """Does a write, unless the same request with the same `Idempotency-Key` has done it."""
    if not (key := exchange_of(request).header(b"idempotency-key")):
        return await asyncio.to_thread(write)
    start = f"{write.__name__} {key}\n".encode()
    return await asyncio.to_thread(
        lambda: collection.repeats.once(blake3(start).update(bytes(body)).digest(), write)
    )


def _is_binary(request: Request, body: Buffer) -> bool:
    """True if the reply is to be safetensors, and not JSON."""
    return wants_binary(exchange_of(request).header(b"accept"), in_json=not len(body) or is_json(body))


@router.get("/v1/collections")
async def list_collections(
    request: Request, limit: Limit = 100, after: Annotated[str | None, Query(description=AFTER)] = None
) -> Page[CollectionRecord]:
    """Lists the collections in the order of their names."""
    items, following = await asyncio.to_thread(service_of(request).collections.page, limit, after)
    return Page(items=items, next=following)


@router.put(
    "/v1/collections/{name}",
    status_code=201,
    response_model=CollectionRecord,
    responses={200: {"model": CollectionRecord, "description": "It exists already, with these settings."}},
    openapi_extra=schema.collection_request(models.CreateBody, dim=2, metric="cosine")
    | {"parameters": [schema.IDEMPOTENCY_KEY | {"description": "A repeat with this key is a 201 too."}]},
)
async def create_collection(request: Request, name: _Name) -> Response:
    """Creates an empty collection. If one of that name has other settings, it is a 409.

    One that has no text field gains it, and keeps its rows.
    """
    exchange, body = exchange_of(request), await receive_body(request)

    def create() -> Response:
        (settings, may_change), key = decoding.decode_settings(body), exchange.header(b"idempotency-key")
        collections, conditions = exchange.service.collections, exchange.conditions
        if conditions and all(each.name != name for each in collections.all()):
            conditions.check_id(None)
        collection, is_new = collections.create(name, settings, key, may_change=may_change and not conditions)
        if conditions and not is_new:
            conditions.check_untagged()
            collections.create(name, settings, key, may_change=may_change)
        location = exchange.location(f"/v1/collections/{name}")
        return model_response(collection.describe(), 201 if is_new else 200, location)

    return await asyncio.to_thread(create)


@router.get("/v1/collections/{name}")
async def get_collection(request: Request, name: _Name) -> CollectionRecord:
    return await asyncio.to_thread(service_of(request).collections[name].describe)


@router.delete("/v1/collections/{name}", status_code=204)
async def drop_collection(request: Request, name: _Name) -> None:
    """Deletes the collection and all its rows."""
    await asyncio.to_thread(service_of(request).collections.drop, name)


@router.post(
    "/v1/collections/{name}/upsert",
    response_model=replies.Upserted,
    openapi_extra=schema.collection_request(
        models.UpsertBody,
        ids=["a", "b"],
        vectors=[[1, 0], [0, 1]],
        metadata=[{"tenant": "x", "year": 2024}, {}],
    ),
)
async def upsert_rows(request: Request, name: _Name) -> Response:
    """Adds rows, and replaces those with the same ids. It is atomic, and on the disk before its reply."""
    collection, body = await _receive(request, name)

    def upsert() -> int:
        rows = decoding.decode_upsert(body, collection.settings.dim, collection.settings.dtype)
        collection.upsert(rows.ids, rows.vectors, rows.texts)
        return len(rows.ids)

    return model_response(replies.Upserted(upserted=await asyncio.to_thread(upsert)), 200, {})


@router.post(
    "/v1/collections/{name}/delete",
    response_model=replies.Deleted,
    openapi_extra=schema.collection_request(models.DeleteBody, ids=["b"])
    | {"parameters": [schema.IDEMPOTENCY_KEY | {"description": "A repeat with this key deletes no more."}]},
)
async def delete_rows(request: Request, name: _Name) -> Response:
    """Deletes rows by id, by filter, or by both. A missing id is no error."""
    collection, body = await _receive(request, name)

    def delete() -> int:
        ids, where = decoding.decode_delete(body)
        return collection.delete(ids, parse_filter_to_delete(where))

    return model_response(replies.Deleted(deleted=await _once(request, collection, body, delete)), 200, {})


@router.post(
    "/v1/collections/{name}/update",
    response_model=replies.Updated,
    openapi_extra=schema.collection_request(models.UpdateBody, ids=["a"], set={"read": True}, unset=["draft"])
    | {"parameters": [schema.IDEMPOTENCY_KEY | {"description": "A repeat with this key changes no more."}]},
)
async def update_rows(request: Request, name: _Name) -> Response:
    """Sets and removes fields of metadata, in rows that are chosen as for a delete. It is atomic."""
    collection, body = await _receive(request, name)

    def update() -> int:
        ids, where, edit = decoding.decode_update(body)
        return collection.update(ids, parse_filter_to_update(where), edit)

    return model_response(replies.Updated(updated=await _once(request, collection, body, update)), 200, {})


@router.post(
    "/v1/collections/{name}/search",
    responses=schema.collection_reply(schema.Hits),
    openapi_extra=schema.collection_request(models.SearchBody, queries=[1, 0], k=5, where=_WHERE),
)
async def search_rows(request: Request, name: _Name) -> Response:
    """Finds each query's best rows among those that match, exactly: by vector, by keywords, or by both."""
    collection, body = await _receive(request, name)
    binary = _is_binary(request, body)

    def decode() -> SearchQuery:
        search = decoding.decode_search(body, collection.settings)
        return SearchQuery(search, parse_filter(search.where))

    query = await computed(decode, on_loop=len(body) <= _ON_LOOP_BYTES)
    if len(body) <= 16 * _ON_LOOP_BYTES and is_small(query.search):
        found = await asyncio.wrap_future(collection.searches.submit(query))
    else:
        found = await in_thread_while_wanted(request, lambda check: collection.searches.search(query, check))

    def encode() -> Body:
        counts = None if query.search.single else found.counts
        return replies.encode_hits(
            found.id_texts, found.scores, found.metadata, counts, found.vectors, binary=binary
        )

    is_short = len(found.id_texts) + len(found.counts) <= _ON_LOOP_HITS and found.vectors is None
    is_short = is_short and sum(map(len, found.metadata or ())) <= 16 * _ON_LOOP_BYTES
    return body_response(await computed(encode, on_loop=is_short), {})


async def _rows_response(request: Request, body: Buffer, read: Callable[[], StoredRows]) -> Response:
    binary = _is_binary(request, body)
    return body_response(await asyncio.to_thread(lambda: replies.encode_rows(*read(), binary=binary)), {})


@router.post(
    "/v1/collections/{name}/get",
    responses=schema.collection_reply(schema.Rows),
    openapi_extra=schema.collection_request(models.GetBody, ids=["a"]),
)
async def get_rows(request: Request, name: _Name) -> Response:
    """The rows with these ids, in the order asked, without the missing ones."""
    collection, body = await _receive(request, name)
    return await _rows_response(request, body, lambda: read_rows(collection, decoding.decode_get(body)))


@router.post(
    "/v1/collections/{name}/rows",
    responses=schema.collection_reply(schema.Rows),
    openapi_extra=schema.collection_request(models.PageBody, limit=100),
)
async def list_rows(request: Request, name: _Name) -> Response:
    """A page of the rows that match, in the order in which they were last written."""
    collection, body = await _receive(request, name)

    def read() -> StoredRows:
        where, after, limit = decoding.decode_rows(body)
        return read_page(collection, parse_filter(where), after, limit)

    return await _rows_response(request, body, read)


@router.post(
    "/v1/collections/{name}/count", openapi_extra=schema.collection_request(models.CountBody, where=_WHERE)
)
async def count_rows(request: Request, name: _Name) -> replies.Counted:
    """Counts the rows that match."""
    collection, body = await _receive(request, name)

    def count() -> int:
        where = parse_filter(decoding.decode_count(body))
        return collection.count(where)

    return replies.Counted(count=await asyncio.to_thread(count))


@router.post(
    "/v1/collections/{name}/matrix",
    status_code=201,
    response_model=replies.Exported,
    openapi_extra=schema.collection_request(models.MatrixBody, name="corpus"),
)
async def export_matrix(request: Request, name: _Name) -> Response:
    """Stores the vectors of the rows that match as an ordinary matrix, and gives each row's id."""
    exchange, (collection, body) = exchange_of(request), await _receive(request, name)

    def export() -> Response:
        matrix_name, where = decoding.decode_matrix(body)
        matrix, ids = to_matrix(collection, exchange.service.matrices, matrix_name, parse_filter(where))
        location = exchange.location(f"/v1/matrices/{matrix.id}")
        return Response(replies.encode_exported(matrix, ids), 201, location, "application/json")

    return await asyncio.to_thread(export)


DIRECT_ROUTES = {"/v1/collections/{name}/search": search_rows, "/v1/collections/{name}/upsert": upsert_rows}
