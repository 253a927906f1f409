"""`Quantized` and `quantize`, without a product."""

import copy
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tilemul import InvalidRequestError, Quantized, quantize


def per_weight(q, array):
    return np.repeat(array.astype(np.float64), q.group_size or q.inputs, axis=1)[:, : q.inputs]


def nearest_float32(exact):
    guess = np.float32(float(exact))
    around = [np.nextafter(guess, np.float32(-np.inf)), guess, np.nextafter(guess, np.float32(np.inf))]
    return min(around, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) & 1))


def test_codes_are_unsigned_with_the_earlier_value_in_the_low_nibble():
    signed = Quantized([[-8, 7, 0]], [1.0])
    assert (signed.codes.tolist(), signed.signed, signed.values.dtype) == ([[0xF0, 0x08]], True, np.int8)
    unsigned = Quantized([[1, 15, 2]], [1.0])
    assert (unsigned.codes.tolist(), unsigned.signed) == ([[0xF1, 0x02]], False)
    assert Quantized([[-128, 127]], [1.0], bits=8).codes.tolist() == [[0, 255]]


@pytest.mark.parametrize("scale_type", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("bits", "low"), [(4, -8), (4, 0), (8, -128), (8, 0)])
def test_a_weight_is_rounded_once(bits, low, scale_type):
    rng = np.random.default_rng(0)
    values, zeros = rng.integers(low, low + 2**bits, (3, 37)), rng.integers(low, low + 2**bits, (3, 3))
    scales, offsets = rng.normal(size=(3, 3)).astype(scale_type), rng.normal(size=(3, 3)).astype(np.float32)
    q = Quantized(values, scales, zeros, offsets, bits)
    assert (q.group_size, q.shape, q.dtype) == (16, (3, 37), np.float32)
    assert q.scales.dtype == (np.float16 if scale_type is np.float16 else np.float32)
    np.testing.assert_array_equal(q.values, values)
    terms = (per_weight(q, q.scales), values - per_weight(q, zeros), per_weight(q, offsets))
    triples = zip(*(term.flat for term in terms), strict=True)
    exact = [Fraction(scale) * int(steps) + Fraction(offset) for scale, steps, offset in triples]
    assert q.dequantize().ravel().tolist() == list(map(nearest_float32, exact))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("offset", "ulps"), [(2.0**-100, 2), (-(2.0**-100), 1), (0, 2)])
def test_an_offset_too_small_for_float64_still_breaks_a_tie(sign, offset, ulps):
    q = Quantized([[3]], [sign * (1 + 2.0**-23)], offsets=sign * offset)
    assert q.dequantize().item() == sign * (3 + ulps * 2.0**-22)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("inputs", "group_size"), [(64, 16), (101, 32), (1, 64), (300, 128), (333, None)])
def test_a_weight_moves_by_at_most_half_a_step_at_any_magnitude(inputs, group_size, bits, symmetric):
    rng = np.random.default_rng(1)
    weights = (rng.normal(size=(400, inputs)) * 10 ** rng.uniform(-44, 37, (400, 1))).astype(np.float32)
    weights[0], weights[1], weights[2:, ::7] = 0, 3, 0
    q = quantize(weights, bits, group_size, symmetric=symmetric)
    assert (q.bits, q.group_size, q.zero_points is None) == (bits, group_size, symmetric)
    assert (np.abs(q.dequantize() - weights) <= np.abs(per_weight(q, q.scales)) * 0.5001).all()
    assert not q.dequantize()[weights == 0].any()
    again = Quantized(q.values, q.scales, q.zero_points, bits=bits)
    np.testing.assert_array_equal(again.codes, q.codes)


def test_four_bits_use_all_levels_and_take_four_and_a_half_bits():
    weights = np.random.default_rng(2).normal(size=(64, 256))
    q = quantize(weights)
    assert (np.unique(q.values).tolist(), q.nbytes) == ([*range(-8, 8)], weights.size * 4.5 / 8)
    assert np.linalg.norm(q.dequantize() - weights) < 0.088 * np.linalg.norm(weights)
    np.testing.assert_array_equal(quantize(weights[5:9]).codes, q.codes[5:9])


def test_tensors_are_taken():
    torch = pytest.importorskip("torch")
    weights = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    np.testing.assert_array_equal(quantize(weights).codes, quantize(weights.detach().float().numpy()).codes)
    with pytest.raises(InvalidRequestError, match="tensor on meta"):
        quantize(weights.to("meta"))


@pytest.mark.parametrize("shape", [(0, 40), (3, 0), (0, 0)])
@pytest.mark.parametrize("group_size", [32, None])
def test_empty_weights(shape, group_size):
    q = quantize(np.ones(shape), group_size=group_size)
    assert q.dequantize().shape == Quantized(q.values, q.scales).shape == shape


def test_views_and_copies():
    q = quantize(np.random.default_rng(3).normal(size=(6, 40)), symmetric=False)
    weights = q.dequantize()
    for index in (slice(1, 4), slice(None, None, -2), [5, 0, 0], np.arange(6) > 2, -1):
        np.testing.assert_array_equal(np.asarray(q[index]), weights[index])
        np.testing.assert_array_equal(np.asarray(q.T[:, index]), weights.T[:, index])
    assert np.shares_memory(q[1:4].codes, q.T.codes)
    with pytest.raises(IndexError, match="whole outputs"):
        q.T[:3]
    with pytest.raises(TypeError, match="not iterable"):
        list(q.T)
    for twin in (pickle.loads(pickle.dumps(q.T, 4)), copy.deepcopy(q.T)):
        np.testing.assert_array_equal(twin.dequantize(), weights.T)
        assert not any(array.flags.writeable for array in twin.arrays.values())


def test_it_keeps_its_own_copy():
    values, scales = np.ones((1, 2), np.uint8), np.ones((1, 1), np.float32)
    q = Quantized(values, scales, bits=8)
    values[:], scales[:] = 0, 0
    assert q.dequantize().tolist() == [[1, 1]]
    with pytest.raises(AttributeError):
        q.bits = 4


VALUES, SCALES = np.zeros((2, 64), int), np.ones((2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantized(VALUES, np.ones((2, 3))), r"scales has shape \(2, 3\).*\(2, 2\) or \(2, 4\)"),
        (lambda: Quantized(VALUES, np.ones((3, 2))), r"scales has shape \(3, 2\), but needs \(2, 2\)"),
        (lambda: Quantized(VALUES, SCALES, group_size=16), r"needs \(2, 4\)"),
        (lambda: Quantized(VALUES, None), "scales must be a dense array"),
        (lambda: Quantized(VALUES, SCALES * np.inf), r"scales holds inf at \[0, 0\]"),
        (lambda: Quantized(VALUES, SCALES * 1e300), "scales holds 1e.300.*float32 cannot hold"),
        (lambda: Quantized(VALUES + 16, SCALES), "values holds 16.*from 0 to 15"),
        (lambda: Quantized([[-1, 8]], [1]), r"values holds 8 at \[0, 1\].*from -8 to 7"),
        (lambda: Quantized(VALUES - 129, SCALES, bits=8), "values holds -129"),
        (lambda: Quantized(VALUES + 0.5, SCALES), "values must be integers"),
        (lambda: Quantized(VALUES[0], SCALES), r"\(outputs, inputs\), not \(64,\)"),
        (lambda: Quantized(VALUES, SCALES, SCALES / 2), "zero_points holds 0.5"),
        (lambda: Quantized(VALUES, SCALES, 16), "zero_points holds 16"),
        (lambda: Quantized(VALUES, SCALES, [1, 2]), "zero_points has shape"),
        (lambda: Quantized(VALUES, SCALES, offsets=np.nan), "offsets holds nan"),
        (lambda: Quantized(VALUES, SCALES, bits=3), "bits must be 4 or 8, not 3"),
        (lambda: quantize(VALUES, group_size=48), "group_size must be .* not 48"),
        (lambda: quantize(VALUES, symmetric="no"), "symmetric must be"),
        (lambda: quantize([[1, np.nan]]), r"weights holds nan at \[0, 1\]"),
        (lambda: quantize([[1, -np.inf]]), "weights holds -inf"),
        (lambda: quantize([[1e300]]), "weights holds 1e.300"),
        (lambda: quantize([[1j]]), "complex"),
        (lambda: quantize([[1], [2, 3]]), "not an array of numbers"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call()
