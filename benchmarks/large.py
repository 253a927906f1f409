"""Products that do not fit: Zarr beside Dask, peak memory, and three nodes from S3 to S3.

python -m benchmarks.large [--only memory | zarr | square | cluster] [--scale 1] [--folder DIR]

It takes 9 GiB of disk. The cluster needs SeaweedFS's `weed`, `ss`, and the right to make network namespaces.
Each run of a Zarr case has a process of its own, and its input in the page cache. Linux only.
"""

import argparse
import contextlib
import heapq
import multiprocessing
import os
import pickle
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

import tilemul
from benchmarks import harness
from benchmarks.hardware import THREADS
from benchmarks.memory import MIB, proc_bytes

WIDTH, ROWS = 256, 1 << 22
LZ4 = [BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()]
LAYOUTS = {"zstd, in chunks of 16 MiB": (16_384, "auto"), "LZ4, in chunks of 2 MiB": (2048, LZ4[:1])}
DASK_ROWS = 16_384  # of a task. One for each small chunk would be far slower
MODEL_EDGE, MODEL_WORKERS, MODEL_THREADS, MODEL_MEMORY_BYTES = 131_072, 2, 8, 4 << 30
MODEL_NODE_BYTES_PER_SECOND = 1.25e9
_CALL_SECONDS = 0.005  # the service's part in one call of Ray


def save(path: Path, rows: int, columns: int, chunks: tuple[int, int], codecs: object = "auto") -> Path:
    """Gaussian float32, by default under Zarr's own zstd. Every band of chunks has the same values."""
    array = zarr.create_array(path, shape=(rows, columns), dtype="float32", chunks=chunks, compressors=codecs)
    array[: chunks[0]] = harness.normal(chunks[0], columns)
    for band in range(1, rows // chunks[0]):
        shutil.copytree(path / "c/0", path / f"c/{band}")
    return path


def our_gram(x: Path) -> Callable[[], object]:
    tm = tilemul.embedded(THREADS)
    return lambda: tm.matmul(x.as_uri(), x.as_uri(), transpose_a=True)


def our_product(x: Path) -> Callable[[], object]:
    tm, w, out = tilemul.embedded(THREADS), harness.normal(WIDTH, WIDTH), x.with_name("y")
    return lambda: tm.matmul(x.as_uri(), w, out=out.as_uri()) and zarr.open_array(out)[-64:]


def _dask_array(x: Path):
    import dask.array
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)  # its tasks share out the cores
    dask.config.set(scheduler="threads", num_workers=THREADS)
    return dask.array.from_zarr(zarr.open_array(x), chunks=(DASK_ROWS, WIDTH))


def dask_gram(x: Path) -> Callable[[], object]:
    array = _dask_array(x)
    return lambda: (array.T @ array).compute()


def dask_product(x: Path) -> Callable[[], object]:
    """Its result is compressed as ours is."""
    array, w = _dask_array(x), harness.normal(WIDTH, WIDTH)
    out = zarr.create_array(
        x.with_name("y"), shape=array.shape, dtype="float32", chunks=(4096, WIDTH), compressors=LZ4
    )
    return lambda: (array @ w).store(out, lock=False) or out[-64:]


def square_in_memory(x: Path) -> Callable[[], object]:
    tm, a = tilemul.embedded(THREADS), zarr.open_array(x)[...]
    return lambda: tm.matmul(a, a)[-8:]


def square_in_zarr(x: Path) -> Callable[[], object]:
    tm, out = tilemul.embedded(THREADS, memory_bytes="512MiB"), x.with_name("y")
    return lambda: tm.matmul(x.as_uri(), x.as_uri(), out=out.as_uri()) and zarr.open_array(out)[-8:]


def _measure(case: Callable, x: Path) -> SimpleNamespace:
    call = case(x)
    idle, start = proc_bytes(os.getpid(), "status", "VmRSS"), time.perf_counter()
    result = np.array(call())
    seconds, peak = time.perf_counter() - start, proc_bytes(os.getpid(), "status", "VmHWM")
    return SimpleNamespace(result=result, seconds=seconds, peak=peak, idle=idle)


def measured(case: Callable, x: Path) -> SimpleNamespace:
    """Its result or the end of that, its time, and its process's memory before it and at its peak."""
    shutil.rmtree(x.with_name("y"), ignore_errors=True)
    os.sync()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, case, x).result()


def race(
    case: str, x: Path, ours: Callable, peer: str, theirs: Callable, goal: float
) -> list[SimpleNamespace]:
    """Each side runs twice, and goes first once, since the first to fill the page cache pays more."""
    runs = [measured(side, x) for side in (ours, theirs, theirs, ours)]
    own, other = runs[::3], runs[1:3]
    harness.check(own[0].result, other[0].result)
    memory = " against ".join(
        f"{max(run.peak for run in side) / MIB:,.0f} MiB ({side[0].idle / MIB:,.0f} idle)"
        for side in (own, other)
    )
    outcome = harness.outcome_of([run.seconds for run in own], peer, [run.seconds for run in other])
    harness.row(f"{case}, in {memory}", outcome, goal)
    return runs


def in_memory(_: Path, scale: float) -> None:
    x = harness.normal(int(1_000_000 * scale), WIDTH)
    with harness.embedded_at_equal_threads() as tm:
        case = f"Gram of {len(x):,} x {WIDTH}, in memory"
        harness.compare(case, lambda: tm.matmul(x.T, x), {"NumPy": lambda: x.T @ x}, 0.95, rounds=5)


def beside_dask(folder: Path, scale: float) -> None:
    for layout, (chunk_rows, codecs) in LAYOUTS.items():
        bands = max(10, int(ROWS * scale) // chunk_rows)
        x, tenth = (
            save(folder / name, count * chunk_rows, WIDTH, (chunk_rows, WIDTH), codecs)
            for name, count in (("x", bands), ("tenth", round(bands / 10)))
        )
        for case, ours, theirs in (
            (f"Gram of {bands * chunk_rows * WIDTH * 4 / 2**30:.2g} GiB under {layout}", our_gram, dask_gram),
            (f"that array x {WIDTH} columns, into Zarr", our_product, dask_product),
        ):
            whole, peak = race(case, x, ours, "Dask", theirs, 1.5)[0].peak, measured(ours, tenth).peak
            cells = f"{whole / MIB:,.0f} MiB | a tenth of the rows {peak / MIB:,.0f} MiB"
            print(f"| its peak memory | {cells} | {whole / peak:.2f}x | at most 1.2x | |", flush=True)
        shutil.rmtree(x)
        shutil.rmtree(tenth)


def square(folder: Path, scale: float) -> None:
    edge = 1024 * max(1, round(12 * scale ** (1 / 3)))
    x = save(folder / "square", edge, edge, (1024, 1024))
    case = f"{edge:,} cubed, from Zarr to Zarr with 512 MiB"
    ours, theirs, *_ = race(case, x, square_in_zarr, "in memory", square_in_memory, 0.7)
    assert ours.result.tobytes() == theirs.result.tobytes()


def socket_bytes(pid: int) -> int:
    """What a process's open TCP connections have sent and received."""
    table = subprocess.check_output(["ss", "--tcp", "--info", "--processes", "--oneline", "-n"], text=True)
    own = "".join(row for row in table.splitlines() if f"pid={pid}," in row)
    return sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", own)))


def cluster(_: Path, scale: float) -> None:
    from tests.clusters import SMALL_CACHE, Deployment
    from tests.hosts import can_isolate, network
    from tests.object_store import running_s3

    if not (can_isolate() and shutil.which("weed")):
        print("\nThe cluster needs `weed` on the PATH, and the right to make network namespaces.")
        return
    edge = 1024 * max(2, round(6 * scale ** (1 / 3)))
    left, right = harness.normal(edge, 64), harness.normal(64, edge)
    flags = "--storage-root", "s3://data", "--memory-bytes", "128MiB"
    with (
        network(4) as (*hosts, store),
        running_s3(store.ip, store.entered) as variables,
        hosts[0].entered(),
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Deployment(hosts, Path(folder), SMALL_CACHE, flags, variables)) as nodes,
    ):
        nodes.start_worker(1)
        nodes.start_worker(2)
        nodes.start_service()
        nodes.wait_for_nodes(3)
        tm, service = nodes.tm, psutil.Process(nodes.server.process.pid)
        x = tm.matmul(left, right, out="s3://data/x")
        before = sum(service.cpu_times()[:2]), socket_bytes(service.pid), time.perf_counter()
        job = tm.submit(x, x, out="s3://data/y")
        y = job.result()
        after = sum(service.cpu_times()[:2]), socket_bytes(service.pid), time.perf_counter()
        streamed = job.refresh()._record.streamed
        whole = tilemul.matmul(left, right)
        last_row = tm.matmul(np.eye(1, edge, edge - 1, np.float32), y)
        assert (last_row == tilemul.matmul(whole[-1:], whole)).all()
    cpu_seconds, nbytes, seconds = np.subtract(after, before)
    moved, tiles = streamed.read_bytes + streamed.written_bytes, streamed.tiles
    print(
        f"\n## Three nodes, from S3 to S3\n\n{edge:,} cubed took {seconds:.1f} s, in {tiles} tiles. "
        f"The workers moved {moved / MIB:,.0f} MiB, and the service {nbytes / 1024:,.0f} KiB: "
        f"{nbytes / moved:.3%}, against a goal of under 1%.\nFor each tile, the service took "
        f"{cpu_seconds / tiles * 1e3:.1f} ms of CPU and {nbytes / tiles / 1024:.1f} KiB, "
        "with the job's fixed costs spread over them."
    )
    model(cpu_seconds / tiles)


def model(service_seconds: float) -> None:
    """Plays the real plan of a large product on clusters that were not run, at this cost for each tile."""
    from tilemul._contract.file_options import BY_CONTENT
    from tilemul._contract.sliced import Sliced
    from tilemul_workers import Storage, validate
    from tilemul_workers._planning.stream_plan import Workers
    from tilemul_workers._planning.streaming import plan_stream
    from tilemul_workers._running.pieces import steps_of

    array = Sliced(zarr.create_array({}, shape=(MODEL_EDGE,) * 2, dtype="float32", chunks=(1024, 1024)))
    a, b = (Storage().operand(array, name, BY_CONTENT) for name in "ab")
    product, rate = validate(a, b, {}, 1 << 60), MODEL_NODE_BYTES_PER_SECOND / MODEL_WORKERS
    print(
        f"\n## A model of {MODEL_EDGE:,} cubed\n\nA node has {MODEL_WORKERS} workers, each with "
        f"{MODEL_THREADS} threads and {MODEL_MEMORY_BYTES >> 30} GiB, and "
        f"{MODEL_NODE_BYTES_PER_SECOND * 8e-9:g} Gbit/s to the store.\n\n"
        "| nodes | tiles | time | the service's CPU | efficiency |\n|---|---|---|---|---|"
    )
    for nodes in (8, 64):
        workers = Workers(nodes * MODEL_WORKERS, MODEL_THREADS, MODEL_MEMORY_BYTES, False)
        plan = plan_stream(product, workers, None, is_written=True)
        free, service_free = [0.0] * workers.number, 0.0
        for piece in plan.pieces(plan.steps):
            work = list(map(plan.seconds, piece))
            reads = [nbytes / rate for nbytes in plan.read_bytes(piece)]
            writes = [plan.written_bytes(step) / rate * (step.depth == plan.depths[-1]) for step in piece]
            seconds = reads[0] + sum(map(max, work, [*reads[1:], 0], [0, *writes[:-1]])) + writes[-1]
            sending = _CALL_SECONDS + harness.seconds_of(
                lambda steps: pickle.dumps([*steps]), steps_of(plan, piece)
            )
            service_free = max(service_free, heapq.heappop(free)) + sending
            heapq.heappush(free, service_free + seconds)
        ideal, busy = sum(map(plan.seconds, plan.steps)) / workers.number, service_seconds * plan.tiles
        end = max(*free, busy)
        print(f"| {nodes} | {plan.tiles:,} | {end:,.0f} s | {busy / end:.0%} | {ideal / end:.0%} |")


PARTS = {"memory": in_memory, "zarr": beside_dask, "square": square, "cluster": cluster}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--scale", type=float, default=1, help="of the work, to try the benchmark itself")
    parser.add_argument("--folder", help="where the arrays go")
    arguments = parser.parse_args()
    harness.heading("Products larger than memory")
    for name in arguments.only or PARTS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            PARTS[name](Path(folder).absolute(), arguments.scale)


if __name__ == "__main__":
    main()
