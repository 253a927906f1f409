"""Times unpack against memcpy, and the gather and scatter kernels with and without lane splitting.

python benchmarks/layouts.py [--only unpack | --only lane-splitting]

The two sides of each comparison alternate within one run, and each figure is a median of the thread's own
CPU time, so that other processes disturb it less. The second table compiles both versions of the kernels,
so it needs a C compiler.
"""

import argparse
import ctypes
import itertools
import math
import os
import platform
import shlex
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from tilemul_workers._engine.layouts import pack, unpack
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._generator.build import KERNELS
from tilemul_workers._generator.layouts.gathers import strided_kernels
from tilemul_workers._generator.layouts.ir.passes import index_vectors, optimize
from tilemul_workers._generator.layouts.table import table_source
from tilemul_workers._generator.layouts.vectors import vectors_of

TILES = [(8, 8), (16, 16), (32, 32), (16, 1)]
FLAGS = {"plain": (False, False), "inner": (True, False), "outer": (False, True), "both": (True, True)}
UNSPLIT = ["lane-splitting"]

DRIVER = """
void repeat(int function, const tm_move *move, int times) {
    while (times--) tm_tile_functions[function].run(move);
}
"""


def median_seconds(calls, rounds):
    def seconds(call):
        start = time.thread_time()
        call()
        return time.thread_time() - start

    samples = [[seconds(call) for call in calls] for _ in range(1 + rounds)]
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def print_head(*titles):
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def unpack_table(arguments):
    """A power-of-two width is the hard case, since all rows then share cache sets."""
    print(f"\nUnpack of about {arguments.mebibytes} MiB on one thread, as a fraction of memcpy's speed.")
    print_head("matrix", "tile", "memcpy GB/s", *FLAGS)
    for dtype, is_power_of_two in itertools.product(["float32", "int8"], [False, True]):
        edge = math.isqrt(arguments.mebibytes * 2**20 // np.dtype(dtype).itemsize)
        edge = 2 ** (edge.bit_length() - 1) if is_power_of_two else edge - 96
        matrix = np.random.default_rng(0).integers(0, 100, (edge, edge), np.int8).astype(dtype)
        out = np.empty_like(matrix)
        memcpy = partial(ctypes.memmove, out.ctypes.data, matrix.ctypes.data, matrix.nbytes)
        for tile in TILES:
            ratios, rates = [], []
            for inner, outer in FLAGS.values():
                flags = {"transpose_inner": inner, "transpose_outer": outer}
                call = partial(unpack, pack(matrix, tile, **flags), matrix.shape, out=out, **flags)
                out.fill(0)
                assert np.array_equal(call(), matrix)
                copying, unpacking = median_seconds([memcpy, call], arguments.rounds)
                ratios.append(f"{copying / unpacking:.2f}")
                rates.append(matrix.nbytes / copying / 1e9)
            cells = [f"{dtype} {edge} x {edge}", "{} x {}".format(*tile), f"{statistics.median(rates):.1f}"]
            print(f"| {' | '.join(cells + ratios)} |", flush=True)


def compile_kernels(kernels, without, path):
    source = table_source([kernel.tile_function(without) for kernel in kernels]) + DRIVER
    flags = [*KERNELS.extra_compile_args, *(f"-I{folder}" for folder in KERNELS.include_dirs)]
    command = [*shlex.split(os.environ.get("CC", "cc")), *flags, "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(path)


def move_between(target, source):
    """A `tm_move` of two 2-D arrays."""
    axes = [(target.shape[axis], target.strides[axis], source.strides[axis]) for axis in (1, 0)]
    fields = [
        target.ctypes.data,
        source.ctypes.data,
        target.itemsize,
        *itertools.chain(*axes),
        *[1, 0, 0] * 2,
    ]
    return (ctypes.c_int64 * len(fields))(*fields)


def lane_splitting_table(arguments):
    print("\nEvery third element of 4 rows of 256, in cache. Without lane splitting, then with it.")
    print_head("kernel", "index vectors", "of them in loops", "ns an element", "speed-up")
    architecture = platform.machine().replace("arm64", "aarch64")
    usable = [vectors for vectors in vectors_of(architecture) if vectors.family in FEATURES]
    kernels = [kernel for vectors in usable for kernel in strided_kernels(vectors) if kernel.unroll > 1]
    with tempfile.TemporaryDirectory() as folder:
        versions = [(UNSPLIT, "unsplit.so"), ([], "split.so")]
        libraries = [compile_kernels(kernels, without, Path(folder, name)) for without, name in versions]
    times = 2000
    for index, kernel in enumerate(kernels):
        dtype = f"u{kernel.element_bytes}"
        pair = np.zeros((4, 256), dtype), np.zeros((4, 3 * 256), dtype)[:, ::3]
        target, source = pair[::-1] if kernel.scatters else pair
        source[...] = np.random.default_rng(0).integers(1, 256, source.shape)
        calls = [partial(library.repeat, index, move_between(target, source), times) for library in libraries]
        for call in calls:
            target.fill(0)
            call()
            assert np.array_equal(target, source)
        before, after = (
            1e9 * seconds / times / target.size for seconds in median_seconds(calls, arguments.rounds)
        )
        counts = zip(
            *(index_vectors(optimize(kernel.program(), without)) for without, _ in versions), strict=True
        )
        saved = " | ".join(f"{unsplit} to {split}" for unsplit, split in counts)
        print(
            f"| `{kernel.name}` | {saved} | {before:.3f} to {after:.3f} | {before / after:.2f} |", flush=True
        )


TABLES = {"unpack": unpack_table, "lane-splitting": lane_splitting_table}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=TABLES, help="print just this table")
    parser.add_argument("--mebibytes", type=int, default=64, help="size of the matrix to unpack")
    parser.add_argument("--rounds", type=int, default=15, help="timings of each side")
    arguments = parser.parse_args()
    if arguments.mebibytes < 1 or arguments.rounds < 1:
        parser.error("--mebibytes and --rounds must be at least 1")
    print(f"Kernels: {families()[0]}")
    for name in [arguments.only] if arguments.only else TABLES:
        TABLES[name](arguments)


if __name__ == "__main__":
    main()
