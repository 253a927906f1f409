"""What a request costs the server in CPU time as the queue grows, and as k grows."""

import asyncio
import io
import time

import numpy as np
import psutil

import tilemul
from benchmarks.harness import normal, shown

_REQUESTS = 6000


def _server_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


async def _crowd(port: int, connections: int) -> None:
    np.save(body := io.BytesIO(), normal(1, 64))

    async def ask(bias: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST /v1/matmul?b=crowd&bias={bias} HTTP/1.1\r\nHost: localhost\r\n"
        for _ in range(_REQUESTS // connections):
            writer.write(f"{head}Content-Length: {body.tell()}\r\n\r\n".encode() + body.getvalue())
            assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
            await reader.readexactly(body.tell())
        writer.close()

    await asyncio.gather(*map(ask, range(connections)))


def queue(tm: tilemul.Client) -> None:
    print("\n## 1 x 64 x 64, each connection with its own bias")
    print("\n| connections | server's CPU a request |\n|---|---|")
    tm.put(normal(64, 64), "crowd")
    for connections in (10, 200, 1000):
        before = _server_seconds()
        asyncio.run(_crowd(int(tm.url.rpartition(":")[2]), connections))
        print(f"| {connections:,} | {shown((_server_seconds() - before) / _REQUESTS)} |", flush=True)


def large_k(tm: tilemul.Client) -> None:
    print("\n## 64 queries, k = n, depth 384: CPU time")
    print("\n| n | top-k | the product and `argsort` |\n|---|---|---|")
    for count in (10_000, 100_000):
        queries, stored = normal(64, 384), tm.put(normal(count, 384)).T
        sides = (
            lambda queries=queries, stored=stored, count=count: tm.topk(queries, stored, count)[1],
            lambda queries=queries, stored=stored: np.argsort(-(queries @ stored)),
        )
        assert (sides[0]() == sides[1]()).mean() > 0.99  # `argsort` breaks ties as it likes
        seconds = np.zeros(2)
        for _ in range(10):
            for index, call in enumerate(sides):
                before = _server_seconds() + time.process_time()
                call()
                seconds[index] += (_server_seconds() + time.process_time() - before) / 10
        print(f"| {count:,} | {shown(seconds[0])} | {shown(seconds[1])} |", flush=True)


SUITES = {suite.__name__: suite for suite in (queue, large_k)}
CONTEXT = tilemul.local
