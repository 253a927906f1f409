"""Quantized weights as an operand: every kind of product, against the same one with their float32 weights."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.workers.tiles import bits
from tilemul_workers._engine.native import FEATURES

RANDOM = np.random.default_rng(0)
WEIGHTS = tilemul.quantize(RANDOM.normal(size=(700, 200)), bits=4, group_size=32, symmetric=False)
FLOATS = WEIGHTS.dequantize()
ROWS = RANDOM.normal(size=(40, 200)).astype(np.float32)
OPTIONS = [
    {},
    {"bias": RANDOM.normal(size=700), "scale": 0.5, "clamp": (0, None), "out_dtype": "float16"},
    {"metric": "cosine"},
    {"top_k": 1, "cache_b": "always"},
    {"top_k": 5, "allow": np.arange(700) % 50 == 3},
    {"threshold": 25.0},
]

pytestmark = pytest.mark.skipif("portable" not in FEATURES, reason="NumPy's sums have an order of their own")


def plain(result):
    if scipy.sparse.issparse(result):
        return bits(result.toarray())
    return [bits(part) for part in result] if isinstance(result, tuple) else (result.dtype, bits(result))


@pytest.mark.parametrize("options", [*OPTIONS, {"metric": "euclidean", "top_k": 3}], ids="-".join)
@pytest.mark.parametrize("count", [1, 5, 40])
def test_options_give_the_bits_of_the_float32_weights(options, count):
    for _ in range(2):  # the second is prepared
        found = tilemul.matmul(ROWS[:count], WEIGHTS.T, **options)
        assert plain(found) == plain(tilemul.matmul(ROWS[:count], FLOATS.T, **options))


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "int8", "int64", "bool"])
def test_the_other_operand_may_have_any_type(dtype):
    rows = (ROWS * 9).astype(dtype)
    for count in (2, 40):
        assert plain(rows[:count] @ WEIGHTS.T) == plain(tilemul.matmul(rows[:count], FLOATS.T))
    found, expected = (
        tilemul.matmul(x, WEIGHTS.T, quantize_activations=True) for x in (rows, rows.astype(np.float32))
    )
    assert plain(found) == plain(expected)


@pytest.mark.parametrize(
    "product",
    [
        lambda w: tilemul.matmul(ROWS[0], w.T),
        lambda w: tilemul.matmul(ROWS, w, transpose_b=True),
        lambda w: tilemul.matmul(np.asfortranarray(ROWS), w.T),
        lambda w: tilemul.matmul(ROWS.reshape(2, 4, 5, 200), w.T),
        lambda w: tilemul.matmul(ROWS[:0], w.T),
        lambda w: tilemul.matmul(ROWS, w[:0].T),
        lambda w: tilemul.matmul(w, ROWS[0]),
        lambda w: tilemul.matmul(w, ROWS[0], top_k=4),
        lambda w: tilemul.matmul(w, ROWS.T.copy(), top_k=4),
        lambda w: tilemul.matmul(w, ROWS.reshape(2, 200, 20)),
        lambda w: tilemul.matmul(w, ROWS.reshape(1, 200, 40)),
        lambda w: tilemul.matmul(w, w.T),
        lambda w: tilemul.matmul(w.T, w, metric="cosine"),
        lambda w: tilemul.matmul(FLOATS.T[:3], w),
        lambda w: tilemul.matmul(FLOATS.T, w, top_k=2, allow=np.arange(200) % 70 == 69),
        lambda w: tilemul.matmul(scipy.sparse.csr_array(ROWS * (ROWS > 1)), w.T),
        lambda w: tilemul.matmul(w, scipy.sparse.csr_array(ROWS * (ROWS > 1)).T),
    ],
)
def test_any_shape_gives_the_bits_of_the_float32_weights(product):
    assert plain(product(WEIGHTS)) == plain(product(FLOATS))


@pytest.mark.parametrize("size", [128, None])
def test_a_split_depth_gives_the_bits_of_the_float32_weights(size):
    weights = tilemul.quantize(RANDOM.normal(size=(5, 66_001)), group_size=size)
    rows = RANDOM.normal(size=(2, 66_001)).astype(np.float32)
    exact = tilemul.matmul(rows, weights.dequantize().T)
    assert plain(rows @ weights.T) == plain(exact)
    assert np.abs(tilemul.matmul(rows, weights.T, quantize_activations=True) - exact).max() < 5


def test_weights_of_one_size_and_another_kind_share_no_prepared_product():
    for width, size, symmetric in [(4, 32, True), (8, 32, True), (4, 64, True), (4, 64, False)]:
        weights = tilemul.quantize(FLOATS[:200], bits=width, group_size=size, symmetric=symmetric)
        for side in (weights.T, weights):
            assert plain(ROWS @ side) == plain(tilemul.matmul(ROWS, side.dequantize()))


@pytest.mark.parametrize("options", OPTIONS[:-1], ids="-".join)
def test_quantized_activations_do_not_depend_on_the_batch(options):
    def product(rows):
        found = tilemul.matmul(rows, WEIGHTS.T, quantize_activations=True, **options)
        return found[0] if isinstance(found, tuple) else found

    assert bits(product(ROWS)) == [bits(product(row)) for row in ROWS]


def test_quantized_activations_are_close_on_either_side():
    found, exact = tilemul.matmul(ROWS, WEIGHTS.T, quantize_activations=True), ROWS @ FLOATS.T
    assert 0.001 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.01
    assert bits(tilemul.matmul(WEIGHTS, ROWS.T, quantize_activations=True).T) == bits(found)
    assert bits(tilemul.matmul(ROWS, WEIGHTS.T, quantize_activations=True, kernel="numpy")) == bits(found)


@pytest.mark.parametrize(
    ("a", "b", "options", "cause"),
    [
        (ROWS, FLOATS.T, {}, "needs quantized weights"),
        (scipy.sparse.csr_array(ROWS), WEIGHTS.T, {}, "a dense operand"),
        (FLOATS.T, WEIGHTS, {}, "along the summed axis"),
        (ROWS, WEIGHTS.T, {"metric": "euclidean"}, "no Euclidean"),
        (ROWS, WEIGHTS.T, {"kernel": "cuda"}, "no quantized operand"),
    ],
)
def test_what_cannot_quantize_activations_is_refused(a, b, options, cause):
    with pytest.raises(tilemul.InvalidRequestError, match=cause):
        tilemul.matmul(a, b, quantize_activations=True, **options)
