"""`pack` and `unpack`."""

import operator
from collections.abc import Sequence
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.wire import query
from tilemul._contract.wire.messages import WireOperand
from tilemul._http.channel import Channel, target
from tilemul._http.transport import Request
from tilemul._sdk.calls.bodies import Destination, file_of, post, report_header_notes, result_of
from tilemul._sdk.operands import OperandLike, resolve


async def pack(
    channel: Channel, x: OperandLike, tile: Sequence[int], inner: bool, outer: bool, pad: float
) -> Array:
    content, transposed = await channel.transport.compute(lambda: resolve(x, "x"))
    tile = _pair(tile, "tile")
    if transposed:  # the tiles of a transpose are the transposed tiles, in transposed order
        tile, inner, outer = tile[::-1], not inner, not outer
    return await _move(
        channel, "pack", content, tile=tile, transpose_inner=inner, transpose_outer=outer, pad=pad
    )


async def unpack(channel: Channel, x4: OperandLike, shape: Sequence[int], inner: bool, outer: bool) -> Array:
    content, transposed = await channel.transport.compute(lambda: resolve(x4, "x4"))
    shape = _pair(shape, "shape")
    inner = bool(inner) != transposed  # .T swaps the last two axes, which are a tile's
    return await _move(channel, "unpack", content, shape=shape, transpose_inner=inner, transpose_outer=outer)


def _pair(sizes: Any, name: str) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, sizes)
    except (TypeError, ValueError):
        raise InvalidRequestError(f"{name} must be two whole numbers, not {repr(sizes)[:60]}") from None
    return rows, columns


async def _move(channel: Channel, route: str, content: WireOperand, **parameters: Any) -> Array:
    if isinstance(content, str):
        request = Request("POST", target(route, x=content, **query.encode(parameters)))
    else:
        request = post(target(route, **query.encode(parameters)), file_of(content))
    reply = await channel.fetch(request)
    report_header_notes(reply)
    moved: Array = result_of(reply, Destination())
    return moved
