"""Products with one very narrow side, embedded. They are bound by memory."""

import numpy as np

import tilemul
from benchmarks import peers, sparse_matrices
from benchmarks.engine import random_csr
from benchmarks.harness import compare, dense_limit, heading, normal, sparse_limit

_ROUNDS = 5


def sparse_vector(tm: tilemul.Embedded) -> None:
    heading("Embedded: a stored sparse matrix x a float64 vector")
    for case, matrix in [
        ("2-D Poisson, a million unknowns", sparse_matrices.poisson(1000)),
        ("the same, with varied coefficients", sparse_matrices.poisson(1000, varied=True)),
        ("a power-law graph, a million nodes, 8 edges each", sparse_matrices.power_law(10**6, 10**7)),
    ]:
        stored, x = tm.put(matrix, "operand"), normal(matrix.shape[1], dtype="float64")
        ours, limit = lambda stored=stored, x=x: stored @ x, sparse_limit(matrix, 1)
        compare(case, ours, {"SciPy": lambda matrix=matrix, x=x: matrix @ x}, 1.6, limit, rounds=_ROUNDS)
        compare(
            "the same", ours, {"MKL, inspected": peers.mkl_inspected(matrix, x)}, 1, limit, rounds=_ROUNDS
        )


def sparse_columns(tm: tilemul.Embedded) -> None:
    heading("Embedded: a stored graph of 200,000 nodes, 20 edges each, x float32 columns")
    graph = random_csr(200_000, 20 / 200_000)
    stored = tm.put(graph)
    for columns, goal in [(2, None), (4, None), (8, None), (64, 2.5)]:
        dense = normal(graph.shape[1], columns)
        rivals = {"MKL": peers.mkl(graph, dense), "MKL, inspected": peers.mkl_inspected(graph, dense)}
        ours, limit = lambda dense=dense: stored @ dense, sparse_limit(graph, columns)
        compare(f"{columns} columns", ours, rivals, goal, limit, rounds=_ROUNDS)


def few_rows(tm: tilemul.Embedded) -> None:
    heading("Embedded: float32 rows x a stored 4096 x 4096")
    weights = np.random.default_rng(0).integers(-128, 128, (4096, 4096), np.int8)
    floats, one, eight = weights.astype(np.float32), normal(1, 4096), normal(8, 4096)
    as_bytes, as_floats = tm.put(weights), tm.put(floats)
    for x, goal in [(one, 1), (eight, 2)]:
        limit, rival = dense_limit(len(x), 4096, 4096, "float32"), {"NumPy": lambda x=x: x @ floats}
        compare(f"float32, {len(x)} x 4096", lambda x=x: x @ as_floats, rival, goal, limit, rounds=_ROUNDS)
    limit, rival = dense_limit(1, 4096, 4096, "int8"), {"our float32": lambda: one @ as_floats}
    compare("int8, 1 x 4096", lambda: one @ as_bytes, rival, 2.5, limit, rounds=_ROUNDS)


SUITES = {suite.__name__: suite for suite in (sparse_vector, sparse_columns, few_rows)}
CONTEXT = tilemul.embedded
