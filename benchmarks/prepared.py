"""Everyday work whose speed depends on the cost of a call: many matrices, options, new shapes, and writes.

CASES picks some rows by their functions' names: `CASES="stack tiny" python -m benchmarks prepared`.
"""

import os

import numpy as np
import scipy.sparse

import tilemul
from benchmarks import collection, crowds
from benchmarks.hardware import THREADS
from benchmarks.harness import (
    check,
    compare,
    embedded_at_equal_threads,
    heading,
    normal,
    outcome_of,
    race,
    row,
    seconds_of,
    wait_until_idle,
)
from benchmarks.opening import race_opening

_ROUNDS = 5
_WIDTH = 384
_SEARCHED_ROWS = 100_000
_WRITES_A_ROUND = 40


def _embeddings(rows: int, seed: int = 0) -> np.ndarray:
    """Seeded unit vectors whose variance falls from one axis to the next, as embeddings' does under PCA."""
    vectors = normal(rows, _WIDTH, seed=seed) / np.sqrt(np.arange(1, _WIDTH + 1, dtype=np.float32))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def many_matrices(tm: tilemul.Client) -> None:
    x, matrices = normal(1, _WIDTH), [normal(_WIDTH, _WIDTH, seed=seed) for seed in range(500)]
    stored = [tm.put(matrix) for matrix in matrices]
    case = "one row against each of 500 matrices of 384 x 384, in turn"
    compare(case, lambda: [x @ w for w in stored], {"NumPy": lambda: [x @ w for w in matrices]}, None)


def three_dimensions(tm: tilemul.Client) -> None:
    x, weights, bias = normal(3, 4, _WIDTH), normal(_WIDTH, _WIDTH), normal(_WIDTH)
    stored, rival = tm.put(weights), {"NumPy": lambda: np.maximum(x @ weights + bias, 0)}
    case = "3 x 4 x 384 against 384 x 384, with `bias` and `clamp`"
    compare(case, lambda: tm.matmul(x, stored, bias=bias, clamp=(0, None)), rival, None)


def new_shapes(_: tilemul.Client) -> None:
    """Each round has its own client and matrix, so our time includes the packing."""
    batches = [normal(rows, _WIDTH) for rows in range(1, 301)]

    def seconds(w: np.ndarray | tilemul.Matrix) -> float:
        wait_until_idle()
        return sum(seconds_of(lambda x: x @ w, x) for x in batches)

    ours, theirs = [], []
    for seed in range(2 * _ROUNDS):
        weights = normal(_WIDTH, _WIDTH, seed=seed)
        with tilemul.embedded(THREADS) as tm:
            stored = tm.put(weights)
            ours.append(seconds(stored))
            theirs.append(seconds(weights))
            for x in batches:
                check(x @ stored, x @ weights)
    case = "every number of rows from 1 to 300 against 384 x 384, each seen for the first time"
    row(case, outcome_of(ours, "NumPy", theirs), None)


def stack(tm: tilemul.Client) -> None:
    a, b = normal(24, 20, 32), normal(24, 32, 20)
    case = "a stack of 24 products of 20 x 32 x 20, nothing stored"
    compare(case, lambda: tm.matmul(a, b), {"NumPy": lambda: a @ b}, None)


def sparse_vector(tm: tilemul.Client) -> None:
    matrix = scipy.sparse.random_array((1000, 1000), density=0.005, format="csr", rng=0)
    stored, x = tm.put(matrix), normal(1000, dtype="float64")
    case = f"a stored sparse 1,000 x 1,000 of {matrix.nnz:,} entries x a vector"
    compare(case, lambda: stored @ x, {"SciPy": lambda: matrix @ x}, None)


def tiny(tm: tilemul.Client) -> None:
    x, weights, bias = normal(1, 64), normal(64, 64), normal(64)
    stored, rival = tm.put(weights), {"NumPy": lambda: x @ weights + bias}
    layer = tm.prepare(stored, bias=bias)
    compare("1 x 64 x 64 with a bias, through `prepare`", lambda: layer(x), rival, None)
    compare("the same, through `matmul`", lambda: tm.matmul(x, stored, bias=bias), rival, None)


def after_write(tm: tilemul.Client) -> None:
    """Every search has a query of its own. The one that follows a write looks for that row."""
    docs = collection.loaded(tm, "written", _embeddings(_SEARCHED_ROWS))
    fresh = enumerate(_embeddings(2 * _ROUNDS * _WRITES_A_ROUND, seed=1).reshape(-1, 2, _WIDTH))

    def first_and_later() -> tuple[float, float]:
        id, (vector, query) = next(fresh)
        docs.upsert([id], vector[None], [{"bucket": 0}])
        found = []
        first, later = (
            seconds_of(lambda each: found.append(docs.search(each)), each) for each in (vector, query)
        )
        assert found[0].ids[0] == id
        assert found[0].ids == docs.search(vector).ids
        return first, later

    rounds = [np.median([first_and_later() for _ in range(_WRITES_A_ROUND)], axis=0) for _ in range(_ROUNDS)]
    first, later = np.transpose(rounds)
    case = "the first search of 100,000 x 384 after a one-row write"
    row(case, outcome_of(first, "a later search", later), None)
    docs.drop()


def opening(_: tilemul.Client) -> None:
    outcome, children = race_opening(_embeddings(20_000), _embeddings(1, seed=1)[0], _ROUNDS)
    row(f"a new process opens 20,000 rows and searches, with {children} child processes", outcome, None)


def http_options(tm: tilemul.Client) -> None:
    x, weights, bias = normal(1, _WIDTH), normal(_WIDTH, _WIDTH), normal(_WIDTH)
    stored = tm.put(weights)

    def fused() -> np.ndarray:
        return tm.matmul(x, stored, bias=bias, clamp=(0, None))

    check(fused(), np.maximum(tm.matmul(x, stored) + bias, 0))
    outcome = race(fused, {"without them": lambda: tm.matmul(x, stored)})
    row("through HTTP, 1 x 384 x 384 with `bias` and `clamp`", outcome, None)


def http_connections(tm: tilemul.Client) -> None:
    rounds = [[crowds.cpu_seconds_a_request(tm, count) for count in (800, 10)] for _ in range(_ROUNDS)]
    many, few = np.transpose(rounds)
    case = "through HTTP, 800 connections whose options all differ: the server's CPU a request"
    row(case, outcome_of(many, "10 connections", few), None)


def http_filters(tm: tilemul.Client) -> None:
    corpus, queries = _embeddings(_SEARCHED_ROWS + 2000), _embeddings(256, seed=1)
    outcome, text = collection.race_filtered_crowd(tm, corpus, queries)
    row(f"through HTTP, 32 connections with a filter each on 100,000 x 384 ({text})", outcome, None)


_EMBEDDED = (many_matrices, three_dimensions, new_shapes, stack, sparse_vector, tiny, after_write, opening)
_SERVED = (http_options, http_connections, http_filters)


def prepared(tm: tilemul.Client) -> None:
    names = [case.__name__ for case in (*_EMBEDDED, *_SERVED)]
    chosen = os.environ.get("CASES", "").split() or names
    if unknown := set(chosen) - set(names):
        raise SystemExit(f"unknown CASES: {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    heading(f"The cost of a call, on {THREADS} threads; embedded unless marked")
    for case in _EMBEDDED:
        if case.__name__ in chosen:
            case(tm)
    if served := [case for case in _SERVED if case.__name__ in chosen]:
        with tilemul.local() as server:
            for case in served:
                case(server)


SUITES = {"prepared": prepared}
CONTEXT = embedded_at_equal_threads
