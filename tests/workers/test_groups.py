"""Quantized weights in every kernel: with float rows, and with rows that the kernel quantizes."""

from fractions import Fraction

import numpy as np
import pytest

from tests.workers.tiles import bits, kernels, name_of, run
from tilemul._contract.quantized import Quantized
from tilemul_workers._engine.kernel_table import GPU
from tilemul_workers._ops.epilogue import Epilogue

OF_BYTES = kernels("s8_groups")
OF_FLOATS = [
    kernel
    for kernel in kernels("f32", "f64_f32", "distance_f32", "distance_f64_f32", compiled=True)
    if kernel.target.device is not GPU
]
[REFERENCE] = [kernel for kernel in OF_BYTES if kernel.feature == "numpy"]


def weights_like(random, lines, depth):
    """Any of the kinds of quantized weights, with values over their whole range."""
    width, size = int(random.choice([4, 8])), [16, 32, 64, 128, None][random.integers(5)]
    least, groups = -(2 ** (width - 1)) * random.integers(2), (lines, -(-depth // (size or depth)))
    return Quantized(
        random.integers(least, least + 2**width, (lines, depth)),
        random.normal(size=groups).astype(random.choice(["float16", "float32"])),
        random.integers(least, least + 2**width, groups) if random.integers(2) else None,
        random.normal(size=groups) if random.integers(2) else None,
        bits=width,
        group_size=size,
    )


def cases(count):
    for seed in range(count):
        random = np.random.default_rng(seed)
        depth, lines = random.choice([1, 7, 16, 33, 100, 256, 300, 777]), random.choice([1, 31, 70, 230])
        rows = random.normal(size=(1 + seed % 10 * (1 + seed // 30), depth))
        yield rows.astype(np.float32), weights_like(random, lines, depth)


@pytest.mark.parametrize("kernel", OF_FLOATS, ids=name_of)
def test_float_rows_get_the_bits_of_the_float32_weights(kernel):
    epilogue = Epilogue(np.dtype(kernel.scheme.sums), takes_root=kernel.scheme.differences)
    for rows, weights in cases(60 if kernel.scheme.name == "f32" else 12):
        found = run(kernel, rows, weights.T, epilogue, shard_lines=224)
        assert bits(found) == bits(run(kernel, rows, weights.dequantize().T, epilogue)), weights


@pytest.mark.parametrize("kernel", [kernel for kernel in OF_BYTES if kernel is not REFERENCE], ids=name_of)
def test_quantized_rows_get_the_bits_of_the_reference(kernel):
    for rows, weights in cases(60):
        assert bits(run(kernel, rows, weights.T)) == bits(run(REFERENCE, rows, weights.T)), weights


def rounded(exact):
    """The float32 nearest to a fraction, of normal size."""
    guess = np.float32(exact)
    near = [guess, np.nextafter(guess, np.float32("inf")), np.nextafter(guess, np.float32("-inf"))]
    return min(near, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) & 1))


@pytest.mark.parametrize("kernel", OF_BYTES, ids=name_of)
@pytest.mark.parametrize("size", [16, 64])
def test_quantized_rows_follow_the_rule_in_exact_arithmetic(kernel, size):
    random = np.random.default_rng(1)
    row, values = random.normal(size=150).astype(np.float32), random.integers(0, 16, (3, 150))
    scales, zeros = (
        random.random((3, -(-150 // size)), np.float32),
        random.integers(0, 16, (3, -(-150 // size))),
    )
    expected = [np.float32(0)] * 3
    for start in range(0, 150, min(size, 32)):
        own = slice(start, start + min(size, 32))
        scale = np.abs(row[own]).max() / np.float32(127)
        integers = np.array([round(float(x / scale)) for x in row[own]])
        for line, total in enumerate(expected):
            exact = int(integers @ (values[line, own] - zeros[line, start // size]))
            factor = scale * scales[line, start // size]
            expected[line] = rounded(exact * Fraction(float(factor)) + Fraction(float(total)))
    assert bits(run(kernel, row[None], Quantized(values, scales, zeros, group_size=size).T)) == bits(
        [expected]
    )


@pytest.mark.parametrize("kernel", OF_BYTES, ids=name_of)
@pytest.mark.parametrize("width", [4, 8])
def test_the_largest_integer_sums_are_exact(kernel, width):
    values = np.repeat([[2**width - 1], [0]], 64, axis=1)
    weights = Quantized(values, np.ones((2, 1)), [[0], [2**width - 1]], bits=width, group_size=None)
    most = 64 * 127 * (2**width - 1)
    for count in (1, 4):
        rows = np.repeat(np.float32([[127], [-127]] * count), 64, axis=1)
        assert run(kernel, rows, weights.T).tolist() == [[most, -most], [-most, most]] * count


@pytest.mark.parametrize("kernel", OF_BYTES, ids=name_of)
def test_odd_rows_stay_apart_from_the_others(kernel):
    random = np.random.default_rng(2)
    rows, weights = random.normal(size=(8, 70)).astype(np.float32), weights_like(random, 40, 70)
    rows[0, 69], rows[1, 3], rows[2], rows[3, :32] = np.nan, -np.inf, 0, 0
    rows[4] *= 1e-43
    rows[5] = np.arange(70) % 32 * 4 + 0.5
    rows[5, ::32] = 127  # so the scale is 1, and all else is a tie
    found = run(kernel, rows, weights.T)
    assert np.isnan(found[:2]).all()
    assert not found[2].any()
    assert np.isfinite(found[2:]).all()
    assert bits(found) == bits(np.concatenate([run(REFERENCE, row[None], weights.T) for row in rows]))


@pytest.mark.parametrize("kernel", [*kernels("s8_groups", "f32", compiled=True)], ids=name_of)
def test_rows_too_deep_for_one_chunk_keep_their_bits(kernel):
    if kernel.target.device is GPU:
        pytest.skip("a GPU takes no quantized weights")
    random = np.random.default_rng(3)
    rows = random.normal(size=(kernel.target.group_rows, 20_000)).astype(np.float16)
    weights = weights_like(random, 33, 20_000)
    assert bits(run(kernel, rows, weights.T)[-1:]) == bits(run(kernel, rows[-1:], weights.T))
