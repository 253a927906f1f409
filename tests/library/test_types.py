"""Every pair of number types, the quantized epilogue, and the options that make no sense."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tilemul
from tilemul._contract.dtypes import DTYPES
from tilemul_workers._engine.native import families

INTEGERS = [name for name in DTYPES if "int" in name]


def exact(a, b):
    return a.astype(object) @ b.astype(object)


@pytest.mark.parametrize("stored", ["a", "b"])
def test_every_pair_of_types_multiplies(lib, stored):
    random = np.random.default_rng(0)
    a, b = random.integers(0, 4, (5, 9)), random.integers(0, 4, (9, 18))
    for left, right in itertools.product(DTYPES, DTYPES):
        x, y = a.astype(left), b.astype(right)
        result = lib.matmul(x, y, **{f"cache_{stored}": "always"})
        assert result.astype(int).tolist() == (x.astype(int) @ y.astype(int)).tolist(), (left, right)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float16", "float16", "float16"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("bfloat16", "uint8", "bfloat16"),
        ("bool", "int8", "int32"),
        ("uint8", "int16", "int64"),
        ("float32", "int16", "float32"),
        ("float32", "int32", "float64"),
    ],
)
def test_default_result_types(lib, a, b, expected):
    assert lib.matmul(np.ones((1, 1), a), np.ones((1, 1), b)).dtype == expected
    assert lib.matmul(np.ones((1, 1), b), np.ones((1, 1), a)).dtype == expected


@pytest.mark.parametrize("kernel", families())
@settings(max_examples=60)
@given(
    types=st.tuples(st.sampled_from(INTEGERS), st.sampled_from(INTEGERS)),
    bits=st.tuples(st.integers(1, 63), st.integers(1, 63)),
    zero_points=st.tuples(st.booleans(), st.booleans()),
    wide=st.sampled_from("ab"),
)
def test_integers_are_exact_or_refused(lib, kernel, types, bits, zero_points, wide):
    random = np.random.default_rng(bits)

    def extremes(side, shape):
        info = np.iinfo(types[side])
        low, high = max(info.min, -(2 ** (bits[side] - 1))), min(info.max, 2 ** (bits[side] - 1) - 1)
        return random.choice(np.array([low, high, 0, high // 3], types[side]), shape)

    a, b, a_zero, b_zero = extremes(0, (7, 5)), extremes(1, (5, 18)), extremes(0, 7), extremes(1, 18)
    a_zero, b_zero = a_zero * zero_points[0], b_zero * zero_points[1]
    expected = exact(
        a.astype(object) - a_zero.astype(object)[:, None], b.astype(object) - b_zero.astype(object)
    )
    options = {"kernel": kernel, "out_dtype": "int64", f"cache_{wide}": "always"}
    options |= {
        "a_zero_point": a_zero if zero_points[0] else None,
        "b_zero_point": b_zero if zero_points[1] else None,
    }
    if expected.min() >= -(2**63) and expected.max() < 2**63:
        assert lib.matmul(a, b, **options).tolist() == expected.tolist()
    else:
        with pytest.raises(tilemul.ResultOverflowError, match="overflows int64"):
            lib.matmul(a, b, **options)


@pytest.mark.parametrize("kernel", families())
@pytest.mark.parametrize("placement", ["auto", "workers"])
def test_an_int32_overflow_names_the_way_out(placed, kernel, placement):
    tm = placed[placement]
    a, b, options = (
        np.full((2, 33026), 255, np.uint8),
        np.full((33026, 17), 255, np.uint8),
        {"kernel": kernel},
    )
    with pytest.raises(tilemul.ResultOverflowError, match='out_dtype="int64"'):
        tm.matmul(a, b, placement=placement, **options)
    assert (tm.matmul(a, b, out_dtype="int64", placement=placement, **options) == 2147515650).all()


@pytest.mark.parametrize("kernel", families())
def test_row_zero_points(lib, kernel):
    a, b = np.tile(np.uint8([[5, 6], [9, 12]]), (5, 1)), np.tile(np.uint8([[1, 2], [3, 4]]), 17)
    result = lib.matmul(a, b, a_zero_point=[5, 10] * 5, kernel=kernel)
    assert result.tolist() == np.tile([[3, 4], [5, 6]], (5, 17)).tolist()


@pytest.mark.parametrize("left", ["int8", "uint8"])
@pytest.mark.parametrize("right", ["int8", "uint8"])
def test_results_equal_onnxs_reference(lib, left, right):
    from onnx import helper
    from onnx.reference import ReferenceEvaluator

    random = np.random.default_rng(0)
    shapes = {"a": (left, (9, 301)), "b": (right, (301, 35)), "za": (left, ()), "zb": (right, (35,))}
    given_values = {
        name: random.integers(0, 256, shape).astype(dtype) for name, (dtype, shape) in shapes.items()
    }
    (expected,) = ReferenceEvaluator(helper.make_node("MatMulInteger", list(shapes), ["y"])).run(
        None, given_values
    )
    a, b, a_zero, b_zero = given_values.values()
    for kernel in families():
        result = lib.matmul(a, lib.put(b), a_zero_point=a_zero, b_zero_point=b_zero, kernel=kernel)
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("wide", "ab")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_quantized_layer(lib, wide, axis):
    random = np.random.default_rng(0)
    a, b = random.integers(0, 256, (40, 70), np.uint8), random.integers(-128, 128, (70, 40), np.int8)
    bias, scale = random.integers(-9999, 9999, 40), random.random(40) / 300
    options = {
        "a_zero_point": 131,
        "bias": bias,
        "scale": scale,
        "channel_axis": axis,
        f"cache_{wide}": "always",
    }
    bias, scale = (np.expand_dims(values, 1 - axis) for values in (bias, scale))
    sums = (a.astype(int) - 131) @ b
    relu = lib.matmul(a, b, out_dtype="uint8", out_zero_point=9, clamp=(9, None), **options)
    assert relu.tolist() == np.clip(np.rint((sums + bias) * scale) + 9, 9, 255).tolist()
    assert np.array_equal(lib.matmul(a, b, out_dtype="float32", **options), np.float32(sums * scale + bias))


@pytest.mark.parametrize(
    ("dtype", "activations"),
    [*itertools.product(["int8", "uint8", "float16", "bfloat16"], ["float32"]), ("float32", "float64")],
)
def test_a_narrower_stored_matrix_stays_narrow(lib, dtype, activations):
    random = np.random.default_rng(0)
    weights, x = (
        random.integers(0, 256, (256, 64)).astype(dtype),
        random.integers(-9, 9, (3, 256)).astype(activations),
    )
    zero = random.integers(0, 99, 64) if "int" in dtype else None
    stored = lib.put(weights)
    assert lib.explain(x, stored).b.packed_bytes < 1.1 * weights.nbytes
    expected = x @ (weights.astype(activations) - (0 if zero is None else zero))
    assert np.array_equal(lib.matmul(x, stored, b_zero_point=zero), expected)
    assert np.array_equal(lib.matmul(stored.T, x.T, a_zero_point=zero), expected.T)


@pytest.mark.parametrize(
    ("largest", "scheme"), [(100, "u8_s8"), (1000, "f32"), (10**7, "f64"), (10**9, "i64")]
)
def test_wide_integers_take_the_fastest_kernel_that_is_exact(lib, largest, scheme):
    a = np.full((3, 4), largest)
    assert lib.explain(a, a.T).kernel.endswith(f"_{scheme}")
    assert (lib.matmul(a, a.T) == 4 * largest**2).all()


@pytest.mark.parametrize(
    ("dtype", "options", "text"),
    [
        ("float32", {"a_zero_point": 1}, "for an integer operand"),
        ("float32", {"out_dtype": "int32"}, "gives floats"),
        ("float32", {"multiplier": 1, "exponent": 0}, "for an integer result"),
        ("float32", {"bias": [1, 2]}, "2 values; give one, or 3"),
        ("float32", {"bias": 1e300}, "too large for float32"),
        ("float32", {"clamp": (1, 0)}, "above its high bound"),
        ("float32", {"clamp": (float("nan"), 0)}, "NaN"),
        ("float32", {"clamp": 0}, "give a pair"),
        ("float32", {"largest": False}, "needs top_k"),
        ("uint8", {"a_zero_point": 256}, "256, outside 0 to 255"),
        ("uint8", {"b_zero_point": [1, 2]}, "each column of b"),
        ("uint8", {"bias": 0.5}, "whole numbers"),
        ("uint8", {"clamp": (0.5, None)}, "whole numbers"),
        ("uint8", {"scale": 2}, "needs out_dtype"),
        ("uint8", {"out_dtype": "int8"}, "needs 'scale'"),
        ("uint8", {"out_dtype": "bool"}, "cannot be bool"),
        ("uint8", {"out_zero_point": 1}, "needs 'scale'"),
        ("uint8", {"out_dtype": "int8", "scale": 1, "out_zero_point": 128}, "outside -128 to 127"),
        ("uint8", {"out_dtype": "int8", "scale": float("inf")}, "finite"),
        ("uint8", {"out_dtype": "int8", "multiplier": 1}, "give both"),
        ("uint8", {"out_dtype": "int8", "multiplier": 2**31, "exponent": 0}, "outside 0 to"),
        ("uint8", {"out_dtype": "int8", "multiplier": 1, "exponent": 31}, "outside -31 to 30"),
        ("uint8", {"out_dtype": "int8", "multiplier": 1, "exponent": 0, "scale": 1}, "not both"),
        ("complex64", {}, "complex"),
    ],
)
def test_options_that_make_no_sense_are_refused(lib, dtype, options, text):
    with pytest.raises(tilemul.InvalidRequestError, match=text):
        lib.matmul(np.ones((4, 2), dtype), np.ones((2, 3), dtype), **options)


def test_values_past_int64_are_refused(lib):
    with pytest.raises(tilemul.InvalidRequestError, match="outside int64"):
        lib.matmul(np.uint64([[2**63]]), np.uint64([[1]]))


def test_a_family_that_the_cpu_lacks_is_refused_with_the_reason(lib):
    foreign = "avx2" if "neon" in families() else "neon"
    with pytest.raises(tilemul.InvalidRequestError, match=f"the CPU lacks {foreign}"):
        lib.matmul(np.ones((1, 1)), np.ones((1, 1)), kernel=foreign)


def test_a_large_bias_stays_exact_beside_one_spelt_as_a_float(lib):
    assert lib.matmul([[1]], [[1, 1]], bias=[2**53 + 1, 1.0]).tolist() == [[2**53 + 2, 2]]


@pytest.mark.parametrize(("value", "splits"), [(2**22, 3), (2**30, 1)])
def test_checked_sums_split_only_where_no_part_can_overflow(lib, value, splits):
    row, column = np.full(140_001, value), np.repeat([value, -value], [70_001, 70_000])
    assert lib.explain(row, column).depth_splits == splits
    assert lib.matmul(row, column) == value**2


def test_deep_bytes_are_exact(lib):
    a, b = np.full((2, 140_000), 255, np.uint8), np.full((140_000, 3), -128, np.int8)
    assert (lib.matmul(a, b, b_zero_point=127, out_dtype="int64") == -255 * 255 * 140_000).all()
    with pytest.raises(tilemul.ResultOverflowError):
        lib.matmul(a, b)
