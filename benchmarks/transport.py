"""Whether the SDK's own reader of replies is worth keeping: it must save a tenth of a small request.

The rival is the same SDK over `http.client` whole, with every advantage that it can have: one kept-alive
connection, no pool, and the head and body in one write.
"""

import http.client
import statistics
import time
from collections.abc import Callable

import psutil

import tilemul
from benchmarks.harness import check, heading, normal, race, row
from tilemul._http.blocking import BlockingTransport
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import Request, Response

_GOAL = 1 / 0.9
_CPU_ROUNDS, _CALLS_A_ROUND = 15, 200


class _StandardResponse(Response):
    def __init__(self, reply: http.client.HTTPResponse) -> None:
        self.status, self._reply = reply.status, reply
        self.headers = {name.lower(): value for name, value in reply.headers.raw_items()}

    async def read_into(self, window: memoryview) -> int:
        return self._reply.readinto(window)

    async def close(self) -> None:
        self._reply.close()


class _StandardTransport(BlockingTransport):
    def __init__(self, endpoint: Endpoint, timeout: float | None) -> None:
        super().__init__(endpoint, timeout)
        self._connection = http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=timeout)
        self._headers = endpoint.headers
        # `request` writes the head and the body apart, which would wake the server twice.
        self._written: list[bytes] = []
        self._connection.send = self._written.append
        self._connection.connect()

    async def send(self, request: Request) -> _StandardResponse:
        body = b"".join(request.body.chunks())
        self._connection.request(request.method, request.target, body, {**self._headers, **request.headers})
        self._connection.sock.sendall(b"".join(self._written))
        self._written.clear()
        return _StandardResponse(self._connection.getresponse())

    async def close(self) -> None:
        self._connection.close()


class _StandardClient(tilemul.Client):
    _transport = _StandardTransport


def _cpu_seconds(call: Callable[[], object], server_clock: int) -> tuple[float, float]:
    """What one call costs the caller and the server."""
    caller, server = time.thread_time(), time.clock_gettime(server_clock)
    for _ in range(_CALLS_A_ROUND):
        call()
    spent = time.thread_time() - caller, time.clock_gettime(server_clock) - server
    return spent[0] / _CALLS_A_ROUND, spent[1] / _CALLS_A_ROUND


def _server_clock() -> int:
    """Linux's clock for the CPU time of the server, which is this process's only child."""
    [server] = psutil.Process().children()
    return (~server.pid << 3) | 2


def transport(tm: tilemul.Client) -> None:
    heading("SDK: its own reader of replies, against `http.client` whole")
    x, weights = normal(1, 64), normal(64, 64, seed=1)
    stored = tm.put(weights)
    with _StandardClient(tm.url) as standard:
        sides = {"ours": lambda: tm.matmul(x, stored), "http.client": lambda: standard.matmul(x, stored)}
        for call in sides.values():
            check(call(), x @ weights)
        outcome = race(sides["ours"], {"http.client": sides["http.client"]}, rounds=15)
        row("1 x 64 x 64", outcome, round(_GOAL, 2))
        clock = _server_clock()
        rounds = [[_cpu_seconds(call, clock) for call in sides.values()] for _ in range(_CPU_ROUNDS)]
    print("\n| CPU time a request | caller | server |\n|---|---|---|")
    for name, costs in zip(sides, zip(*rounds, strict=True), strict=True):
        caller, server = (statistics.median(part) * 1e6 for part in zip(*costs, strict=True))
        print(f"| {name} | {caller:.0f} us | {server:.0f} us |")
    saved = [1 - sum(ours) / sum(theirs) for ours, theirs in rounds]
    print(
        f"\nOurs saves {statistics.median(saved):.0%} of the CPU time ({min(saved):.0%} to {max(saved):.0%})."
    )


SUITES = {"transport": transport}
CONTEXT = tilemul.local
