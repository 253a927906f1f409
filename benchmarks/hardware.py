"""What this machine can do at best on all its cores, measured with three loops built for its own CPU."""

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
/* The quickest multiply-add of bytes. On x86 without VNNI its sums have 16 bits, and nothing widens them. */
#ifdef __x86_64__
#define ON_BYTES(code) __asm__ volatile(code : "+v"(s[i]), "=&v"(spare) : "v"(x))
#else
#define ON_BYTES(code) __asm__ volatile(code : "+w"(s[i]), "=&w"(spare) : "w"(x))
#endif
void multiply_add_bytes(vector *sums, long steps) {
    vector s[12], x = sums[12], spare;
    EACH s[i] = sums[i];
    while (steps--) EACH ON_BYTES(BYTE_CODE);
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

# By feature, best first. Each multiplies one vector of bytes by another.
_BYTE_CODE = {
    "avx512_vnni": "vpdpbusd %2, %2, %0",
    "avx512": "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0",
    "avx_vnni": "%{vex%} vpdpbusd %2, %2, %0",
    "avx2": "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0",
    "neon_dot": "sdot %0.4s, %2.16b, %2.16b",
    "neon": "smlal %0.8h, %2.8b, %2.8b; smlal2 %0.8h, %2.16b, %2.16b",
    "portable": "pmaddubsw %2, %1; paddw %1, %0",  # x86 before AVX2
}


class Limits(NamedTuple):
    float32_per_second: float
    int8_per_second: float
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
        flags.append(f'-DBYTE_CODE="{next(code for name, code in _BYTE_CODE.items() if name in FEATURES)}"')
        subprocess.run(
            ["cc", *flags, "-xc", "-", "-o", f"{folder}/limits.so"], input=_SOURCE, text=True, check=True
        )
        library = ctypes.CDLL(f"{folder}/limits.so")
    data = np.full((THREADS, (128 << 20) + 4096), 0.5, np.float32)
    starts = [ctypes.c_void_p(part.ctypes.data) for part in data]

    def seconds(loop: Callable[..., object], count: int) -> float:
        return _best_seconds(lambda thread: loop(starts[thread], ctypes.c_long(count)))

    byte_operations = THREADS * steps * 12 * 2 * size
    return Limits(
        byte_operations / 4 / seconds(library.multiply_add, steps),
        byte_operations / seconds(library.multiply_add_bytes, steps),
        data.nbytes / seconds(library.read_all, data[0].nbytes // size),
    )


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    model = next(
        (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name")),
        platform.machine(),
    )
    sets, (floats, integers, nbytes) = ", ".join(sorted(FEATURES - {"numpy", "portable"})), limits()
    return (
        f"{model}, {THREADS} cores, with {sets}. "
        f"Measured limits: {floats / 1e9:.0f} Gflop/s in float32, {integers / 1e9:.0f} Gop/s in int8, "
        f"{nbytes / 1e9:.0f} GB/s from memory."
    )
