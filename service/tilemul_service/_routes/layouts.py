"""`/v1/pack` and `/v1/unpack`."""

import asyncio

from fastapi import APIRouter, Request, Response

from tilemul_service._http.bodies import is_json, receive_body
from tilemul_service._http.decoding import decode, typed
from tilemul_service._http.exchange import exchange_of
from tilemul_service._http.negotiation import choose_form
from tilemul_service._http.replies import array_response, notes_header
from tilemul_service._routes import schema
from tilemul_workers import Operand, Pack, Unpack, move, parse_tiling

router = APIRouter(tags=["layouts"])


@router.post("/v1/pack", openapi_extra=schema.layout_request(Pack), responses={200: schema.ARRAYS})
async def pack(request: Request) -> Response:
    """Cuts the matrix `x` into tiles, and returns that 4-D form."""
    return await _move(request, Pack)


@router.post("/v1/unpack", openapi_extra=schema.layout_request(Unpack), responses={200: schema.ARRAYS})
async def unpack(request: Request) -> Response:
    """Turns the 4-D tiled array `x` back into a matrix, without its padding."""
    return await _move(request, Unpack)


async def _move(request: Request, model: type[Pack | Unpack]) -> Response:
    exchange = exchange_of(request)
    service, body = exchange.service, await receive_body(request)
    [x], given = await decode(request, body, ("x",))
    how = parse_tiling(model, given)
    x = Operand((await exchange.load(x))[1]) if isinstance(x, str) else x
    data = await asyncio.to_thread(typed, service, x, how.dtype)
    form = choose_form(exchange.header(b"accept"), [data.dtype], in_json=is_json(body))
    result = await asyncio.to_thread(
        move, data, how, service.settings.max_result_bytes, service.scratch.empty
    )
    return await array_response({"result": result}, form, notes_header(x.notes))
