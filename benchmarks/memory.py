"""Measures what it costs for several workers to read one cached operand: one copy, not one each.

python -m benchmarks.memory [--workers 4] [--mebibytes 1024]

The figure is the growth in proportional set size (PSS) of all the server's processes together, which counts a
shared page once. Linux only.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np
import psutil

import tilemul
from tests.hosts import family
from tests.servers import running_server

MIB = 1 << 20
DEPTH = 4096
MOST_PRODUCTS = 500


def proc_bytes(pid: int, table: str, field: str) -> int:
    """One line of a process's `status` or `smaps_rollup`; 0 once it has ended."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/{table}").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) << 10
    return 0


def pss_bytes(processes: list[psutil.Process]) -> int:
    return sum(proc_bytes(process.pid, "smaps_rollup", "Pss") for process in processes)


def main(workers: int, mebibytes: int) -> None:
    generator = np.random.default_rng(0)
    weights = generator.random((DEPTH, mebibytes * MIB // (4 * DEPTH)), np.float32)
    with running_server("--workers", workers) as server, tilemul.Client(server.url) as tm:
        pids = [worker.pid for worker in tm.cluster().workers]
        before = pss_bytes(family(server.process))
        stored = tm.put(weights)
        for _ in range(MOST_PRODUCTS):
            x = generator.random((generator.integers(1, 9), DEPTH), np.float32)
            result = tm.matmul(x, stored, placement="workers", cache_b="always")
            read = [proc_bytes(pid, "status", "RssShmem") for pid in pids]
            if min(read) >= weights.nbytes:
                break
        else:
            raise SystemExit(f"some worker has read only {min(read) // MIB} MiB of the operand")
        np.testing.assert_allclose(result, x @ weights, rtol=1e-4)
        growth = pss_bytes(family(server.process)) - before
    print(f"{workers} workers have each read all of a cached {mebibytes} MiB operand")
    print(
        f"all processes grew by {growth / MIB:.0f} MiB of PSS, {growth / weights.nbytes:.3f} times its size"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--mebibytes", type=int, default=1024, help="the operand's size")
    main(**vars(parser.parse_args()))
