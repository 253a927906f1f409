"""Measures memory while products stream through a smaller object store, and traffic between three nodes.

python -m benchmarks.cluster [--only streaming | --only traffic] [--mebibytes 4096] [--store-mebibytes 1024]

Streaming takes twice `--mebibytes` of disk. Traffic needs the right to make network namespaces. Linux only.
"""

import argparse
import contextlib
import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tilemul
from benchmarks.memory import DEPTH, MIB, proc_bytes, pss_bytes
from tests.clusters import running_cluster
from tests.hosts import can_isolate, family, named
from tests.servers import Server, running_server

SAMPLE_SECONDS = 0.05
WARM_PRODUCTS = 10


def spilled_bytes(server: Server) -> int:
    """What Ray has put on disk: objects spilled to its folder, or allocated there from a full store."""
    raylet = named(server.process, "raylet")
    folder = raylet.environ()["HOME"]
    spilled = sum(path.stat().st_size for path in Path(folder).glob("session_2*/ray_spilled_objects*/*"))
    areas = [
        row.split() for row in Path(f"/proc/{raylet.pid}/maps").read_text().splitlines() if folder in row
    ]
    return spilled + sum(
        int(stop, 16) - int(start, 16) for start, stop in (row[0].split("-") for row in areas)
    )


def measure(server: Server) -> Counter[str]:
    processes = family(server.process)
    return Counter(
        service=proc_bytes(server.process.pid, "status", "RssAnon"),
        private=sum(
            proc_bytes(process.pid, "smaps_rollup", field)
            for process in processes
            for field in ("Pss_Anon", "Pss_Shmem")
        ),
        total=pss_bytes(processes),
        spilled=spilled_bytes(server),
    )


@contextlib.contextmanager
def reporting_peaks(server: Server, title: str, idle: Counter[str]) -> Iterator[None]:
    peaks, done = Counter[str](), threading.Event()

    def sample() -> None:
        nonlocal peaks
        while not done.wait(SAMPLE_SECONDS):
            peaks |= measure(server)

    sampler, start = threading.Thread(target=sample), time.perf_counter()
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    print(f"{title}: {time.perf_counter() - start:.1f} s")
    print(f"  growth of the service's anonymous memory   {(peaks['service'] - idle['service']) // MIB:6} MiB")
    print(f"  spilled by Ray                             {peaks['spilled'] // MIB:6} MiB")
    print(f"  peak of all processes, anonymous and store {peaks['private'] // MIB:6} MiB")
    print(f"  the same with mapped files (PSS)           {peaks['total'] // MIB:6} MiB")


def streaming(mebibytes: int, store_mebibytes: int) -> None:
    generator = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        running_server("--object-store-bytes", store_mebibytes * MIB) as server,
        tilemul.Client(server.url) as tm,
    ):
        idle, path = measure(server), Path(scratch, "matrix.npy")
        print(f"object store of {store_mebibytes} MiB; idle, all processes take {idle['total'] // MIB} MiB")

        weights = np.lib.format.open_memmap(path, "w+", np.float32, (DEPTH, mebibytes * MIB // (4 * DEPTH)))
        generator.random(dtype=np.float32, out=weights)
        x = generator.random((64, DEPTH), np.float32)
        with reporting_peaks(server, f"storing and multiplying by a {mebibytes} MiB operand", idle):
            result = tm.matmul(x, tm.put(path, name="weights"))
        np.testing.assert_allclose(result, x @ weights, rtol=1e-4)
        del weights
        path.unlink()
        tm.delete("weights")

        a = generator.random((math.isqrt(mebibytes * MIB // 4), 256), np.float32)
        with reporting_peaks(server, f"computing and downloading a {mebibytes} MiB result", idle):
            tm.submit(a, a.T).result(out=path)
        probe = generator.random(len(a), np.float32)
        np.testing.assert_allclose(np.load(path, mmap_mode="r") @ probe, a @ (a.T @ probe), rtol=1e-3)


def traffic(mebibytes: int) -> None:
    if not can_isolate():
        print("traffic: skipped, for want of the right to make network namespaces")
        return
    generator = np.random.default_rng(0)
    weights = generator.random((DEPTH, mebibytes * MIB // (4 * DEPTH)), np.float32)
    x = generator.random((8, DEPTH), np.float32)
    flags = ("--workers", 1, "--threads", 1, "--cache-bytes", weights.nbytes * 45 // 100)
    with running_cluster(3, *flags) as nodes:

        def bytes_moved(products: int) -> float:
            before = sum(host.sent_bytes() for host in nodes.hosts)
            results = [nodes.tm.matmul(x, stored) for _ in range(products)]
            moved = sum(host.sent_bytes() for host in nodes.hosts) - before
            np.testing.assert_allclose(results[-1], x @ weights, rtol=1e-4)
            return moved / products

        stored = nodes.tm.put(weights)
        print(f"8 rows times a {mebibytes} MiB operand, on three nodes that can each cache 45% of it")
        for state, moved in (("cold", bytes_moved(1)), ("warm", bytes_moved(WARM_PRODUCTS))):
            print(f"  {state}: {moved / MIB:8.2f} MiB moved, {moved / weights.nbytes:.2%} of the operand")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["streaming", "traffic"])
    parser.add_argument(
        "--mebibytes", type=int, default=4096, help="the streamed operand's and result's size"
    )
    parser.add_argument(
        "--store-mebibytes", type=int, default=1024, help="also the size of traffic's operand"
    )
    arguments = parser.parse_args()
    if arguments.only != "traffic":
        streaming(arguments.mebibytes, arguments.store_mebibytes)
    if arguments.only != "streaming":
        traffic(arguments.store_mebibytes)
