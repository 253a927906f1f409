"""One side of `release.py`, so it uses only released names. For each case that it reads, it prints the median
time of a burst, and a digest of the result."""

import functools
import hashlib
import runpy
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse

import tilemul


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _dense(rows, size, **options):
    return lambda tm: functools.partial(
        tm.matmul, _normal(rows, size), tm.put(_normal(size, size)), **options
    )


def _crowd(tm):
    pool, ask = ThreadPoolExecutor(32), _dense(1, 4096)(tm)
    return lambda: list(pool.map(lambda _: ask(), range(256)))


@functools.cache
def _embeddings():
    """A corpus, and queries that are not in it."""
    everything = np.load(sys.argv[1])
    held_out = np.random.default_rng(0).choice(len(everything), 4096, replace=False)
    return np.delete(everything, held_out, axis=0), everything[held_out]


@functools.cache
def _searched(tm, *, real):
    """A corpus that has been searched for a while, by queries like it."""
    corpus, queries = _embeddings() if real else (_normal(*_embeddings()[0].shape), _normal(16, 384))
    stored, stop = tm.put(corpus).T, time.monotonic() + 6
    while time.monotonic() < stop:
        tm.topk(queries[:16], stored, 10)
        time.sleep(0.02)
    return stored


def _search(count, *, real, real_queries):
    def prepare(tm):
        stored, queries = _searched(tm, real=real), _embeddings()[1] if real_queries else _normal(4096, 384)
        batches = np.split(queries, len(queries) // count)[: max(4, 64 // count)]

        def search_all():
            return [tm.topk(batch, stored, 10) for batch in batches]

        search_all.count = len(batches)
        return search_all

    return prepare


def _sparse(tm):
    matrix = scipy.sparse.random_array((4096, 4096), density=0.1, format="csr", dtype=np.float32, rng=0)
    return functools.partial(tm.matmul, tm.put(matrix), _normal(4096, 256))


def _sparse_vector(name, *sizes):
    def prepare(tm):
        matrix = runpy.run_path(Path(__file__).with_name("sparse_matrices.py"))[name](*sizes)
        return functools.partial(tm.matmul, tm.put(matrix), _normal(matrix.shape[1]).astype(np.float64))

    return prepare


VECTOR_CASES = {
    "2-D Poisson, a million unknowns, x a vector": _sparse_vector("poisson", 1000),
    "a power-law graph of a million nodes x a vector": _sparse_vector("power_law", 10**6, 10**7),
}
SEARCH_CASES = {
    f"top 10, {data}, {count} queries": _search(count, real=real, real_queries=real_queries)
    for data, real, real_queries in [
        ("real embeddings", True, True),
        ("queries unlike them", True, False),
        ("Gaussian data", False, False),
    ]
    for count in (1, 16, 256)
}
CASES = {
    "1 x 64 x 64": _dense(1, 64),
    "8 x 4096 x 4096": _dense(8, 4096),
    "8 x 4096 x 4096, on the workers": _dense(8, 4096, placement="workers"),
    "256 single rows x 4096 x 4096, from 32 threads": _crowd,
    "256 x 4096 x 4096": _dense(256, 4096),
    "4096 cubed": lambda tm: functools.partial(tm.matmul, *[tm.put(_normal(4096, 4096))] * 2),
    "CSR 4096 x 4096 at 10%, x 256 columns": _sparse,
}


def main():
    with tilemul.local() as tm:
        prepared = functools.cache(lambda case: (CASES | VECTOR_CASES | SEARCH_CASES)[case](tm))
        for line in sys.stdin:
            call, times = prepared(line.strip()), []
            stop = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < stop:
                result = call()
                times.append((time.perf_counter() - start) / getattr(call, "count", 1))
            print(statistics.median(times), hashlib.sha256(np.array(result)).hexdigest(), flush=True)


if __name__ == "__main__":
    main()
