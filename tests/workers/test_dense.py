import ctypes
import ctypes.util
import platform
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from tests.workers.tiles import bits, kernels, name_of, run
from tilemul_workers._engine.kernel_table import KERNELS
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._ops.epilogue import Epilogue

FLOAT_SCHEMES = [name for name in SCHEMES if name.startswith(("f32", "f64"))]
ON_CPUS = [kernel for kernel in kernels(*FLOAT_SCHEMES, compiled=True) if kernel.target.device.name == "cpu"]

rows = st.integers(1, 19)
depths = st.sampled_from([0, 1, 2, 3, 5, 31, 255, 256, 257, 515, 1024, 1027])
columns = st.sampled_from([1, 2, 7, 8, 9, 15, 16, 17, 33, 48, 49, 64, 100, 129, 200])
views = st.sampled_from(["C", "F", "strided", "reversed"])


def laid_out(matrix, view):
    if view == "strided":
        return np.repeat(np.repeat(matrix, 2, axis=0), 3, axis=1)[::2, ::3]
    return matrix[::-1, ::-1].copy()[::-1, ::-1] if view == "reversed" else np.asarray(matrix, order=view)


def operands(scheme, m, k, n):
    random = np.random.default_rng([m, k, n])
    b = random.integers(-128, 128, (k, n)) if scheme.wide == "int8" else random.standard_normal((k, n))
    return random.standard_normal((m, k)).astype(scheme.narrow), b.astype(scheme.wide)


def test_the_compiled_kernels_are_present():
    assert "portable" in FEATURES


@pytest.mark.parametrize("kernel", kernels(*FLOAT_SCHEMES, "bf16"), ids=name_of)
@settings(max_examples=25)
@given(m=rows, k=depths, n=columns, a_view=views, b_view=views)
def test_odd_and_strided_shapes_are_within_the_rounding_bound(kernel, m, k, n, a_view, b_view):
    a, b = operands(kernel.scheme, m, k, n)
    result = run(kernel, laid_out(a, a_view), laid_out(b, b_view))
    a, b = a.astype(np.float64), b.astype(np.float64)
    bound = (k + 1) * np.finfo(kernel.scheme.sums).eps * (np.abs(a) @ np.abs(b))
    assert (np.abs(result - a @ b) <= bound).all()


@pytest.mark.parametrize("kernel", kernels(*FLOAT_SCHEMES, "bf16", "u8_s8", compiled=True), ids=name_of)
def test_every_register_tile_is_exact_on_small_whole_numbers(kernel):
    random = np.random.default_rng(0)
    b = random.integers(-9, 9, (261, 149))
    for m in range(1, 2 * kernel.rows + 2):
        a = random.integers(0, 9, (m, 261))
        epilogue = Epilogue(np.dtype("float64"), integer_sums=kernel.scheme.sums == "int32")
        result = run(
            kernel,
            a.astype(kernel.scheme.narrow),
            b.astype(kernel.scheme.wide),
            epilogue,
            threads=1,
            shard_lines=256,
        )
        assert result.tolist() == (a @ b).tolist()


@pytest.mark.parametrize("kernel", kernels("f32", "f64_f32", "f32_s8", "f64_s8", compiled=True), ids=name_of)
@pytest.mark.parametrize("m", [1, 3, 5, 9])
def test_panels_in_long_lanes_keep_their_own_columns_and_zero_points(kernel, m):
    random = np.random.default_rng(m)
    a, b, zero = random.integers(-9, 9, (m, 260)), random.integers(-9, 9, (260, 430)), None
    if kernel.scheme.wide == "int8":
        zero = random.integers(-9, 9, (1, 430))
    epilogue = Epilogue(np.dtype(kernel.scheme.sums), column_zero=zero)
    typed = a.astype(kernel.scheme.narrow), b.astype(kernel.scheme.wide)
    result = run(kernel, *typed, epilogue, threads=1, shard_lines=512)
    assert result.tolist() == (a @ (b if zero is None else b - zero)).tolist()


def rounded(value, dtype):
    """A fraction, rounded once to the type."""
    if not value:
        return value
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (exponent - np.finfo(dtype).nmant)
    return round(value / step) * step


@pytest.mark.parametrize("kernel", kernels(*FLOAT_SCHEMES, compiled=True), ids=name_of)
def test_sums_follow_the_documented_order(kernel):
    a, b = operands(kernel.scheme, 7, 600, 17)
    result = run(kernel, a, b)
    for row, column in [(0, 0), (6, 16)]:
        total = Fraction(0)
        for start in range(0, 600, 256):
            chain = Fraction(0)
            for x, y in zip(a[row, start : start + 256], b[start : start + 256, column], strict=True):
                chain = rounded(chain + Fraction(float(x)) * Fraction(float(y)), result.dtype)
            total = rounded(total + chain, result.dtype)
        assert Fraction(float(result[row, column])) == total


@pytest.mark.parametrize("kernel", ON_CPUS, ids=name_of)
@pytest.mark.parametrize(("m", "n", "order"), [(1, 7, "C"), (5, 129, "F"), (19, 200, "C")])
def test_going_on_from_earlier_runs_gives_the_bits_of_one_sum(kernel, m, n, order):
    a, b = operands(kernel.scheme, m, 1300, n)
    prior = np.asarray(run(kernel, a[:, :512], b[:512]), order=order)
    assert bits(run(kernel, a[:, 512:], b[512:], Epilogue(prior.dtype, prior=prior))) == bits(
        run(kernel, a, b)
    )


@pytest.mark.parametrize("scheme", FLOAT_SCHEMES)
@settings(max_examples=12)
@given(m=rows, k=depths, n=columns, traversal=st.sampled_from(["linear", "z", "u", "hilbert"]))
@example(m=70, k=300, n=330, traversal="hilbert")
def test_bits_ignore_family_threads_traversal_shards_and_other_rows(scheme, m, k, n, traversal):
    a, b = operands(SCHEMES[scheme], m, k, n)
    first, *others = kernels(scheme, compiled=True)
    expected = run(first, a, b, threads=1, shard_lines=1024)
    for kernel in [first, *others]:
        assert bits(run(kernel, a, b, threads=3, shard_lines=64, traversal=traversal)) == bits(expected)
        assert bits(run(kernel, a[-1:], b)) == bits(expected[-1:])
        assert bits(run(kernel, a, b, transposed=True)) == bits(expected.T)


@pytest.mark.parametrize("kernel", kernels("f32_f16", "f64_f16", "f32_bf16", "f64_bf16"), ids=name_of)
@pytest.mark.parametrize("m", [1, 9])
def test_every_16_bit_value_widens_exactly_on_both_sides(kernel, m):
    values = np.arange(2**16, dtype=np.uint16).view(kernel.scheme.wide)
    with np.errstate(invalid="ignore"):
        expected = values.astype(kernel.scheme.sums) + 0  # a sum starts from +0
    ones = np.ones((m, 1), kernel.scheme.wide)
    assert bits(run(kernel, ones, values[None], shard_lines=2**15)[-1]) == bits(expected)
    assert bits(run(kernel, values[::7, None], ones[:1])[:, 0]) == bits(expected[::7])


@pytest.mark.parametrize("kernel", kernels("f32_s8", "f64_s8"), ids=name_of)
@pytest.mark.parametrize("m", [1, 3, 11])
def test_zero_points_beside_floats_are_subtracted_before_the_product(kernel, m):
    zero = np.arange(100, 127)[None]
    b = np.repeat(zero, 301, axis=0).astype(np.int8)
    b[7] += 1
    a = np.full((m, 301), 1e7 + 1, kernel.scheme.narrow)
    assert (run(kernel, a, b, Epilogue(a.dtype, column_zero=zero)) == 1e7 + 1).all()


@pytest.mark.parametrize("kernel", kernels("f32_bf16", "bf16"), ids=name_of)
def test_bfloat16_is_summed_in_float32(kernel):
    a = np.tile(np.array([256] + [1] * 254, "bfloat16"), (9, 1))
    assert (run(kernel, a, np.ones((255, 35), "bfloat16"), Epilogue(a.dtype)) == 510).all()


@pytest.mark.parametrize("kernel", kernels("f32", "f64"), ids=name_of)
def test_zero_times_nan_is_nan_and_padding_spreads_none(kernel):
    a = np.tile(np.array([0, 2], kernel.scheme.narrow), (9, 1))
    b = np.tile(np.array([[np.nan, 1], [3, np.inf]], kernel.scheme.wide), (1, 19))
    assert bits(run(kernel, a, b)) == bits(np.tile(np.array([np.nan, np.inf], a.dtype), (9, 19)))


@pytest.mark.parametrize("kernel", kernels("f32"), ids=name_of)
def test_depth_zero_gives_the_bias_even_after_another_product(kernel):
    run(kernel, *operands(kernel.scheme, 2, 40, 3))
    epilogue = Epilogue(np.dtype("float32"), bias=np.float32([[1, 2, 3]]))
    assert run(kernel, *operands(kernel.scheme, 2, 0, 3), epilogue).tolist() == [[1, 2, 3]] * 2


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="sets MXCSR")
@pytest.mark.parametrize("kernel", kernels("f32", compiled=True), ids=name_of)
def test_subnormals_survive_a_caller_that_flushes_them(kernel):
    libm, before = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    a, b = np.full((3, 2), 2.0**-140, np.float32), np.ones((2, 20), np.float32)
    libm.fegetenv(before)
    libm.fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | 0x8040))
    try:
        flushed, result = a + a, run(kernel, a, b)
    finally:
        libm.fesetenv(before)
    assert not flushed.any()
    assert (result == np.float32(2.0**-139)).all()


def test_row_tiles_that_share_a_strip_are_equally_wide():
    for target in {kernel.target for kernel in KERNELS}:
        taller_half = target.strip_panels[len(target.strip_panels) // 2 :]
        assert len(set(taller_half)) == 1
        assert taller_half[0] in (1, target.strip_panels[(len(target.strip_panels) - 1) // 2])
