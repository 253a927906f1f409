"""Uploads of CSV: whether a row's width matters, what others wait, and how soon a hang-up stops one."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import psutil

import tilemul
from benchmarks.harness import check, normal, shown

_WIDTHS = (100, 1, 10_000)  # the first is what the others are compared with
_CELLS = {"digits": "{:.0f}", "decimals": "{:.6f}"}
_IDLE_SECONDS = 0.05


def _table(megabytes: int, width: int, form: str) -> tuple[bytes, np.ndarray]:
    """A file of about that size, and the rows that it repeats."""
    rows = [list(map(form.format, row)) for row in np.abs(normal(max(_WIDTHS) // width, width)) + 2]
    piece = "".join(",".join(row) + "\n" for row in rows).encode()
    return piece * (megabytes * 10**6 // len(piece)), np.array(rows, np.float64)


def _cpu_seconds() -> float:
    """Of the server, which is this process's only child."""
    [server] = psutil.Process().children()
    return sum(server.cpu_times()[:2])


def _send(tm: tilemul.Client, file: bytes) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(tm.url).netloc)
    connection.request("POST", "/v1/matrices?name=table", file)
    return connection


def _upload(tm: tilemul.Client, file: bytes) -> float:
    """The server's CPU time."""
    start, connection = _cpu_seconds(), _send(tm, file)
    assert connection.getresponse().status == 201
    connection.close()
    return _cpu_seconds() - start


def _longest_wait(tm: tilemul.Client, file: bytes) -> float:
    """Of small products that are asked for throughout an upload."""
    x, waits = normal(8, 8), []
    tm.matmul(x, x)
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(_upload, tm, file)
        while not upload.done():
            start = time.perf_counter()
            tm.matmul(x, x)
            waits.append(time.perf_counter() - start)
        upload.result()
    return max(waits)


def _seconds_to_stop(tm: tilemul.Client, file: bytes) -> float:
    """From a hang-up during the reading until the server is idle."""
    connection = _send(tm, file)
    time.sleep(0.1)
    connection.close()
    start, used = time.perf_counter(), -1.0
    while used < (used := _cpu_seconds()):
        time.sleep(_IDLE_SECONDS)
    return time.perf_counter() - start - _IDLE_SECONDS


def tables(tm: tilemul.Client) -> None:
    print(
        "\n## Uploading CSV\n\n| file | server CPU | against 100 columns | others' longest wait | stops in |"
    )
    print("|---" * 5 + "|")
    _upload(tm, b"1\n")
    for megabytes in (10, 100):
        for name, form in _CELLS.items():
            costs = []
            for width in _WIDTHS:
                file, rows = _table(megabytes, width, form)
                costs.append(_upload(tm, file))
                check(tm.matrix("table").download()[-len(rows) :], rows)
                wait, stop = _longest_wait(tm, file), _seconds_to_stop(tm, file)
                cells = [shown(costs[-1]), f"{costs[-1] / costs[0]:.2f}x", shown(wait), shown(stop)]
                print(f"| {megabytes} MB of {name}, {width:,} to a row | {' | '.join(cells)} |", flush=True)


SUITES = {"tables": tables}
CONTEXT = tilemul.local
