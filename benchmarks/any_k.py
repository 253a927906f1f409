"""Top k from 10 to a tenth of the columns, embedded, against NumPy's product and `argpartition`."""

import functools

import numpy as np
import scipy.sparse

import tilemul
from benchmarks.harness import check, dense_limit, embedded_at_equal_threads, heading, normal, race, row

_ROUNDS, _QUERIES, _EXCLUDED = 3, 256, 100


def numpy_top_k(queries: np.ndarray, corpus: np.ndarray, k: int, exclude: scipy.sparse.coo_array | None):
    scores = queries @ corpus.T
    if exclude is not None:
        scores[exclude.coords] = -np.inf
    indices = np.argpartition(scores, -k, axis=1)[:, -k:]
    values = np.take_along_axis(scores, indices, 1)
    order = np.argsort(-values, axis=1)
    return np.take_along_axis(values, order, 1), np.take_along_axis(indices, order, 1)


def _seen(columns: int) -> scipy.sparse.coo_array:
    shape = _QUERIES, columns
    return scipy.sparse.random_array(shape, density=_EXCLUDED / columns, rng=np.random.default_rng(0))


def any_k(tm: tilemul.Embedded) -> None:
    for columns, depth in [(10_000, 64), (10_000, 384), (200_000, 64), (200_000, 384)]:
        heading(f"Embedded: top k of {columns:,} x {depth} Gaussian values, for {_QUERIES} queries")
        corpus, queries, seen = normal(columns, depth), normal(_QUERIES, depth, seed=1), _seen(columns)
        stored = tm.put(corpus, "corpus").T
        limit = dense_limit(_QUERIES, depth, columns, "int8")
        for k in sorted({10, 30, 100, 300, 1000, columns // 10}):
            for exclude, rows in [(None, None), (seen, seen.tocsr())]:
                ours = functools.partial(tm.topk, queries, stored, k, exclude=rows)
                theirs = functools.partial(numpy_top_k, queries, corpus, k, exclude)
                check(ours()[0], theirs()[0])
                case = f"k = {k:,}" + (f", {_EXCLUDED} excluded" if exclude is not None else "")
                row(case, race(ours, {"NumPy": theirs}, _ROUNDS), 1.5 if k <= 1000 else 1, limit)


SUITES = {"any_k": any_k}
CONTEXT = embedded_at_equal_threads
