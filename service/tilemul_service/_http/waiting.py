"""Waits for a product, or for work in a thread, on behalf of a client that may hang up."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

from tilemul_service._http.exchange import Exchange, service_of
from tilemul_service._requests.products import AcceptedProduct, stopping_error

_T = TypeVar("_T")

_UNWATCHED_SECONDS = 0.05  # watching takes a task, which most products finish without


async def finishes(request: Request, accepted: AcceptedProduct, seconds: float | None = None) -> bool:
    """Waits for the product, and returns whether it ended in that time.

    A hang-up cancels it. The body must have been read."""
    unwatched = _UNWATCHED_SECONDS if seconds is None else min(seconds, _UNWATCHED_SECONDS)
    if await accepted.finished_within(unwatched):
        return True

    async def cancel_on_hang_up() -> None:
        await _hang_up(request)
        accepted.cancel()

    watcher = asyncio.create_task(cancel_on_hang_up())
    try:
        finished = await accepted.finished_within(None if seconds is None else seconds - unwatched)
        if watcher.done():
            raise ClientDisconnect
        return finished
    finally:
        watcher.cancel()


async def in_thread_while_wanted(request: Request, work: Callable[[Callable[[], None]], _T]) -> _T:
    """Run `work(check_wanted)` in a thread. The body must have been read.

    `check_wanted()` raises once the client has hung up, or the server is stopping.
    """
    products, abandoned = service_of(request).products, threading.Event()

    def check_wanted() -> None:
        if abandoned.is_set():
            raise ClientDisconnect
        if products.stopped:
            raise stopping_error()

    watcher = asyncio.create_task(_hang_up(request))
    watcher.add_done_callback(lambda _: abandoned.set())
    try:
        return await asyncio.to_thread(work, check_wanted)
    finally:
        watcher.cancel()


async def computed(work: Callable[[], _T], *, on_loop: bool) -> _T:
    """Does short work on the event loop, and other work in a thread."""
    return work() if on_loop else await asyncio.to_thread(work)


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def timing_header(
    exchange: Exchange, stage_seconds: Mapping[str, float], decode_seconds: float
) -> dict[str, str]:
    """The `Server-Timing` header. Also counts the decoding, the one stage that the product does not see."""
    exchange.service.metrics.count_stages({"decode": decode_seconds})
    stages = {"decode": decode_seconds, **stage_seconds, "total": time.perf_counter() - exchange.began}
    return {"server-timing": ", ".join([f"{name};dur={1e3 * took:.3f}" for name, took in stages.items()])}
