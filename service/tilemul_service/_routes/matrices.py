"""`/v1/matrices`, `/v1/names` and `/v1/prune`."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import BY_CONTENT, FileOptions
from tilemul._contract.names import NAME_PATTERN, check_name
from tilemul._contract.raw import Buffer
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import Pruned
from tilemul_service._http.bodies import is_json, receive_body
from tilemul_service._http.conditions import entity_tag
from tilemul_service._http.decoding import load_json, read_file, typed
from tilemul_service._http.exchange import Exchange, exchange_of, service_of
from tilemul_service._http.paging import AFTER, Limit, Page
from tilemul_service._http.replies import array_response, download_response, model_response
from tilemul_service._http.waiting import in_thread_while_wanted
from tilemul_service._routes import schema
from tilemul_workers import TENSOR, Operand, take_diagonal, take_rows

router = APIRouter(tags=["matrices"])

_MOST_ROW_BYTES = 1 << 30  # in one reply, which is made in memory
_Ref = Annotated[str, Path(description="A name or an id.", examples=["weights"])]


class _Upload(FileOptions):
    name: str | None = Field(
        None, description="Reusing a name moves it. Without one, it stays until deleted."
    )
    dtype: str | None = Field(None, description="Convert to this type. JSON and CSV are otherwise float64.")
    id: str | None = Field(None, description="With an empty body: store this known content again.")
    location: str | None = Field(None, description="With an empty body: read the matrix at this location.")


def created_response(exchange: Exchange, matrix: MatrixRecord, headers: dict[str, str]) -> Response:
    return model_response(matrix, 201, headers | exchange.location(f"/v1/matrices/{matrix.id}"))


async def _read_location(request: Request, body: Buffer, upload: _Upload) -> Operand:
    if len(body):
        raise InvalidRequestError("give a file in the body, or `location`, not both")
    storage, allocate = service_of(request).storage, service_of(request).scratch.empty
    return await in_thread_while_wanted(
        request,
        lambda check: storage.loaded(
            storage.operand(str(upload.location), "x", upload, allocate), allocate, check
        ),
    )


@router.post("/v1/matrices", status_code=201, response_model=MatrixRecord, openapi_extra=schema.FILE_REQUEST)
async def put(request: Request, upload: Annotated[_Upload, Query()]) -> Response:
    """Stores the matrix in a file.

    It may be .npy, .npz, safetensors, GGUF, Parquet, Arrow IPC, .fvecs, .bvecs, .fbin, Matrix Market, CSV,
    TSV, word2vec or GloVe text, JSON or JSON Lines, and may be gzipped.
    """
    exchange, service = exchange_of(request), service_of(request)
    if upload.name is not None:
        check_name(upload.name)
    dtype = None if upload.dtype is None else supported_dtype(upload.dtype)
    body = await receive_body(request)
    if upload.id is not None:
        if len(body) or upload.dtype or upload.location or upload.given():
            raise InvalidRequestError(
                "`id` stores known content as it is, so send no body, dtype or file option"
            )
        known = await asyncio.to_thread(service.matrices.put_known, upload.id, upload.name, exchange.check_id)
        return created_response(exchange, known, {})
    reading = await (read_file if upload.location is None else _read_location)(request, body, upload)

    def store(check_wanted: Callable[[], None]) -> MatrixRecord:
        data = typed(service, reading, dtype)
        check_wanted()
        return service.matrices.put(data, upload.name, check=exchange.check_id)

    matrix = await in_thread_while_wanted(request, store)
    return created_response(exchange, matrix.model_copy(update={"notes": list(reading.notes)}), {})


@router.get("/v1/matrices")
async def list_matrices(
    request: Request, limit: Limit = 100, after: Annotated[str | None, Query(description=AFTER)] = None
) -> Page[MatrixRecord]:
    """Lists each name in order, and then each content that has none."""
    items, following = await asyncio.to_thread(service_of(request).matrices.page, limit, after)
    return Page(items=items, next=following)


@router.get("/v1/matrices/{ref}", response_model=MatrixRecord)
async def get_matrix(request: Request, ref: _Ref) -> Response:
    """Describes the matrix. Its `ETag` is its id, for `If-Match` on a later change."""
    exchange = exchange_of(request)
    matrix = exchange.service.matrices.describe(ref)
    tag = entity_tag(matrix.id)
    if exchange.conditions:
        exchange.conditions.check_read(tag)  # never 304, since its other names may have changed
    return model_response(matrix, 200, {"etag": tag})


@router.delete("/v1/matrices/{ref}", status_code=204)
async def delete_matrix(request: Request, ref: _Ref) -> None:
    """Deletes a name, and with the last name the content. An id can be deleted only when it has no names."""
    await asyncio.to_thread(service_of(request).matrices.delete, ref, exchange_of(request).check_id)


@router.get("/v1/matrices/{ref}/data", responses=schema.DOWNLOAD)
async def download_matrix(request: Request, ref: _Ref) -> Response:
    """The matrix as .npy, or as safetensors where .npy cannot hold it. `Accept` and `Range` apply."""
    exchange = exchange_of(request)
    id, data = await exchange.load(ref)
    return await download_response(exchange, {TENSOR: data}, exchange.form_for([data], in_json=False), id)


@router.post("/v1/matrices/{ref}/rows", responses={200: schema.ARRAYS}, openapi_extra=schema.ROWS_REQUEST)
async def take_matrix_rows(
    request: Request,
    ref: _Ref,
    transpose: Annotated[bool, Query(description="Take rows of the transpose.")] = False,
) -> Response:
    """Some rows of the matrix. The body is a vector of their numbers."""
    exchange, body = exchange_of(request), await receive_body(request)
    reading, (_, data) = await read_file(request, body, BY_CONTENT), await exchange.load(ref)

    def take() -> Array | Csr:
        max_bytes = min(exchange.service.settings.max_result_bytes, _MOST_ROW_BYTES)
        return take_rows(
            data, typed(exchange.service, reading, "int64"), transposed=transpose, max_bytes=max_bytes
        )

    rows = await asyncio.to_thread(take)
    return await array_response({"result": rows}, exchange.form_for([rows], in_json=is_json(body)), {})


@router.get("/v1/matrices/{ref}/diagonal", responses={200: schema.ARRAYS})
async def take_matrix_diagonal(
    request: Request,
    ref: _Ref,
    offset: Annotated[int, Query(description="Above 0, a diagonal to the right of the main one.")] = 0,
) -> Response:
    """A diagonal of the matrix, as a dense vector."""
    exchange = exchange_of(request)
    _, data = await exchange.load(ref)
    diagonal = await asyncio.to_thread(take_diagonal, data, offset)
    return await array_response({"result": diagonal}, exchange.form_for([diagonal], in_json=False), {})


@router.put("/v1/names/{name}", openapi_extra=schema.NAME_REQUEST)
async def name_matrix(
    request: Request,
    name: Annotated[str, Path(json_schema_extra={"pattern": NAME_PATTERN}, examples=["weights"])],
) -> MatrixRecord:
    """Gives stored content a name, or moves the name to it."""
    service = service_of(request)
    match await asyncio.to_thread(load_json, service, await receive_body(request)):
        case {"id": str(id), **others} if not others:
            return await asyncio.to_thread(
                service.matrices.put_known, id, name, exchange_of(request).check_id
            )
    raise InvalidRequestError('the body must be {"id": ID}, with the id of a stored matrix')


@router.post("/v1/prune")
async def prune(request: Request) -> Pruned:
    """Removes the content that only its grace period keeps. What a request or job is using stays."""
    return await asyncio.to_thread(service_of(request).matrices.prune)
