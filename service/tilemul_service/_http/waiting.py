"""Waits for a product on behalf of a client that may hang up."""

import asyncio
import time

from starlette.requests import ClientDisconnect, Request

from tilemul_service._http.exchange import Exchange
from tilemul_service._requests.products import AcceptedProduct

_UNWATCHED_SECONDS = 0.05  # watching takes a task, which most products finish without


async def finishes(request: Request, accepted: AcceptedProduct, seconds: float | None = None) -> bool:
    """Whether the run ends in that time. A hang-up cancels it. The body must have been read."""
    unwatched = _UNWATCHED_SECONDS if seconds is None else min(seconds, _UNWATCHED_SECONDS)
    if await accepted.finished_within(unwatched):
        return True

    async def cancel_on_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        accepted.cancel()

    watcher = asyncio.create_task(cancel_on_hang_up())
    try:
        finished = await accepted.finished_within(None if seconds is None else seconds - unwatched)
        if watcher.done():
            raise ClientDisconnect
        return finished
    finally:
        watcher.cancel()


def timing_header(exchange: Exchange, accepted: AcceptedProduct, decode_seconds: float) -> dict[str, str]:
    """Where the wait went. It also counts the decoding, the one stage that the product does not see."""
    exchange.service.metrics.count_stages({"decode": decode_seconds})
    total_seconds = time.perf_counter() - exchange.began
    stages = {"decode": decode_seconds, **accepted.stage_seconds, "total": total_seconds}
    timings = [f"{name};dur={seconds * 1e3:.3f}" for name, seconds in stages.items()]
    return {"server-timing": ", ".join(timings)}
