"""The row functions of every family: near float64, with bits that padding and batching do not move."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tilemul import InvalidRequestError
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.native import families
from tilemul_workers._engine.rows import MAPS
from tools.float_digests import row_digest

COMPILED = [family for family in families() if family != "numpy"]
EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": special.erf,
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
    "sin": np.sin,
    "cos": np.cos,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
SPECIAL = np.float32([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-45, 3e38, -3e38, np.inf, -np.inf, np.nan])


@pytest.fixture(scope="module", params=COMPILED)
def rows(request):
    return Engine(2, frozenset({request.param})).rows


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_same_bits(found, expected):
    assert_array_equal(found.view(np.uint32), expected.view(np.uint32), strict=True)


@pytest.mark.parametrize("family", COMPILED)
def test_each_family_gives_the_released_bits(family):
    assert row_digest(family) == "df109dc0c04d125b"


@pytest.mark.parametrize("name", MAPS)
def test_a_function_is_within_a_few_roundings_over_all_of_float32(rows, name):
    patterns = np.random.default_rng(1).integers(0, 2**32, 5000, np.uint32)
    x = np.concatenate([patterns.view(np.float32), normal(5000) * 3, normal(2000) * 50, SPECIAL])
    with np.errstate(all="ignore"):
        expected = EXACT[name](x.astype(np.float64)).astype(np.float32)
    # The far left of these is tiny, and its relative error grows with the exponent.
    floor = 1e-7 if "gelu" in name else 1e-36 if name in ("silu", "sigmoid") else 2e-45
    assert_allclose(rows.map(name, x), expected, rtol=4e-7, atol=floor)


@pytest.mark.parametrize("name", MAPS)
def test_a_value_has_the_same_bits_in_a_loops_tail(rows, name):
    x = np.abs(normal(83)) if name in ("log", "sqrt", "rsqrt") else normal(83) * 4
    assert_same_bits(np.stack([rows.map(name, np.array(each)) for each in x]), rows.map(name, x))


def test_a_power_has_the_special_cases_of_c(rows):
    bases = np.concatenate([SPECIAL, np.abs(normal(50)) * 1e4])[:, None]
    exponents = np.concatenate([SPECIAL, normal(50) * 3])
    with np.errstate(all="ignore"):
        expected = (bases.astype(np.float64) ** exponents).astype(np.float32)
    found = rows.power(bases, exponents)
    assert_allclose(found, expected, rtol=1.2e-7, atol=2e-45)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("centres", [False, True])
@pytest.mark.parametrize("width", [1, 31, 32, 100, 4099])
def test_a_norm(rows, width, centres):
    x, (weight, bias) = normal(21, width) * 3 + 1, normal(2, width)
    exact = x.astype(np.float64) - centres * x.mean(1, np.float64, keepdims=True)
    exact /= np.sqrt((exact**2).mean(1, keepdims=True) + 0.01)
    found = rows.normalize(x, (width,), weight, bias, 0.01, centres=centres)
    assert_allclose(found, exact * weight + bias, atol=3e-6)
    assert_allclose(rows.normalize(x, (width,), None, None, 0.01, centres=centres), exact, atol=1e-6)
    assert_same_bits(rows.normalize(x[7], (width,), weight, bias, 0.01, centres=centres), found[7])


def spread(x, axis, filler, length=700):
    """The values with a filler before, between and after them along an axis, and their new places."""
    places = np.sort(np.random.default_rng(2).choice(np.arange(5, length - 5), x.shape[axis], replace=False))
    wider = np.full((length, *np.moveaxis(x, axis, 0).shape[1:]), filler, x.dtype)
    wider[places] = np.moveaxis(x, axis, 0)
    return np.moveaxis(wider, 0, axis), places


@pytest.mark.parametrize("takes_log", [False, True])
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
def test_a_softmax_ignores_masked_entries(rows, masked, takes_log):
    x = normal(9, 300) * 4
    found, (wider, places) = rows.softmax(x, takes_log=takes_log), spread(x, 1, masked)
    assert_allclose(
        found, (special.log_softmax if takes_log else special.softmax)(x.astype(float), 1), 3e-6, 1e-7
    )
    assert_same_bits(rows.softmax(wider, takes_log=takes_log)[:, places], found)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
def test_a_sum_ignores_zeros(rows, axes):
    x = normal(3, 5, 300)
    assert_allclose(rows.sum(x, axes), x.sum(axes, np.float64), rtol=1e-7)
    assert_allclose(rows.sum(x, axes, averages=True), x.mean(axes, np.float64), rtol=1e-7)
    assert_same_bits(rows.sum(spread(x, axes[-1], -0.0)[0], axes), rows.sum(x, axes))


@pytest.mark.parametrize(
    "shapes",
    [
        [(7,), (7,)],
        [(7,), (2, 7, 3)],
        [(2, 3, 7), (7,)],
        [(200, 9), (9, 70)],
        [(2, 1, 3, 5, 4), (3, 1, 4, 17)],
        [(3, 0), (0, 4)],
        [(0, 3, 2), (2, 4)],
    ],
    ids=str,
)
def test_a_product_has_numpys_shapes(rows, shapes):
    a, b = (normal(*shape) for shape in shapes)
    assert_allclose(rows.matmul(a, b), a @ b, atol=1e-5, strict=True)
    assert_same_bits(rows.matmul(np.asfortranarray(a), np.asfortranarray(b)), rows.matmul(a, b))


def test_a_product_ignores_zeros_and_other_rows(rows):
    a, b = normal(11, 300), normal(300, 37)
    expected = rows.matmul(a, b)
    assert_same_bits(rows.matmul(spread(a, 1, 0)[0], spread(b, 0, -3)[0]), expected)
    assert_same_bits(rows.matmul(a[4], b[:, 5:9]), expected[4, 5:9])


def exact_attention(query, key, value, bias):
    key, value = (x.repeat(query.shape[1] // x.shape[1], 1).astype(np.float64) for x in (key, value))
    return special.softmax(query @ key.mT * 0.2 + bias, -1) @ value


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mask_type", [None, bool, float])
@pytest.mark.parametrize(("queries", "key_heads", "width"), [(1, 2, 64), (41, 6, 19), (41, 1, 48)])
def test_attention(rows, queries, key_heads, width, mask_type, is_causal):
    query, key, value = (
        normal(2, 6, queries, 13),
        normal(2, key_heads, 50, 13),
        normal(2, key_heads, width, 50).mT,
    )
    allowed = (normal(2, 1, queries, 50) > 0) | (np.arange(50) == 0) | (mask_type is None)
    bias = np.where(allowed, normal(6, 1, 50) * (mask_type is float), np.float32(-np.inf))
    mask = {None: None, bool: allowed, float: bias}[mask_type]
    bias = np.where(np.tri(queries, 50, dtype=bool) | (not is_causal), bias, -np.inf)
    found = rows.attend(query, key, value, mask, 0.2, is_causal=is_causal)
    assert_allclose(found, exact_attention(query, key, value, bias), atol=2e-6)


@pytest.mark.parametrize("filler", [5, np.nan, np.inf])
@pytest.mark.parametrize("as_floats", [False, True])
def test_attention_sums_over_the_unmasked_keys_alone(rows, filler, as_floats):
    query, key, value = normal(1, 4, 5, 16), normal(1, 2, 300, 16), normal(1, 2, 300, 24)
    allowed = spread(np.ones(300, bool), 0, False)[0]
    mask = np.where(allowed, np.float32(0), -np.inf) if as_floats else allowed
    found = rows.attend(
        query, spread(key, 2, filler)[0], spread(value, 2, filler)[0], mask, 0.2, is_causal=False
    )
    assert_same_bits(found, rows.attend(query, key, value, None, 0.2, is_causal=False))


def test_attention_by_steps_has_the_bits_of_one_pass(rows):
    query, key, value = normal(1, 6, 70, 16), normal(1, 2, 70, 16), normal(1, 2, 70, 16, seed=1)
    steps = [
        rows.attend(query[:, :, at - 1 : at], key[:, :, :at], value[:, :, :at], None, 0.2, is_causal=False)
        for at in range(1, 71)
    ]
    assert_same_bits(np.concatenate(steps, 2), rows.attend(query, key, value, None, 0.2, is_causal=True))


def test_a_query_that_may_see_no_key_gives_zeros(rows):
    x, mask = normal(1, 1, 3, 8), np.array([[False], [True], [False]])
    assert rows.attend(x, x, x, mask, 1, is_causal=False).any(-1).ravel().tolist() == [False, True, False]
    assert not rows.attend(x, x[:, :, :0], x[:, :, :0], None, 1, is_causal=False).any()


def test_shapes_that_do_not_fit_are_refused(rows):
    x = normal(2, 3, 4, 5)
    for call in [
        lambda: rows.normalize(x, (4,), None, None, 0, centres=True),
        lambda: rows.normalize(x, (5,), normal(4), None, 0, centres=True),
        lambda: rows.normalize(x, (5,), None, normal(6), 0, centres=True),
        lambda: rows.matmul(x, x),
        lambda: rows.attend(x, x[:, :2], x[:, :2], None, 1, is_causal=False),
        lambda: rows.attend(x, x[:, :, :3], x, None, 1, is_causal=False),
        lambda: rows.attend(x, x, x[:1], None, 1, is_causal=False),
    ]:
        with pytest.raises(InvalidRequestError, match=r"\(\d"):
            call()
