"""What large JSON costs the server, and the others who use it meanwhile. Linux only."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tilemul
from benchmarks.harness import normal, shown
from benchmarks.memory import proc_bytes
from tests.servers import Server, running_server
from tests.wire import connect

MEGABYTES = (10, 100)
MOST_GROWTH, MOST_WAIT_SECONDS = 10, 0.1
# The items of the outer list: how the table names them, their text, and their shape.
COLUMN = ("`[[1],[1],...]`", "[1]", (1,))
ROWS = ("rows of 384 floats", str(normal(384).tolist()), (384,))
FLAT = ("`[1,1,...]`", "1", ())
LARGE = ("64-bit integers", "[9007199254740993]", (1,))
CASES = [
    *(("upload", items) for items in (COLUMN, ROWS, FLAT, LARGE)),
    *((way, COLUMN) for way in ("product", "pack", "inference")),
]


def _request(way: str, item: str, shape: tuple[int, ...], nbytes: int) -> tuple[str, bytes, list[int]]:
    """The path, a body of about that size, and the shape that the reply must show."""
    count = nbytes // (len(item) + 1)
    data = f"[{f'{item},' * (count - 1)}{item}]"
    tensor = f'{{"name":"A","datatype":"FP32","shape":[{count},1],"data":{data}}}'
    path, body, result = {
        "upload": (f"/v1/matrices?name=large{'&dtype=int64' * (item == LARGE[1])}", data, [count, *shape]),
        "product": ("/v1/matmul", f'{{"a":{data},"b":"one","store_as":"large"}}', [count, 1]),
        "pack": ("/v1/pack", f'{{"x":{data},"tile":[1,1],"dtype":"int8"}}', [count, 1, 1, 1]),
        "inference": (
            "/v2/models/one/infer",
            f'{{"inputs":[{tensor}],"parameters":{{"binary_data_output":true}}}}',
            [count, 1],
        ),
    }[way]
    return path, body.encode(), result


def _measure(server: Server, path: str, body: bytes, shape: list[int]) -> tuple[float, float, float, float]:
    """Seconds, the growth of peak memory in bytes, and the longest waits of a small product and /healthz."""
    pid, x = server.process.pid, normal(1, 64)
    with tilemul.Client(server.url) as tm, connect(server) as http, connect(server) as sender:
        tm.put(np.ones((1, 1), np.float32), name="one")
        small = tm.put(normal(64, 64))
        probes = (lambda: tm.matmul(x, small), lambda: http.get("/healthz").raise_for_status())
        waits = [0.0, 0.0]
        for probe in probes:
            probe()
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again from here
        before, began = proc_bytes(pid, "status", "VmRSS"), time.perf_counter()
        with ThreadPoolExecutor(1) as pool:
            pieces = (body[at : at + (1 << 20)] for at in range(0, len(body), 1 << 20))
            headers = {"content-length": str(len(body))} | (
                {"accept": "application/x-npy"} if "pack" in path else {}
            )
            sent = pool.submit(sender.post, path, content=pieces, headers=headers, timeout=None)
            while not sent.done():
                for index, probe in enumerate(probes):
                    start = time.perf_counter()
                    probe()
                    waits[index] = max(waits[index], time.perf_counter() - start)
                time.sleep(0.02)
        seconds, growth = time.perf_counter() - began, proc_bytes(pid, "status", "VmHWM") - before
    start = sent.result().raise_for_status().content[:1000].replace(b" ", b"")
    assert ",".join(map(str, shape)).encode() in start, start
    return seconds, growth, *waits


def large_json(_: None) -> None:
    print(
        f"\n## Large JSON\n\nThe goals: under {MOST_GROWTH} times the body in memory and mapped files, and "
        f"no wait over {shown(MOST_WAIT_SECONDS)}.\n\n"
        f"| request | JSON | MB | time | peak memory | longest product | longest /healthz |\n{'|---' * 7}|"
    )
    for megabytes in MEGABYTES:
        for way, (name, item, shape) in CASES:
            path, body, result = _request(way, item, shape, megabytes * 10**6)
            # A server each, so that memory which an earlier case freed cannot hide what this one takes.
            with running_server("--workers", 1, "--max-json-bytes", "200MB") as server:
                seconds, growth, *waits = _measure(server, path, body, result)
            cells = [way, name, str(megabytes), shown(seconds)]
            cells.append(f"{growth / len(body):.1f}x" + ", **over**" * (growth > MOST_GROWTH * len(body)))
            cells += [shown(wait) + ", **over**" * (wait > MOST_WAIT_SECONDS) for wait in waits]
            print(f"| {' | '.join(cells)} |", flush=True)


SUITES = {"large_json": large_json}
CONTEXT = contextlib.nullcontext
