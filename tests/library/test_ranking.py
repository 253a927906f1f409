import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.workers.tiles import assert_is_stable_sort, bits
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


def rows_of_scores(random, columns, dtype):
    """Rows that are shuffled, rising, falling, tied, of every size, and best where a sample looks."""
    noise = random.normal(size=columns) * 1000
    rows = [noise, np.sort(noise), -np.sort(noise), noise // 900, np.zeros(columns), noise * (noise > 1500)]
    rows += [noise + 9000 * (np.arange(columns) % step == step // 2) for step in range(3, 60, 2)]
    if np.dtype(dtype).kind == "f":
        rows += [np.ldexp(noise, random.integers(-140, 100, columns)), np.where(noise > -900, np.nan, noise)]
    return np.array(rows).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("k", [1, 24, 25, 300, 2999, 3000])
def test_any_k_is_a_stable_sort_without_numpy(lib, dtype, k, monkeypatch):
    random = np.random.default_rng(k)
    allow = random.random(3000) < 0.6
    for number, row in enumerate(rows_of_scores(random, 3000, dtype)):
        a, largest = np.array([[1], [-1]], dtype), bool(number % 2)
        scores, excluded = lib.matmul(a, row[None]), np.stack([row > 2000, random.random(3000) < 0.1])
        for allowed, masks in [(None, {}), (allow & ~excluded, {"allow": allow, "exclude": excluded})]:
            kind = TopK(k, largest)
            expected = kind.whole(kind.select(scores, allowed), scores.shape, scores.dtype)
            with monkeypatch.context() as patch:
                patch.delattr(TopK, "_sorted")
                values, indices = lib.topk(a, row[None], k, largest=largest, **masks)
            assert indices.tolist() == expected["indices"].tolist()
            assert bits(values) == bits(expected["values"])


def test_a_negative_zero_keeps_its_sign_and_its_place(lib):
    values, indices = lib.topk(np.float32([0]), np.ones((1, 40), np.float32), 30, scale=[1, -1] * 20)
    assert indices.tolist() == list(range(30))
    assert np.signbit(values).tolist() == [False, True] * 15
