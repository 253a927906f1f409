"""The whole service, through HTTP and the SDK. The large operand is stored and warm."""

import contextlib
import http.client
import io
import logging
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilemul
from benchmarks.engine import random_csr
from benchmarks.hardware import THREADS
from benchmarks.harness import Outcome, check, compare, dense_limit, heading, normal, row, shown

_WRK_SCRIPT = """
function init(arguments)
    wrk.method, wrk.body = "POST", io.open(arguments[1], "rb"):read("*a")
    wrk.headers["Content-Type"] = "application/x-npy"
end
"""


@contextlib.contextmanager
def _plain_endpoint() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--port", str(port), "--log-level", "warning", "--timeout-keep-alive", "600"]
    process = subprocess.Popen([sys.executable, "-m", "uvicorn", "benchmarks.plain_endpoint:app", *flags])
    try:
        while process.poll() is None:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield port
    finally:
        process.terminate()
        process.wait()


def _post(connection: http.client.HTTPConnection, x: np.ndarray) -> np.ndarray:
    body = io.BytesIO()
    np.save(body, x)
    connection.request("POST", "/v1/matmul", body.getvalue())
    return np.load(io.BytesIO(connection.getresponse().read()))


def _seconds_a_request(url: str, folder: Path) -> float:
    command = ["wrk", "-t1", "-c32", "-d3s", "-s", folder / "post.lua", url, "--", folder / "row.npy"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    time.sleep(0.5)
    return 1 / float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def _many_connections(url: str, plain_url: str) -> None:
    if not shutil.which("wrk"):
        print("| 32 connections: not run, since wrk is not installed | | | | | |")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "post.lua").write_text(_WRK_SCRIPT)
        np.save(folder / "row.npy", normal(1, 4096))
        rounds = [[_seconds_a_request(each, folder) for each in (url, plain_url)] for _ in range(3)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    outcome = Outcome(ours, "FastAPI + NumPy", theirs, [plain / own for own, plain in rounds])
    row("single rows from 32 connections, time a request", outcome, 4)


def skinny(tm: tilemul.Client) -> None:
    heading("Service: float32 against a stored 4096 x 4096")
    x, weights = normal(8, 4096), normal(4096, 4096, seed=1)
    stored, limit = tm.put(weights, "weights"), dense_limit(8, 4096, 4096, "float32")
    in_process = {"NumPy in process": lambda: x @ weights}
    compare(
        '8 rows, `placement="workers"`',
        lambda: tm.matmul(x, stored, placement="workers"),
        in_process,
        1,
        limit,
    )
    with _plain_endpoint() as port:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        compare("8 rows", lambda: x @ stored, {"FastAPI + NumPy": lambda: _post(connection, x)}, 2, limit)
        _many_connections(f"{tm.url}/v1/matmul?b=weights", f"http://127.0.0.1:{port}/v1/matmul")


def dask(tm: tilemul.Client) -> None:
    import dask.array
    import distributed

    heading("Service: against Dask distributed, with operands persisted in the best of several chunkings")
    x, a, b = normal(8, 4096), normal(4096, 4096), normal(4096, 4096, seed=1)
    left, right = tm.put(a), tm.put(b)
    cluster = {"n_workers": THREADS, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**cluster, silence_logs=logging.ERROR) as local,
        distributed.Client(local) as client,
    ):

        def persisted(matrix: np.ndarray, chunks: tuple[int, int]):
            array = client.persist(dask.array.from_array(matrix, chunks))
            distributed.wait(array)
            return array

        edges = sorted({4096 // THREADS, 1024})
        wide = {edge: persisted(b, (4096, edge)) for edge in [4096, *edges]}
        rivals = {
            f"Dask, {edge} columns": lambda w=w: (dask.array.from_array(x, -1) @ w).compute()
            for edge, w in wide.items()
        }
        compare("8 x 4096 x 4096", lambda: x @ right, rivals, 10)
        tall = {edge: persisted(a, (edge, 4096)) for edge in edges}
        rivals = {
            f"Dask, {rows} x {columns}": lambda rows=rows, columns=columns: (
                tall[rows] @ wide[columns]
            ).compute()
            for rows in edges
            for columns in (rows, 4096)
        }
        compare("4096 cubed", lambda: left @ right, rivals, 1.3, rounds=5)


def sparse_service(tm: tilemul.Client) -> None:
    heading("Service: sparse")
    matrix, dense = random_csr(4096, 0.1), normal(4096, 256)
    stored = tm.put(matrix)
    compare(
        "CSR 4096 x 4096 at 10%, x 256 columns",
        lambda: stored @ dense,
        {"SciPy in process": lambda: matrix @ dense},
        3,
    )


def cold(_: tilemul.Client) -> None:
    print("\n## Cold start, median of three\n\n| step | time |\n|---|---|")
    x, weights, runs = normal(8, 4096), normal(4096, 4096, seed=1), []
    for _round in range(3):
        marks = [time.perf_counter()]
        with tilemul.local() as tm:
            marks.append(time.perf_counter())
            stored = tm.put(weights)
            marks.append(time.perf_counter())
            first = x @ stored
            marks.append(time.perf_counter())
        runs.append(np.diff([*marks, time.perf_counter()]))
        check(first, x @ weights)
    steps = "start a server", "store 64 MiB", "first 8 x 4096 x 4096, with its packing", "stop"
    for step, seconds in zip(steps, np.median(runs, axis=0), strict=True):
        print(f"| {step} | {shown(seconds)} |")


SUITES = {suite.__name__: suite for suite in (skinny, dask, sparse_service, cold)}
CONTEXT = tilemul.local
