"""Shapes follow numpy.matmul, in the library and on a server's workers."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import tilemul

PLACEMENTS = st.sampled_from(["auto", "workers"])


def whole(shape, dtype="float32", seed=0):
    """Small whole numbers, whose products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-5, 6, shape).astype(dtype)


@settings(max_examples=150)
@given(
    shapes=mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=2),
    dtype=st.sampled_from(["float32", "float64", "int8", "int64"]),
    stored=st.tuples(st.booleans(), st.booleans()),
    transposed=st.tuples(st.booleans(), st.booleans()),
    placement=PLACEMENTS,
)
def test_vectors_stacks_and_empty_dimensions(placed, shapes, dtype, stored, transposed, placement):
    tm = placed[placement]
    a, b = (whole(shape, dtype, seed) for seed, shape in enumerate(shapes.input_shapes))
    sent = [x.mT if flip and x.ndim > 1 else x for x, flip in zip((a, b), transposed, strict=True)]
    operands = [tm.put(x) if keep else x for x, keep in zip(sent, stored, strict=True)]
    result = tm.matmul(*operands, transpose_a=transposed[0], transpose_b=transposed[1], placement=placement)
    assert result.shape == shapes.result_shape
    assert result.tolist() == (a.astype(int) @ b.astype(int)).tolist()


@pytest.mark.parametrize("kernel", [None, "numpy"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("b_batch", [(), (3,), (2, 1)])
def test_a_stack_shares_its_epilogue_and_zero_points(lib, kernel, axis, b_batch):
    a, b = whole((2, 3, 5, 7), "int8"), whole((*b_batch, 7, 19), "int16")
    a_zero, b_zero, bias = whole((5,), int), whole((19,), int), whole(((5, 19)[axis],), int, 1)
    options = {
        "a_zero_point": a_zero,
        "b_zero_point": b_zero,
        "bias": bias,
        "channel_axis": axis,
        "kernel": kernel,
    }
    expected = (a - a_zero[:, None]) @ (b - b_zero) + (bias if axis else bias[:, None])
    assert lib.matmul(a, b, **options).tolist() == expected.tolist()
    assert lib.matmul(a, b.astype(np.int8), **options).tolist() == expected.tolist()
    assert lib.topk(a, b, 4, **options)[1].tolist() == np.argsort(-expected, kind="stable")[..., :4].tolist()


def test_many_small_products_share_a_tile(ray_tm):
    a, b = whole((5000, 4, 4)), whole((5000, 4, 4), seed=1)
    assert ray_tm.explain(a, b).tiles <= 2
    assert np.array_equal(ray_tm.matmul(a, b, placement="workers"), a @ b)


def test_large_items_of_a_stored_stack_are_cached_apart(lib):
    a, b = whole((3, 2, 900)), whole((3, 900, 700))
    stored = lib.put(b)
    assert np.array_equal(lib.matmul(a, stored), a @ b)
    before = lib.cache()
    assert np.array_equal(lib.matmul(a, stored), a @ b)
    assert (lib.cache().hits, lib.cache().misses) == (before.hits + 3, before.misses)


def test_a_stored_stack_and_its_transpose_are_cached_apart(lib):
    a, b = whole((3, 40, 40)), whole((40, 5))
    stored = lib.put(a)
    assert np.array_equal(lib.matmul(stored, b), a @ b)
    assert np.array_equal(lib.matmul(stored, b, transpose_a=True), a.mT @ b)


@pytest.mark.parametrize(
    ("a", "b", "text"),
    [
        ((2, 3), (4, 5), r"\(2, 3\) and \(4, 5\).*3 columns.*4 rows"),
        ((2, 3), (5, 3), "transpose_b"),
        ((2, 2, 3), (3, 3, 5), "cannot be broadcast"),
        ((), (1, 1), "single number"),
    ],
)
def test_mismatched_shapes_are_named(lib, a, b, text):
    with pytest.raises(tilemul.InvalidRequestError, match=text):
        lib.matmul(np.ones(a), np.ones(b))


def test_a_huge_result_is_refused_with_its_size(lib):
    column = np.ones((2_000_000, 1), np.float32)
    with pytest.raises(tilemul.TooLargeError, match=r"2000000 x 2000000 float32, 16,000,000,000,000 bytes"):
        lib.matmul(column, column.T)


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (np.ones((0, 2**37)), np.ones((2**37, 0)), {}),
        (np.ones((1, 0)), np.ones((0, 2**39)), {"top_k": 1}),
        (np.ones((1, 1)), scipy.sparse.csr_array(([1.0], [5], [0, 1]), shape=(1, 10**8)), {"top_k": 1}),
    ],
)
def test_huge_dimensions_with_no_data_behind_them_are_refused(lib, a, b, options):
    with pytest.raises(tilemul.TooLargeError, match="empty"):
        lib.matmul(a, b, **options)


@pytest.mark.parametrize("a", [(0, 2, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("b", [(3, 4), (1, 3, 4)])
def test_an_empty_stack_takes_its_options_too(lib, a, b):
    options = {"a_zero_point": [1, 2], "b_zero_point": [1, 2, 3, 4], "bias": [1, 2, 3, 4]}
    assert lib.matmul(np.ones(a, np.int16), np.ones(b, np.int16), **options).shape == (*a[:-1], 4)


def test_millions_of_steps_are_counted_without_being_made(lib):
    stack = np.ones((3_000_000, 1, 1), np.int8)
    assert lib.explain(scipy.sparse.eye_array(1, dtype=np.int8), stack).tiles >= 3_000_000
