"""A load generator that takes little CPU, since it shares the server's cores. Requests are encoded once."""

import asyncio
import contextlib
import time
import urllib.parse
from collections.abc import AsyncIterator
from dataclasses import dataclass


def request(path: str, body: bytes) -> bytes:
    """A whole POST to `/v1/path`."""
    head = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nAccept: application/x-safetensors\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass(frozen=True)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def post(self, request: bytes) -> bytes:
        """Sends a request, and returns the reply's body."""
        self.writer.write(request)
        head = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        assert head.startswith(b"http/1.1 200"), head
        return await self.reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0]))


@contextlib.asynccontextmanager
async def connect(url: str) -> AsyncIterator[Connection]:
    address = urllib.parse.urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with contextlib.closing(writer):
        yield Connection(reader, writer)


async def post_for(seconds: float, url: str, requests: list[bytes], pace_seconds: float = 0) -> list[float]:
    """Sends the requests in turn on one connection, for so many seconds. Returns each one's time."""
    async with connect(url) as connection:
        times, began = [], time.perf_counter()
        while (start := time.perf_counter()) < began + seconds:
            await connection.post(requests[len(times) % len(requests)])
            times.append(time.perf_counter() - start)
            if pace_seconds:
                await asyncio.sleep(began + len(times) * pace_seconds - time.perf_counter())
    return times
