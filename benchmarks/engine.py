"""The embedded library against others in one process. Shapes are m x k x n; the large operand is stored."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse

import tilemul
from benchmarks import peers
from benchmarks.harness import (
    Call,
    Outcome,
    check,
    compare,
    dense_limit,
    heading,
    normal,
    race,
    row,
    sparse_limit,
)
from benchmarks.inference_shapes import SHAPES
from tilemul_workers._engine.native import FEATURES


@contextlib.contextmanager
def embedded_calls() -> Iterator[Callable[..., Call]]:
    with tilemul.embedded() as tm:

        def ours(a, b, stored: str = "b", **options) -> Call:
            """One side is stored, for as long as the call is kept: each takes the name from the last."""
            a, b = (
                tm.put(x, "operand") if name == stored else x for name, x in zip("ab", (a, b), strict=True)
            )
            return lambda: tm.matmul(a, b, **options)

        yield ours


def floats(ours) -> None:
    heading("Engine: floats")
    for dtype, m, size, goal in [
        *[(dtype, size, size, 1) for dtype in ("float32", "float64") for size in (1024, 4096)],
        *[("float32", m, 4096, goal) for m, goal in [(1, 1), (8, 1.5), (32, 1.3)]],
    ]:
        a, b = normal(m, size, dtype=dtype), normal(size, size, dtype=dtype, seed=1)
        rivals = {"NumPy": lambda a=a, b=b: a @ b, "ONNX Runtime": peers.onnx_runtime(a, b)}
        case, limit = f"{dtype} {m} x {size} x {size}", dense_limit(m, size, size, dtype)
        compare(case, ours(a, b), rivals, goal, limit)
        if size == 4096 and m in (8, 4096):
            compare(case, ours(a, b), {"NumPy": rivals["NumPy"]}, 2.5 if m == 8 else 0.9, limit)


def haswell(ours) -> None:
    if "avx2" not in FEATURES:
        return
    heading("Engine: AVX2 forced")
    a, b = normal(4096, 4096), normal(4096, 4096, seed=1)
    compare("float32 4096 cubed", ours(a, b, kernel="avx2"), {"OpenBLAS Haswell": lambda: a @ b}, 0.95)


def types(ours) -> None:
    heading("Engine: other number types")
    random = np.random.default_rng(0)
    for m, size, bytes_goal, bfloat16_goal in [
        (1024, 1024, 0.9, 0.9),
        (4096, 4096, 1.2, 1),
        (8, 4096, 1, 1.5),
    ]:
        # Below 128, so that the rivals' saturating byte multiply gives the right answer too.
        a, b = random.integers(0, 128, (m, size), np.uint8), random.integers(-128, 128, (size, size), np.int8)
        rivals = {"ONNX Runtime": peers.onnx_runtime(a, b)}
        if m * size <= 1024**2 or "avx512_vnni" in FEATURES:  # without VNNI, PyTorch would take minutes
            rivals["PyTorch"] = peers.pytorch_bytes(a, b)
        limit = dense_limit(m, size, size, "int8")
        compare(f"uint8 x int8 {m} x {size} x {size}", ours(a, b), rivals, bytes_goal, limit, tolerance=0)
        # A rival's time does not depend on the values, though with these its result would be wrong.
        a = random.integers(0, 256, (m, size), np.uint8)
        call = ours(a, b)
        check(call(), a.astype(np.float64) @ b, 0)
        row("the same, with uint8 up to 255", race(call, rivals), bytes_goal, limit)
        a, b = normal(m, size, dtype="bfloat16"), normal(size, size, dtype="bfloat16", seed=1)
        case, rivals = (
            f"bfloat16, fast mode, {m} x {size} x {size}",
            {"PyTorch": peers.pytorch_bfloat16(a, b)},
        )
        compare(case, ours(a, b, mode="fast"), rivals, bfloat16_goal, tolerance=0.02, rounds=3)
    a, b = normal(1024, 1024, dtype="float16"), normal(1024, 1024, dtype="float16", seed=1)
    own = {"our float32": ours(a.astype(np.float32), b.astype(np.float32))}
    compare(
        "float16 1024 cubed", ours(a, b), own, 0.85, dense_limit(1024, 1024, 1024, "float16"), tolerance=1e-3
    )
    a, b = random.integers(-100, 100, (2, 1024, 1024))
    compare("int64 within ±100, 1024 cubed", ours(a, b), {"NumPy": lambda: a @ b}, 50, tolerance=0, rounds=3)


def random_csr(size: int, density: float) -> scipy.sparse.csr_array:
    return scipy.sparse.random_array((size, size), density=density, format="csr", dtype=np.float32, rng=0)


def sparse(ours) -> None:
    heading("Engine: sparse, with the packing of the dense side")
    pruned, graph = random_csr(4096, 0.1), random_csr(200_000, 20 / 200_000)
    for case, matrix, columns in [
        ("CSR 4096 x 4096 at 10%", pruned, 256),
        ("CSR 200,000 square, 20 a row", graph, 64),
    ]:
        dense = normal(matrix.shape[1], columns)
        rivals, limit = {"MKL": peers.mkl(matrix, dense)}, sparse_limit(matrix, columns)
        compare(f"{case}, x {columns} columns", ours(matrix, dense, "a"), rivals, 2.5, limit)
    dense = normal(256, 4096)
    rivals, limit = {"SciPy": lambda: dense @ pruned}, sparse_limit(pruned, 256)
    compare("256 x 4096 dense x that first CSR", ours(dense, pruned), rivals, 5, limit)


def inference(ours) -> None:
    heading("Engine: DeepBench inference shapes, float32, weights on the left; geometric means")
    groups = {"n = 1": (range(1, 2), 1), "n = 2 to 4": (range(2, 5), 2), "larger n": (range(5, 10**6), 1)}

    def timed(m: int, k: int, n: int, rounds: int) -> Outcome:
        weights, x = weights_of(m, k), normal(k, n, seed=1)
        call = ours(weights, x, "a")
        check(call(), weights @ x)
        return race(call, {"NumPy": lambda: weights @ x}, rounds, 0.03)

    weights_of = functools.lru_cache(1)(normal)
    outcomes = {(m, k, n): timed(m, k, n, 3) for (m, k), widths in SHAPES.items() for n in widths}
    for name, (widths, goal) in groups.items():
        ratios = [outcome.ratio for shape, outcome in outcomes.items() if shape[2] in widths]
        mean = statistics.geometric_mean(ratios)
        spread, verdict = f"{min(ratios):.2f} to {max(ratios):.2f}", "" if mean >= goal else ", **short**"
        print(f"| {name}, {len(ratios)} shapes | | NumPy | {mean:.2f}x ({spread}) | {goal}x{verdict} | |")
    # Among so many shapes, noise alone puts some under the bar. So the slowest are timed afresh, for longer.
    long_enough = {shape: outcome.ratio for shape, outcome in outcomes.items() if outcome.theirs > 100e-6}
    bar = max(0.9, min(long_enough.values()))
    again = {shape: timed(*shape, 15) for shape, ratio in long_enough.items() if ratio <= bar}
    for shape in sorted(again, key=lambda shape: again[shape].ratio):
        row("above 100 µs, timed again: {} x {} x {}".format(*shape), again[shape], 0.9)


SUITES = {suite.__name__: suite for suite in (floats, haswell, types, sparse, inference)}
CONTEXT = embedded_calls
