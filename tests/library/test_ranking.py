import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.workers.tiles import assert_is_stable_sort
from tilemul._contract.dtypes import BFLOAT16
from tilemul_workers._ops.top_k import TopK


@pytest.mark.parametrize("placement", ["auto", "workers"])
@pytest.mark.parametrize(("dtype", "small"), [("bfloat16", 2.0**-10), ("float16", 2.0**-13)])
@pytest.mark.parametrize("kernel", [None, "numpy"])
@pytest.mark.parametrize("depth", [2, 70_000])
def test_scores_are_ranked_before_they_are_rounded(placed, placement, dtype, small, kernel, depth):
    tm = placed[placement]
    query, corpus = np.zeros((1, depth), dtype), np.zeros((2, depth), dtype)
    query[:, [0, -1]], corpus[:, [0, -1]] = 1, [[1, small], [1, 2 * small]]
    stored = tm.put(corpus).T
    for _ in range(3):
        values, indices = tm.topk(query, stored, 1, placement=placement, kernel=kernel)
        assert (values.dtype, values.tolist(), indices.tolist()) == (dtype, [[1]], [[1]])


def test_exact_sums_are_ranked_before_they_become_float32(lib):
    values, indices = lib.topk([[1]], [[2**30, 2**30 + 1]], 1, out_dtype="float32")
    assert (values.tolist(), indices.tolist()) == ([[2.0**30]], [[1]])


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["float16", BFLOAT16, "float32", "float64", "uint8", "int64"]),
    columns=st.sampled_from([1, 9, 1500]),
    levels=st.sampled_from([2, 100, 10**4]),
    kind=st.builds(TopK, st.sampled_from([1, 70, 1000, 2000]), st.booleans()),
)
def test_selecting_in_numpy_is_a_stable_sort(dtype, columns, levels, kind):
    random = np.random.default_rng([columns, levels])
    scores = random.integers(-levels, levels, (3, columns)).astype(dtype)
    if scores.dtype.kind not in "iu":
        scores.flat[random.integers(0, scores.size, 12)] = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0] * 2
    assert_is_stable_sort(kind.select(scores), scores, kind)


def test_a_large_k_sorts_whole_rows_and_needs_no_heap(lib, monkeypatch):
    a, b = np.random.default_rng(0).integers(-99, 99, (2, 100_000, 8)).astype(np.float32)
    calls, select = [], TopK.select
    monkeypatch.setattr(
        TopK, "select", lambda kind, scores, _: calls.append(scores.shape) or select(kind, scores)
    )
    _, indices = lib.topk(a[:32], b.T, len(b))
    assert np.array_equal(indices, np.argsort(-(a[:32] @ b.T), kind="stable"))
    assert (sum(rows for rows, _ in calls), {columns for _, columns in calls}) == (32, {100_000})
