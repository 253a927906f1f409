"""A matrix against its own transpose computes one triangle, and threads may share a long depth."""

import numpy as np
import pytest

import tilemul
from tests.workers.tiles import bits
from tilemul_workers._engine.native import families

pytestmark = pytest.mark.skipif(
    "portable" not in families(), reason="NumPy's sums have an order of their own"
)


def samples(rows, columns, dtype):
    return (np.random.default_rng(rows).normal(size=(rows, columns)) * 30).astype(dtype)


@pytest.mark.parametrize("kernel", families()[:-2] or ["portable"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8", "int32"])
@pytest.mark.parametrize("shape", [(200, 97), (300, 650), (5000, 131), (66_000, 100)], ids=str)
def test_a_gram_matrix_has_the_bits_of_the_plain_product(lib, kernel, dtype, shape):
    x = samples(*shape, dtype)
    options = {"kernel": kernel, "out_dtype": "float64"}
    expected = lib.matmul(x.T, x.copy(), cache_b="always", **options)
    for lines in (x.T, x.T.copy()):
        assert np.array_equal(lib.matmul(lines, lines.T, **options), expected)


@pytest.mark.parametrize(
    "options",
    [{"metric": "cosine"}, {"metric": "euclidean"}, {"scale": 0.5, "bias": 2}, {"bias": np.arange(150.0)}],
    ids="-".join,
)
@pytest.mark.parametrize("depth", [300, 4000])
def test_options_and_stored_operands_keep_their_bits(lib, options, depth):
    x, out = samples(150, depth, "float32"), np.full((150, 150), np.nan, np.float32)
    expected, stored = lib.matmul(x, x.copy().T, cache_b="always", **options), lib.put(x)
    assert bits(lib.matmul(stored, stored.T, **options)) == bits(expected)
    assert bits(lib.matmul(x, x.T, out=out, **options)) == bits(expected)
    assert bits(lib.matmul(x, x[::-1].copy().T)) == bits(lib.matmul(x, x.T)[:, ::-1])  # the same prepared one


def test_tiles_below_the_diagonal_are_left_out():
    x = np.broadcast_to(np.float32(1), (20_000, 2000))
    with tilemul.embedded(2) as tm:
        half, whole = tm.explain(x, x.T), tm.explain(x, np.broadcast_to(np.float32(2), x.T.shape))
    assert 0.5 < half.tiles / whole.tiles < 0.6
    assert all(right > top for top, _, _, right in half.tile_extents)


def test_several_tiles_are_mirrored(monkeypatch):
    monkeypatch.setattr("tilemul_workers._planning.planner._IN_PROCESS_BYTES", 0)
    x = samples(2500, 200, "float32")
    with tilemul.embedded(2) as tm:
        assert tm.explain(x, x.T).tiles > 1
        assert np.array_equal(tm.matmul(x, x.T), tm.matmul(x, x.copy().T))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_shared_depth_serves_other_sizes_and_selections(threads):
    with tilemul.embedded(threads) as tm:
        for rows, columns, depth in [(40, 70, 4000), (33, 128, 2049), (64, 65, 4096)]:
            a, b = samples(rows, depth, "float32"), samples(depth, columns, "float32")
            assert bits(tm.matmul(a, b)) == bits(tm.matmul(a, b, cache_b="always"))
            assert bits(tm.topk(a, b, 3)[0]) == bits(tm.topk(a, b, 3, cache_b="always")[0])
