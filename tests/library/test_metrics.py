"""Cosines and distances are right for lines of any size, and duplicates score exactly."""

from decimal import Decimal

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.library.selections import assert_selects, candidates, unrounded
from tests.workers.tiles import bits
from tilemul_workers._engine.native import families

FLOATS = ["float32", "float64", ml_dtypes.bfloat16]


def of_all_sizes(lines, depth, dtype, seed=0):
    """Random lines. Every other one is scaled by a power of ten from anywhere in its type's range."""
    random = np.random.default_rng(seed)
    low, high = (-320, 306) if dtype == "float64" else (-43, 36)
    exponents = random.integers(low, high, lines) * (np.arange(lines) % 2)
    exponents[1:8:2] = np.array([low, high, low, high])[: len(exponents[1:8:2])]
    return (random.standard_normal((lines, depth)) * 10.0 ** exponents[:, None]).astype(dtype)


def true_scores(a, b, metric):
    a, b = (np.frompyfunc(Decimal, 1, 1)(x.astype(np.float64)) for x in (a, b))
    if metric == "euclidean":
        return np.sqrt(np.square(a[:, None] - b).sum(axis=-1)).astype(np.float64)
    a, b = (x / np.sqrt(np.square(x).sum(axis=1))[:, None].clip(min=Decimal("1e-999")) for x in (a, b))
    return (a @ b.T).astype(np.float64)


def assert_true(found, a, b, metric):
    limits = np.finfo(found.dtype)
    least = 8 * limits.eps if metric == "cosine" else limits.smallest_subnormal
    np.testing.assert_allclose(found, true_scores(a, b, metric), rtol=16 * limits.eps, atol=float(least))


@pytest.mark.parametrize(
    ("a", "b", "metric", "expected"),
    [
        ([1e-25, 0], [1e-25, 0], "cosine", 1),
        ([1e20, 1e20], [3e19, 0], "cosine", 0.5**0.5),
        ([3e38, 3e38], [1e-45, -1e-45], "cosine", 0),
        ([0, 0], [2e19, 0], "euclidean", 2e19),
        ([0, 3e19], [0, 0], "euclidean", 3e19),
        ([1, 1e-25], [1, 0], "euclidean", 1e-25),
        ([3e38, 1e-45], [3e38, 0], "euclidean", 1e-45),
        ([3e38, 0], [-3e38, 0], "euclidean", np.inf),
    ],
)
def test_extreme_pairs(a, b, metric, expected):
    found = tilemul.matmul(np.float32(a), np.float32(b), metric=metric)
    np.testing.assert_allclose(found, np.float32(expected), rtol=2e-7)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("depth", [5, 601])
def test_extreme_lines_are_right_however_they_are_read(lib, metric, dtype, depth):
    a, b = of_all_sizes(9, depth, dtype), of_all_sizes(21, depth, dtype, 1)
    options = {"metric": metric, "out_dtype": "float64" if dtype == "float64" else "float32"}
    found = lib.matmul(a, b.T, **options)
    assert_true(found, a, b, metric)
    assert_true(lib.matmul(a, b.T, kernel="numpy", **options), a, b, metric)
    stored = lib.put(b).T
    product = lib.matmul(a, stored)
    others = [
        *(lib.matmul(a, stored, kernel=family, **options) for family in families()[:-1]),
        lib.matmul(np.asfortranarray(a), np.ascontiguousarray(b.T), **options),
        lib.matmul(lib.put(a), b.T, **options),
        lib.matmul(lib.put(a), stored, **options),
        lib.matmul(b, a.T, **options).T,
        [lib.matmul(row, stored, **options) for row in a],
        np.vstack(lib.matmul(a.reshape(3, 3, depth), np.stack([b.T] * 3), **options)),
    ]
    assert [bits(np.array(other)) for other in others] == [bits(found)] * len(others)
    assert bits(lib.matmul(a, stored)) == bits(product)  # no scaled line was cached in place of its own


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_lines_that_are_deeper_than_a_group(lib, metric, dtype):
    a, b = of_all_sizes(4, 6, dtype), of_all_sizes(6, 6, dtype, 1)
    deep_a, deep_b = (np.insert(x, [3] * 70_000, 0, axis=1) for x in (a, b))
    assert_true(lib.matmul(deep_a, lib.put(deep_b).T, metric=metric), a, b, metric)
    many, deep_many = np.tile(b, (8, 1)), np.tile(deep_b, (8, 1))
    for right in (deep_many.T, np.ascontiguousarray(deep_many.T)):
        assert_true(lib.matmul(deep_a[:1], right, metric=metric), a[:1], many, metric)


def test_a_distance_to_quantized_weights_that_are_deeper_than_a_group(lib):
    weights = tilemul.Quantized(np.ones((3, 90_000), np.int8), np.float32([[1], [2], [4]]))
    found = lib.matmul(np.full(90_000, 2, np.float32), weights.T, metric="euclidean")
    assert found.tolist() == [300, 0, 600]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kernel", [None, "numpy"])
def test_extreme_sparse_lines(lib, dtype, kernel):
    a, b = of_all_sizes(8, 12, dtype), of_all_sizes(20, 12, dtype, 1)
    a[:, ::3], b[:, ::4], b[4] = 0, 0, 0
    left, right, options = scipy.sparse.csr_array(a), scipy.sparse.csr_array(b), {"metric": "cosine"}
    for x, y in [(left, b.T), (a, right.T), (a, lib.put(right).T), (left, right.T), (left, lib.put(right).T)]:
        found = lib.matmul(x, y, kernel=kernel, **options)
        assert_true(found.toarray() if scipy.sparse.issparse(found) else found, a, b, "cosine")


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_extreme_quantized_weights(lib, metric):
    values = np.random.default_rng(0).integers(-8, 8, (70, 288))
    scales = np.float32(10.0 ** np.linspace(-35, 35, 70))[:, None].repeat(9, axis=1)
    values[:, :32], scales[:, 0] = 0, 1
    weights = tilemul.Quantized(values, scales)
    b = weights.dequantize()
    a = np.vstack([of_all_sizes(6, 288, "float32"), b[::23]])
    assert_true(found := lib.matmul(a, lib.put(weights).T, metric=metric), a, b, metric)
    assert bits(found) == bits(lib.matmul(a, b.T, metric=metric))
    assert bits(found[1]) == bits(lib.matmul(a[1], weights.T, metric=metric))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_scan_of_extreme_lines_selects_as_the_full_product_does(lib, metric, dtype):
    corpus = of_all_sizes(3000, 40, dtype)
    queries, stored = np.vstack([corpus[:8], of_all_sizes(8, 40, dtype, 1)]), lib.put(corpus).T
    scores, final = unrounded(lib, queries, corpus.T, {"metric": metric})
    narrow = np.arange(3000) % 101 < 2
    cutoff = 1 if metric == "cosine" else 1e-30
    for more in [{"top_k": 4}, {"top_k": 4, "largest": metric != "cosine"}, {"threshold": cutoff}]:
        for options in ({"metric": metric, **more}, {"metric": metric, "allow": narrow, **more}):
            found = lib.matmul(queries, stored, **options)
            assert_selects(found, scores, final, candidates(scores, options), options)
    assert "scan" in lib.explain(queries, stored, metric=metric, top_k=4).kernel


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_a_collection_finds_each_of_its_rows(lib, metric):
    rows = of_all_sizes(6000, 40, "float32")
    docs = lib.create_collection("docs", 40, metric)
    for start, stop in [(0, 5000), (5000, 6000)]:
        docs.upsert(range(start, stop), rows[start:stop])
    for at in [*range(8), *range(5990, 6000)]:
        hits = docs.search(rows[at], k=3, threshold=int(metric == "cosine"))
        assert (list(hits.ids), list(hits.scores)) == ([at], [metric == "cosine"])


@pytest.mark.parametrize("kernel", families())
@pytest.mark.parametrize("dtype", ["float16", *FLOATS, "int8", "int32", "int64"])
@pytest.mark.parametrize("depth", [2, 33, 700])
def test_a_duplicate_scores_exactly(lib, kernel, dtype, depth):
    size = {"int8": 20, "int32": 2**28, "int64": 2**59}.get(dtype, 1)
    rows = (np.random.default_rng(depth).standard_normal((40, depth)) * size).astype(dtype)
    rows[0] = 1
    options = {"kernel": kernel, "out_dtype": "float64"}
    cosines = lib.matmul(rows, np.vstack([rows, -rows]).T, metric="cosine", **options)
    assert (cosines.diagonal() == 1).all()
    assert (cosines.diagonal(40) == -1).all()
    assert np.abs(cosines).max() == 1
    assert lib.matmul(rows, lib.put(rows).T, metric="cosine", threshold=1, **options).diagonal().all()
    assert not lib.matmul(rows, rows.T, metric="euclidean", **options).diagonal().any()


def test_a_duplicate_that_is_deeper_than_a_group(lib):
    rows = np.random.default_rng(0).standard_normal((12, 140_000), np.float32)
    assert (lib.matmul(rows, rows.T, metric="cosine").diagonal() == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sparse_duplicate_scores_exactly(lib, dtype):
    rows = scipy.sparse.random_array((600, 400), density=0.08, format="csr", dtype=dtype, rng=0)
    long = scipy.sparse.csr_array(np.full((30, 5000), np.linspace(0.1, 3, 30)[:, None], dtype))
    stored = lib.put(rows).T
    assert "pruned" in lib.explain(rows, stored, metric="cosine", threshold=1).kernel
    for a, b in [(rows, stored), (rows.toarray(), stored), (long, long.T), (long, long.toarray().T)]:
        assert (lib.matmul(a, b, metric="cosine", threshold=1).diagonal() == 1).all()


@pytest.mark.filterwarnings("error")
def test_a_scan_of_the_largest_floats(lib):
    rows = np.random.default_rng(0).uniform(-0.5, 1, (1000, 40)) * np.finfo(np.float64).max
    distances, ids = lib.topk(rows[:3], lib.put(rows).T, 1, metric="euclidean")
    assert (distances.tolist(), ids.tolist()) == ([[0]] * 3, [[0], [1], [2]])


def test_a_near_duplicate_stays_below_one(lib):
    a, b = np.float32([[1, 0]]), np.float32([[1, 1e-3], [1, 2e-3], [1, 0]])
    assert lib.topk(a, b.T, 3, metric="cosine")[1].tolist() == [[2, 0, 1]]
