"""The embedded library: its start, the cost of a call, plain products against NumPy, and forked children."""

import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import tilemul
from benchmarks.harness import Outcome, compare, dense_limit, heading, normal, row
from benchmarks.memory import MIB, proc_bytes

_FIRST_PRODUCT = """
import numpy, tilemul
with tilemul.{}() as tm:
    print((numpy.ones((1, 64), "f") @ tm.put(numpy.ones((64, 64), "f")))[0, 0], flush=True)
"""


def _seconds_to_first_product(opener: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", _FIRST_PRODUCT.format(opener)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert float(process.stdout.readline()) == 64
        return time.perf_counter() - start


def embedded(tm: tilemul.Embedded) -> None:
    heading("Embedded")
    rounds = [[_seconds_to_first_product(opener) for opener in ("embedded", "local")] for _ in range(5)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    row("a new process's first product", Outcome(ours, "`local()`", theirs, [b / a for a, b in rounds]), 4)

    x, small = normal(1, 64), normal(64, 64)
    with tilemul.local() as server:
        here, there = tm.put(small), server.put(small)
        compare("float32 1 x 64 x 64, stored", lambda: x @ here, {"through HTTP": lambda: x @ there}, 10)

    x, weights = normal(1, 4096), normal(4096, 4096, seed=1)
    stored, limit = tm.put(weights), dense_limit(1, 4096, 4096, "float32")
    compare(
        "float32 1 x 4096 x 4096, stored", lambda: x @ stored, {"NumPy": lambda: x @ weights}, 0.95, limit
    )

    a, b, limit = normal(2048, 2048), normal(2048, 2048, seed=1), dense_limit(2048, 2048, 2048, "float32")
    case = "float32 2048 cubed, nothing stored"
    compare(case, lambda: tilemul.matmul(a, b), {"NumPy": lambda: a @ b}, 0.9, limit, rounds=15)

    p, q = np.random.default_rng(0).integers(-128, 128, (2, 512, 512), np.int8)
    rival = {
        "NumPy by way of float32": lambda: (p.astype(np.float32) @ q.astype(np.float32)).astype(np.int32)
    }
    compare("int8 512 cubed, nothing stored", lambda: tilemul.matmul(p, q), rival, 1, tolerance=0)


def forks(tm: tilemul.Embedded) -> None:
    weights, x = np.random.default_rng(0).random((4096, 65_536), np.float32), normal(8, 4096)
    stored = tm.put(weights)
    del weights
    expected, context = x @ stored, multiprocessing.get_context("fork")
    used, measured = context.Barrier(5), context.Event()

    def use() -> None:
        assert all((x @ stored).tobytes() == expected.tobytes() for _ in range(5))
        used.wait()
        measured.wait()

    def pss_bytes(pids: list[int]) -> int:
        return sum(
            proc_bytes(pid, "smaps_rollup", "Pss") + proc_bytes(pid, "status", "VmPTE") for pid in pids
        )

    before, children = pss_bytes([os.getpid()]), [context.Process(target=use) for _ in range(4)]
    for child in children:
        child.start()
    used.wait(300)
    growth = pss_bytes([os.getpid(), *(child.pid for child in children)]) - before
    measured.set()
    for child in children:
        child.join()
    print(
        f"\nFour forked children that use a packed {tm.cache().bytes // MIB:,} MiB operand add "
        f"{growth / MIB:.0f} MiB in all (PSS and page tables)."
    )


SUITES = {suite.__name__: suite for suite in (embedded, forks)}
CONTEXT = tilemul.embedded
