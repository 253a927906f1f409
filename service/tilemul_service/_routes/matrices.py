"""`/v1/matrices`, `/v1/names` and `/v1/prune`."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import Field

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.names import NAME_PATTERN, check_name
from tilemul._contract.records import Matrix
from tilemul._contract.reports import Pruned
from tilemul_service._http.bodies import CURL_ADVICE, is_json, may_have_lost_line_breaks, receive_body
from tilemul_service._http.decoding import load_json, read_file, typed
from tilemul_service._http.exchange import Exchange, exchange_of, service_of
from tilemul_service._http.negotiation import choose_form
from tilemul_service._http.paging import AFTER, Limit, Page
from tilemul_service._http.replies import download_response, model_response
from tilemul_service._http.waiting import in_thread_while_wanted
from tilemul_service._routes import schema
from tilemul_workers._store.content_files import TENSOR

router = APIRouter(tags=["matrices"])

_Ref = Annotated[str, Path(description="A name or an id.", examples=["weights"])]


class _Upload(FileOptions):
    name: str | None = Field(
        None, description="Reusing a name moves it. Without one, it stays until deleted."
    )
    dtype: str | None = Field(None, description="Convert to this type. JSON and CSV are otherwise float64.")
    id: str | None = Field(None, description="With an empty body: store this known content again.")


def created_response(exchange: Exchange, matrix: Matrix, headers: dict[str, str]) -> Response:
    return model_response(matrix, 201, headers | exchange.location(f"/v1/matrices/{matrix.id}"))


@router.post("/v1/matrices", status_code=201, response_model=Matrix, openapi_extra=schema.FILE_REQUEST)
async def put(request: Request, upload: Annotated[_Upload, Query()]) -> Response:
    """Stores the matrix in a file.

    It may be .npy, .npz, safetensors, Parquet, .fvecs, .bvecs, .fbin, Matrix Market, CSV, TSV or JSON.
    """
    exchange, service = exchange_of(request), service_of(request)
    if upload.name is not None:
        check_name(upload.name)
    dtype = None if upload.dtype is None else supported_dtype(upload.dtype)
    body = await receive_body(request)
    if upload.id is not None:
        if len(body) or upload.dtype or upload.given():
            raise InvalidRequestError(
                "`id` stores known content as it is, so send no body, dtype or file option"
            )
        known = await asyncio.to_thread(service.matrices.put_known, upload.id, upload.name)
        return created_response(exchange, known, {})
    reading = await read_file(request, body, upload)

    def store(check_wanted: Callable[[], None]) -> Matrix:
        data = typed(service, reading, dtype)
        check_wanted()
        return service.matrices.put(data, upload.name)

    matrix = await in_thread_while_wanted(request, store)
    notes = reading.notes
    is_one_text_row = not reading.typed and not is_json(body) and matrix.shape[0] == 1
    if is_one_text_row and may_have_lost_line_breaks(exchange, body):
        notes = [*notes, f"the file was read as one line. If it has more: {CURL_ADVICE}"]
    return created_response(exchange, matrix.model_copy(update={"notes": list(notes)}), {})


@router.get("/v1/matrices")
async def list_matrices(
    request: Request, limit: Limit = 100, after: Annotated[str | None, Query(description=AFTER)] = None
) -> Page[Matrix]:
    """Lists each name in order, and then each content that has none."""
    items, following = await asyncio.to_thread(service_of(request).matrices.page, limit, after)
    return Page(items=items, next=following)


@router.get("/v1/matrices/{ref}")
async def get_matrix(request: Request, ref: _Ref) -> Matrix:
    return service_of(request).matrices.describe(ref)


@router.delete("/v1/matrices/{ref}", status_code=204)
async def delete_matrix(request: Request, ref: _Ref) -> None:
    """Deletes a name, and with the last name the content. An id can be deleted only when it has no names."""
    await asyncio.to_thread(service_of(request).matrices.delete, ref)


@router.get("/v1/matrices/{ref}/data", responses=schema.DOWNLOAD)
async def download_matrix(request: Request, ref: _Ref) -> Response:
    """The matrix as .npy, or as safetensors where .npy cannot hold it. `Accept` and `Range` apply."""
    exchange = exchange_of(request)
    content = exchange.service.matrices.hold(ref)
    exchange.cleanups.append(content.release)
    data = (await asyncio.to_thread(content.load)).data
    form = choose_form(exchange.header(b"accept"), [data.dtype], in_json=False, sparse=isinstance(data, Csr))
    return await download_response(exchange, {TENSOR: data}, form, content.id)


@router.put("/v1/names/{name}", openapi_extra=schema.NAME_REQUEST)
async def name_matrix(
    request: Request, name: Annotated[str, Path(json_schema_extra={"pattern": NAME_PATTERN})]
) -> Matrix:
    """Gives stored content a name, or moves the name to it."""
    service = service_of(request)
    match await asyncio.to_thread(load_json, service, await receive_body(request)):
        case {"id": str(id), **others} if not others:
            return await asyncio.to_thread(service.matrices.put_known, id, name)
    raise InvalidRequestError('the body must be {"id": ID}, with the id of a stored matrix')


@router.post("/v1/prune")
async def prune(request: Request) -> Pruned:
    """Removes the content that only its grace period keeps. What a request or job is using stays."""
    return await asyncio.to_thread(service_of(request).matrices.prune)
