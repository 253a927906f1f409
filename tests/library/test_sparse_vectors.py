"""A stored sparse matrix meets a few vectors in bands. Only its time and `explain` may show that."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.workers.test_bands import MATRICES, scattered, stencil

MIXED = MATRICES["mixed"]


def vectors(*shape, dtype="float64"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def same_bits(ours, theirs):
    ours, theirs = ([x] if isinstance(x, np.ndarray) else x for x in (ours, theirs))
    for own, other in zip(ours, theirs, strict=True):
        assert (own.shape, own.dtype, own.tobytes()) == (other.shape, other.dtype, other.tobytes())


@pytest.mark.parametrize(
    ("dtype", "dense_dtype"),
    [("float32", "float32"), ("float32", "float64"), ("int8", "float16"), ("float64", "int32")],
)
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": 0.5, "clamp": (-1, 1)}, {"metric": "cosine"}, {"top_k": 2}, {"out_dtype": "float16"}],
    ids=str,
)
def test_the_bits_are_those_of_a_matrix_that_is_not_stored(lib, dtype, dense_dtype, options):
    matrix = (MIXED * 9).astype(dtype)
    stored, (lines, depth) = lib.put(matrix), matrix.shape
    for count in [(), (), (), (1,), (3,), (3,), (3,), (8,)]:  # a third time is a replay
        right, left = vectors(depth, *count, dtype=dense_dtype), vectors(*count, lines, dtype=dense_dtype)
        assert "_sparse_vector_" in lib.explain(stored, right, **options).kernel
        assert "_sparse_vector_" in lib.explain(left, stored, **options).kernel
        same_bits(lib.matmul(stored, right, **options), lib.matmul(matrix, right, **options))
        same_bits(lib.matmul(left, stored, **options), lib.matmul(left, matrix, **options))


def test_masks_and_thresholds_select_from_bands(lib):
    stored, queries = lib.put(MIXED).T, vectors(3, MIXED.shape[1])
    allow = np.arange(MIXED.shape[0]) % 50 == 0
    same_bits(*(lib.topk(queries, corpus, 5, allow=allow) for corpus in (stored, MIXED.T)))
    ours, theirs = (lib.matmul(queries, corpus, threshold=3) for corpus in (stored, MIXED.T))
    same_bits([ours.data, ours.indices], [theirs.data, theirs.indices])
    assert ours.nnz > 100


@pytest.mark.parametrize(
    ("columns", "options", "reason"),
    [
        (9, {}, "at most 8 vectors"),
        (1, {"cache_a": "never"}, "is not cached"),
        (1, {"kernel": "numpy"}, "a compiled kernel"),
    ],
)
def test_explain_says_why_bands_do_not_serve(lib, columns, options, reason):
    plan = lib.explain(lib.put(MIXED), vectors(MIXED.shape[1], columns), **options)
    assert plan.kernel.endswith("_sparse_f64")
    assert reason in plan.rejected["portable_sparse_vector_f64"]


def test_a_matrix_that_streams_is_not_sorted_each_time():
    with tilemul.embedded(cache_bytes=1000) as lib:
        assert lib.explain(lib.put(MIXED), vectors(MIXED.shape[1])).a.layout == "float64 csr"


def test_a_large_product_is_replayed_and_copies_no_vector(lib):
    matrix = stencil(540)
    stored, x = lib.put(matrix), vectors(matrix.shape[1])
    assert matrix.data.nbytes + matrix.indices.nbytes > 16 << 20
    for _ in range(3):
        stored @ x
    tracemalloc.start()
    result = stored @ x
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.1 * result.nbytes
    assert lib._library.scheduler.counters["replays"] >= 1
    same_bits(result, lib.matmul(matrix, x))


def test_crowded_lines_are_shared_among_threads(lib):
    crowded = scipy.sparse.vstack([np.ones((100, 2000)), scattered(20_000, 2000, 100)], format="csr")
    stored, x = lib.put(crowded), vectors(2000)
    assert lib.explain(stored, x).a.shards >= 4
    assert lib.explain(lib.put(stencil(200)), vectors(40_000)).a.shards == 1
    same_bits(stored @ x, lib.matmul(crowded, x))


@pytest.mark.parametrize("columns", [1, 3])
def test_the_workers_share_the_bands_and_give_the_same_bits(ray_tm, columns):
    matrix = scipy.sparse.vstack([stencil(150), scattered(7001, 22_500, 90_000)], format="csr")
    stored, x = ray_tm.put(matrix), vectors(22_500, columns)
    plan = ray_tm.explain(stored, x, placement="workers")
    assert (plan.a.layout, plan.tiles >= len(ray_tm.cluster().workers)) == ("float64 bands", True)
    same_bits(ray_tm.matmul(stored, x, placement="workers"), ray_tm.matmul(matrix, x))
