"""What a request costs the server in CPU time as the queue grows, and as k grows."""

import asyncio
import contextlib
import time

import numpy as np
import psutil

import tilemul
from benchmarks import load
from benchmarks.harness import check, normal, shown
from tilemul._contract.wire import messages

_REQUESTS = 4000


def cpu_seconds_a_request(tm: tilemul.Client, connections: int) -> float:
    """The server's CPU time for a 1 x 64 x 64, among connections that each have their own bias and clamp.

    Connecting is left out. Each connection's last reply is checked.
    """
    x, weights, biases = normal(1, 64), normal(64, 64), normal(connections, 64, seed=1)
    tm.put(weights, "crowd")
    lows = (-1 - np.arange(connections) / connections).tolist()
    bodies = [
        messages.encode_request(x, "crowd", {"bias": bias, "clamp": (low, None)})
        for bias, low in zip(biases, lows, strict=True)
    ]
    requests, turns = [load.request("matmul", bytes(body)) for body in bodies], _REQUESTS // connections

    async def ask(connection: load.Connection, request: bytes) -> bytes:
        return [await connection.post(request) for _ in range(turns)][-1]

    async def crowd() -> tuple[float, list[bytes]]:
        async with contextlib.AsyncExitStack() as stack:
            opened = [await stack.enter_async_context(load.connect(tm.url)) for _ in requests]
            await asyncio.gather(*map(load.Connection.post, opened, requests))
            before = _server_seconds()
            replies = await asyncio.gather(*map(ask, opened, requests))
            return _server_seconds() - before, replies

    seconds, replies = asyncio.run(crowd())
    for reply, bias, low in zip(replies, biases, lows, strict=True):
        check(messages.decode_reply(reply)["result"], np.maximum(x @ weights + bias, low))
    return seconds / (turns * connections)


def _server_seconds() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def queue(tm: tilemul.Client) -> None:
    print("\n## 1 x 64 x 64, each connection with its own bias and clamp")
    print("\n| connections | server's CPU a request |\n|---|---|")
    for connections in (10, 200, 1000):
        print(f"| {connections:,} | {shown(cpu_seconds_a_request(tm, connections))} |", flush=True)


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
