"""`pack` and `unpack`."""

from collections.abc import Callable, Sequence
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul._contract.wire import query
from tilemul._contract.wire.messages import WireOperand
from tilemul._http.channel import Channel, target
from tilemul._http.transport import Request
from tilemul._sdk import arguments
from tilemul._sdk.calls.bodies import Destination, file_of, post, report_header_notes, result_of
from tilemul._sdk.operands import OperandLike


async def pack(
    channel: Channel, x: OperandLike, tile: Sequence[int], inner: bool, outer: bool, pad: float
) -> Array:
    return await _move(channel, "pack", lambda: arguments.to_pack(x, tile, inner, outer, pad))


async def unpack(channel: Channel, x4: OperandLike, shape: Sequence[int], inner: bool, outer: bool) -> Array:
    return await _move(channel, "unpack", lambda: arguments.to_unpack(x4, shape, inner, outer))


async def _move(
    channel: Channel, route: str, prepare: Callable[[], tuple[WireOperand, dict[str, Any]]]
) -> Array:
    content, parameters = await channel.transport.compute(prepare)
    if isinstance(content, str):
        request = Request("POST", target(route, x=content, **query.encode(parameters)))
    else:
        request = post(target(route, **query.encode(parameters)), file_of(content))
    reply = await channel.fetch(request)
    report_header_notes(reply)
    moved: Array = result_of(reply, Destination())
    return moved
