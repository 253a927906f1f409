"""What this machine can do at best on all its cores, measured with two loops built for its own CPU."""

import ctypes
import functools
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilemul_workers._engine.kernel_table import TARGETS
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._machine.cores import usable_cores

THREADS = usable_cores()

_SOURCE = """
typedef float vector __attribute__((vector_size(BYTES), aligned(4)));
#define EACH _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++)
void multiply_add(vector *sums, long steps) {
    vector s[12], x = sums[12];
    EACH s[i] = sums[i];
    while (steps--) EACH s[i] = s[i] * x + x;
    EACH sums[i] = s[i];
}
/* Several streams at once keep more reads in flight than one does. */
void read_all(vector *data, long count) {
    vector s[4] = {0};
    for (long at = 0; at < count / 4; at++)
        _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++) s[i] += data[at + i * (count / 4)];
    data[0] = s[0] + s[1] + s[2] + s[3];
}
"""


class Limits(NamedTuple):
    float32_per_second: float
    bytes_per_second: float


def _best_seconds(work: Callable[[int], object]) -> float:
    times = []
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(12):
            start = time.perf_counter()
            list(pool.map(work, range(THREADS)))
            times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def limits() -> Limits:
    size, steps = TARGETS[families()[0]].vector_bytes, 10**7
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", f"-DBYTES={size}"]
        subprocess.run(
            ["cc", *flags, "-xc", "-", "-o", f"{folder}/limits.so"], input=_SOURCE, text=True, check=True
        )
        library = ctypes.CDLL(f"{folder}/limits.so")
    data = np.full((THREADS, (128 << 20) + 4096), 0.5, np.float32)
    starts = [ctypes.c_void_p(part.ctypes.data) for part in data]
    computing = _best_seconds(lambda thread: library.multiply_add(starts[thread], ctypes.c_long(steps)))
    reading = _best_seconds(
        lambda thread: library.read_all(starts[thread], ctypes.c_long(data[0].nbytes // size))
    )
    return Limits(THREADS * steps * 12 * 2 * (size // 4) / computing, data.nbytes / reading)


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    model = next(
        (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")),
        platform.machine(),
    )
    sets, (operations, nbytes) = ", ".join(sorted(FEATURES - {"numpy", "portable"})), limits()
    return (
        f"{model}, {THREADS} cores, with {sets}. "
        f"Measured limits: {operations / 1e9:.0f} Gflop/s in float32, {nbytes / 1e9:.0f} GB/s from memory."
    )
