import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.workers.tiles import kernels, name_of, run
from tilemul_workers._ops.epilogue import Epilogue, SumOverflowError

BYTE_KERNELS = kernels("u8_s8")


def integers(out="int32", **fields):
    arrays = {
        name: np.array(
            values,
            {"scale": "float64", "multiplier": "int32", "exponent": "int32"}.get(name, "int64"),
            ndmin=2,
        )
        for name, values in fields.items()
        if name not in ("low", "high", "out_zero_point", "fits_int32")
    }
    return Epilogue(np.dtype(out), integer_sums=True, **fields | arrays)


def exact(a, b):
    return (a.astype(object) @ b.astype(object)).tolist()


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
@settings(max_examples=30)
@given(
    m=st.integers(1, 19),
    k=st.sampled_from([0, 1, 3, 4, 6, 511, 513, 1025, 2051]),
    n=st.integers(1, 150),
    fits=st.booleans(),
)
def test_bytes_with_zero_points_are_exact_at_the_extremes(kernel, m, k, n, fits):
    random = np.random.default_rng([m, k, n])
    a, row_zero = (random.choice(np.uint8([0, 1, 128, 254, 255]), shape) for shape in [(m, k), (m, 1)])
    b, column_zero = (random.choice(np.int8([-128, -127, 0, 1, 127]), shape) for shape in [(k, n), (1, n)])
    result = run(kernel, a, b, integers(row_zero=row_zero, column_zero=column_zero, fits_int32=fits))
    assert result.tolist() == ((a.astype(int) - row_zero) @ (b.astype(int) - column_zero)).tolist()


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
@pytest.mark.parametrize("m", [1, 9])
def test_byte_pairs_do_not_saturate(kernel, m):
    b = np.tile(np.int8([[127, -128], [127, -128]]), (1, 35))
    assert run(kernel, np.full((m, 2), 255, np.uint8), b, integers()).tolist() == [[64770, -65280] * 35] * m


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
@settings(max_examples=40)
@given(
    m=st.integers(1, 19),
    k=st.sampled_from([90, 511, 1024, 1027, 2600]),
    n=st.sampled_from([1, 17, 64, 150]),
    share=st.sampled_from([0, 0.002, 0.02, 0.025, 0.05]),
)
def test_a_few_pairs_that_would_saturate_are_exact_among_many_that_just_fit(kernel, m, k, n, share):
    random = np.random.default_rng([m, k, n])
    fitting, saturating = (
        np.uint8([[128, 128], [255, 1], [0, 255]]),
        np.uint8([[255, 255], [2, 255], [129, 128]]),
    )
    pairs = random.choice(fitting, (m, k // 2 + 1))
    chosen = random.random(pairs.shape[:2]) < share
    pairs[chosen] = random.choice(saturating, chosen.sum())
    a, b = pairs.reshape(m, -1)[:, :k], random.choice(np.int8([-128, 127]), (k, n))
    assert run(kernel, a, b, integers()).tolist() == (a.astype(int) @ b).tolist()


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
@pytest.mark.parametrize("full", [np.s_[:, :1024], np.s_[:, 1024:2048], np.s_[1:], np.s_[-1, -2:]])
def test_runs_of_large_bytes_mix_with_runs_of_small_ones(kernel, full):
    a, b = np.ones((7, 2600), np.uint8), np.random.default_rng(0).choice(np.int8([-128, 127]), (2600, 40))
    a[full] = 255
    assert run(kernel, a, b, integers()).tolist() == (a.astype(int) @ b).tolist()


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
def test_a_whole_group_of_extreme_bytes_fits_the_sums(kernel):
    a, b = np.full((1, 65536), 255, np.uint8), np.full((65536, 2), -128, np.int8)
    assert run(kernel, a, b, integers()).tolist() == [[-255 * 128 * 65536] * 2]


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
def test_a_sum_past_int32_fails_and_fits_int64(kernel):
    a, b = np.full((1, 33026), 255, np.uint8), np.full((33026, 17), 127, np.int8)
    with pytest.raises(SumOverflowError):
        run(kernel, a, b, integers(column_zero=-128))
    assert run(kernel, a, b, integers("int64", column_zero=-128)).tolist() == [[2147515650] * 17]


@pytest.mark.parametrize("kernel", kernels("i64"), ids=name_of)
def test_checked_sums_may_pass_int64_on_the_way_but_not_at_the_end(kernel):
    top, bottom = 2**63 - 1, -(2**63)
    a, b = (
        np.array([[top, top, 1], [bottom, bottom, -1]] * 3),
        np.array([[top] * 11, [-top] * 11, [top] * 11]),
    )
    assert run(kernel, a, b, integers("int64")).tolist() == exact(a, b)
    for column in ([1, 0, 1], [top, top, top]):
        with pytest.raises(SumOverflowError):
            run(kernel, a, np.array([column] * 11).T, integers("int64"))
    with pytest.raises(SumOverflowError):  # 4 * 2**126 would wrap 128 bits to zero
        run(kernel, np.full((1, 4), bottom), np.full((4, 1), bottom), integers("int64"))
    with pytest.raises(SumOverflowError):
        run(kernel, np.array([[top]]), np.ones((1, 9), int), integers("int64", bias=1))


@pytest.mark.parametrize("kernel", kernels("f32", "f64", "i64"), ids=name_of)
def test_whole_numbers_come_out_exact_from_wider_sums(kernel):
    limit = {"f32": 2**7, "f64": 2**21, "i64": 2**26}[kernel.scheme.name]
    random = np.random.default_rng(0)
    a, b = random.integers(-limit, limit, (13, 600)), random.integers(-limit, limit, (600, 21))
    result = run(kernel, a.astype(kernel.scheme.narrow), b.astype(kernel.scheme.wide), integers("int64"))
    assert result.tolist() == exact(a, b)


def of_sums(kernel, sums, out, fits, **fields):
    """The epilogue of these sums, which reach it as the bias of a product of zeros."""
    a, b = np.zeros((2, 1), np.uint8), np.zeros((1, len(sums)), np.int8)
    return run(kernel, a, b, integers(out, bias=[sums], fits_int32=fits, **fields))[1].tolist()


@pytest.mark.parametrize("kernel", BYTE_KERNELS, ids=name_of)
@pytest.mark.parametrize("fits", [False, True])
class TestRescaling:
    def test_ties_go_to_even(self, kernel, fits):
        assert of_sums(kernel, [1, 3, 5, 7, -1, -3] * 7, "int8", fits, scale=0.5) == [0, 2, 2, 4, 0, -2] * 7

    def test_results_saturate(self, kernel, fits):
        assert of_sums(kernel, [2700, -1, 0] * 13, "uint8", fits, scale=1) == [255, 0, 0] * 13
        assert of_sums(kernel, [5, -5, 0] * 13, "int32", fits, scale=1e300) == [2**31 - 1, -(2**31), 0] * 13
        assert of_sums(kernel, [5, -5, 0] * 13, "uint64", fits, scale=1e300) == [2**64 - 1, 0, 0] * 13

    def test_the_zero_point_comes_before_the_clamp(self, kernel, fits):
        assert (
            of_sums(kernel, [-9, 4, 99] * 13, "uint8", fits, scale=1, out_zero_point=10, low=10, high=50)
            == [10, 14, 50] * 13
        )

    def test_ruys_published_multipliers(self, kernel, fits, published):
        data = json.loads((published / "ruy_apply_multiplier.json").read_text())
        names = "input", "multiplier_fixedpoint", "multiplier_exponent", "expected"
        sums, multiplier, exponent, expected = ([case[name] for case in data["cases"]] for name in names)
        assert of_sums(kernel, sums, "int32", fits, multiplier=[multiplier], exponent=[exponent]) == expected
        for case in data["dst_zero_point"]:
            fields = {"multiplier": 2**31 - 1, "exponent": 0, "out_zero_point": case["dst_zero_point"]}
            assert (
                of_sums(kernel, [case["bias"]] * 8, case["dst_type"], fits, **fields)
                == [case["expected"]] * 8
            )


@pytest.mark.parametrize("kernel", kernels("u8_s8", compiled=True), ids=name_of)
@settings(max_examples=120)
@given(
    seed=st.integers(0, 999),
    out=st.sampled_from(
        ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "bfloat16"]
    ),
    rescale=st.sampled_from(["none", "scale", "multiplier"]),
    shape=st.sampled_from([(1, 1), (5, 1), (1, 37)]),
    clamp=st.sampled_from([(None, None), (0, None), (-3, 100), (2**40, None), (None, -(2**40))]),
    fits=st.booleans(),
)
def test_the_compiled_epilogue_equals_the_reference(kernel, seed, out, rescale, shape, clamp, fits):
    random = np.random.default_rng(seed)
    a, b = random.integers(0, 256, (5, 9), np.uint8), random.integers(-128, 128, (9, 37), np.int8)
    fields = {"low": clamp[0], "high": clamp[1], "fits_int32": fits}
    if rescale == "scale" or "float" in out:
        fields["scale"] = random.standard_normal(shape) * 10.0 ** random.integers(-4, 3)
    elif rescale == "multiplier":
        fields |= {
            "multiplier": random.integers(0, 2**31, shape),
            "exponent": random.integers(-31, 31, shape),
        }
    if "float" not in out:
        fields |= {"bias": random.integers(-9999, 9999, shape), "out_zero_point": 7 * (rescale != "none")}

    def outcome(chosen):
        try:
            return run(chosen, a, b, integers(out, **fields)).tolist()
        except SumOverflowError:
            return "overflow"

    assert outcome(kernel) == outcome(next(x for x in BYTE_KERNELS if x.feature == "numpy"))
