"""Receives part of a large body straight into its place. The parser and ASGI would copy it five times."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Filler(asyncio.BufferedProtocol):
    """Stands in for a connection's own protocol until one window is full."""

    def __init__(self, owner: HttpToolsProtocol, window: memoryview, on_bytes: Callable[[int], None]) -> None:
        self._owner, self._rest, self._on_bytes = owner, window, on_bytes
        self._over = asyncio.Event()

    async def fill(self) -> bool:
        """Waits until the window is full. Returns False if the connection was lost first."""
        self._hand_to(self)
        self._owner.flow.resume_reading()
        try:
            await self._over.wait()
            return not self._rest
        finally:
            if not self._owner.transport.is_closing():
                self._hand_to(self._owner)
            self._rest = memoryview(b"")  # uvloop keeps this object, and even an empty view keeps the body

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        self._rest = self._rest[nbytes:]
        self._on_bytes(nbytes)
        if not self._rest:
            self._owner.flow.pause_reading()
            self._over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.connection_lost(exc)
        self._over.set()

    def pause_writing(self) -> None:
        self._owner.pause_writing()

    def resume_writing(self) -> None:
        self._owner.resume_writing()

    def _hand_to(self, protocol: Any) -> None:
        self._owner.flow.pause_reading()  # the event loop chooses how to read when reading starts
        self._owner.transport.set_protocol(protocol)
