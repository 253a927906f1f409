from fractions import Fraction

import numpy as np
import pytest

from tilemul._contract.convert import convert
from tilemul._contract.dtypes import BFLOAT16, DTYPES
from tilemul._contract.errors import InvalidRequestError


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize(("target", "largest_bits"), [("bfloat16", 0x7F7F), ("float16", 0x7BFF)])
def test_every_tie_and_its_neighbours_round_once(source, target, largest_bits):
    bits = np.arange(largest_bits + 1, dtype=np.uint16)
    values = bits.view(DTYPES[target]).astype(np.float64)
    ties = ((values[:-1] + values[1:]) / 2).astype(source)
    cases = [
        (np.nextafter(ties, 0), bits[:-1]),
        (ties, bits[:-1] + bits[:-1] % 2),
        (np.nextafter(ties, np.inf), bits[1:]),
    ]
    for given, expected in cases:
        np.testing.assert_array_equal(convert(given, target).view(np.uint16), expected)
        np.testing.assert_array_equal(convert(-given, target).view(np.uint16), expected | 0x8000)


@pytest.mark.parametrize(("dtype", "power"), [("int32", 30), ("int64", 62), ("uint64", 63)])
def test_wide_integers_round_once_to_bfloat16(dtype, power):
    tie = 2**power + 2 ** (power - 8)
    for sign in (1,) if dtype == "uint64" else (1, -1):
        rounded = convert(np.array([sign * (tie + step) for step in (-1, 0, 1)], dtype), BFLOAT16)
        expected = [2**power, 2**power, 2**power + 2 ** (power - 7)]
        assert [sign * Fraction(value) for value in rounded.tolist()] == expected


@pytest.mark.parametrize("target", DTYPES)
def test_every_pair_of_types_keeps_zero_and_one(target):
    for source in [*DTYPES.values(), object]:
        result = convert(np.array([[0, 1, 1], [0, 0, 1]], source).T, target)
        assert (result.dtype.name, result.tolist()) == (target, [[0, 0], [1, 0], [1, 1]])


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
def test_non_finite_values_stay(target):
    result = convert(np.array([np.nan, np.inf, -np.inf, -0.0]), target)
    assert str(result.tolist()) == "[nan, inf, -inf, -0.0]"


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (65520, "float32", "float16"),
        (1e5, "bfloat16", "float16"),
        (70000, "int32", "float16"),
        (3.4e38, "float32", "bfloat16"),
        (1e39, "float64", "bfloat16"),
        (1e39, "float64", "float32"),
        (10**400, object, "float64"),
        (0.5, "float32", "int32"),
        (np.nan, "float64", "int64"),
        (np.nan, object, "int64"),
        (2.0**63, "float64", "int64"),
        (2**63, "uint64", "int64"),
        (2**64, object, "uint64"),
        (-1, "int8", "uint64"),
        (128, "uint8", "int8"),
        (2, "int8", "bool"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_value_that_does_not_fit_is_named(value, source, target):
    with pytest.raises(InvalidRequestError, match=rf"at \[1, 0\], which {target} cannot hold"):
        convert(np.array([[0, 1], [value, 0]], source), target)
