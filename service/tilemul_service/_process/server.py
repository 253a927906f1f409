"""Answers requests on a socket until it is told to drain or to stop.

A drain refuses new work while requests and running jobs finish. Unfinished jobs run at the next start.
"""

import asyncio
import contextlib
import functools
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from tilemul_service._http.connection import Connection
from tilemul_service._http.listener import Listener
from tilemul_service._logs import log
from tilemul_service._process.signals import Signals
from tilemul_service._routes.app import create_app
from tilemul_service._service import Service

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 0.5  # a drain waits this long after a job's end, for its client to ask for the result
_LAST_WORDS_SECONDS = 2
_BLOCKING_THREADS = 64  # they mostly wait for the disk, or for one another's check of a file


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours


async def answer(
    service: Service, listening: socket.socket, signals: Signals, on_ready: Callable[[], None]
) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS, "blocking"))
    config = uvicorn.Config(
        create_app(service),
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=service.settings.client_timeout_seconds,
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve(sockets=[]))
    connect = functools.partial(Connection, service, config, server.server_state)
    has_key = service.settings.api_key is not None
    listener = Listener(listening, connect, server.server_state.connections, checks_user=not has_key)
    sweeping = asyncio.create_task(service.sweep_forever())
    service.jobs.resume()
    service.collections.upkeep.start()
    gc.freeze()  # a full collection over all that the imports made would stall requests for 100 ms
    on_ready()

    def must_stop() -> bool:
        return signals.stop or service.cluster.failed.is_set() or serving.done()

    await _until(lambda: signals.drain or must_stop())
    # Only the usual ways to stop it are no news.
    level = logging.INFO if signals.last in (signal.SIGINT, signal.SIGTERM) else logging.WARNING
    failure = "the HTTP server failed" if serving.done() else "Ray failed"
    log(
        level, "stopping" if must_stop() else "draining", cause=signals.last.name if signals.last else failure
    )
    service.drain()
    await _drained(service, must_stop)
    service.products.stop()
    service.collections.context.stopped.set()
    sweeping.cancel()
    await _until(lambda: not service.jobs.running, _LAST_WORDS_SECONDS)
    listener.close()
    server.should_exit = True
    await serving


async def _drained(service: Service, must_stop: Callable[[], bool]) -> None:
    quiet_at = 0.0

    def is_idle() -> bool:
        nonlocal quiet_at
        if service.jobs.running:
            quiet_at = time.monotonic() + _QUIET_SECONDS
        return service.is_idle() and time.monotonic() > quiet_at

    await _until(lambda: must_stop() or is_idle(), service.settings.drain_seconds)


async def _until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
