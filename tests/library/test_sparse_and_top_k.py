import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st

import tilemul


def sparse_whole(shape, dtype, density=0.2):
    random = np.random.default_rng(shape)
    return (random.integers(1, 6, shape) * (random.random(shape) < density)).astype(dtype)


@settings(max_examples=120)
@given(
    shape=st.tuples(st.integers(0, 70), st.integers(0, 40)),
    width=st.sampled_from([1, 5, 70]),
    form=st.sampled_from(["csr_array", "csc_matrix", "coo_array"]),
    types=st.tuples(
        st.sampled_from(["float32", "float64", "int8", "int64", "bool"]),
        st.sampled_from(["float32", "float64", "float16", "uint8", "int32"]),
    ),
    flags=st.fixed_dictionaries(dict.fromkeys(["left", "stored", "transposed", "top_k"], st.booleans())),
    placement=st.sampled_from(["auto", "workers"]),
)
def test_sparse_on_either_side(placed, shape, width, form, types, flags, placement):
    tm = placed[placement]
    full, dense = sparse_whole(shape, types[0]), sparse_whole((shape[1], width), types[1], 1)
    expected = full.astype(int) @ dense.astype(int) + np.arange(width)
    sparse = getattr(scipy.sparse, form)(full.T if flags["transposed"] == flags["left"] else full)
    sparse = tm.put(sparse) if flags["stored"] else sparse
    options = {"bias": np.arange(width), "placement": placement}
    if flags["left"]:
        operands, options = (sparse, dense), options | {"transpose_a": flags["transposed"]}
    else:
        operands, expected = (dense.T, sparse), expected.T
        options |= {"transpose_b": flags["transposed"], "channel_axis": 0}
    if flags["top_k"]:
        assert (
            tm.topk(*operands, 3, **options)[1].tolist()
            == np.argsort(-expected, kind="stable")[:, :3].tolist()
        )
    else:
        assert tm.matmul(*operands, **options).tolist() == expected.tolist()


def test_a_huge_sparse_matrix_is_never_densified_and_its_form_is_cached(lib):
    size = 300_000
    shift = lib.put(scipy.sparse.eye_array(size, k=1, dtype=np.float32))
    x = np.arange(size, dtype=np.float32)
    assert np.array_equal(shift @ x, np.append(x[1:], 0))
    assert np.array_equal(x @ shift, np.append(0, x[:-1]))
    assert lib.explain(x, shift).b.shards_ready == lib.explain(shift, x).a.shards_ready == 1


def test_tiles_balance_by_entries(ray_tm):
    counts = [2000] * 200 + [1] * 20_000
    indices = np.concatenate([np.arange(count) for count in counts])
    skewed = scipy.sparse.csr_array(
        (np.ones(len(indices), np.float32), indices, np.append(0, np.cumsum(counts)))
    )
    dense = np.ones((2000, 9), np.float32)
    extents = ray_tm.explain(skewed, dense, placement="workers").tile_extents
    entries = [sum(counts[top:bottom]) for top, bottom, _, _ in extents]
    assert len(entries) >= len(ray_tm.cluster().workers)
    assert max(entries) < 1.3 * sum(counts) / len(entries)
    assert ray_tm.matmul(skewed, dense, placement="workers")[:, 7].tolist() == counts


def test_duplicates_are_summed_without_wrapping(lib):
    twice = scipy.sparse.coo_array((np.uint8([200, 100]), ([0, 0], [0, 0])), shape=(1, 1))
    assert lib.matmul(twice, np.uint8([[2]])).tolist() == [[600]]


def test_a_sparse_matrix_meets_each_item_of_a_stack(lib):
    full, stack = sparse_whole((5, 6), "float64"), sparse_whole((3, 6, 5), "float64", 1)
    assert np.array_equal(lib.matmul(scipy.sparse.csr_array(full), stack), full @ stack)
    assert np.array_equal(lib.matmul(stack, scipy.sparse.csr_array(full)), stack @ full)


def test_what_sparse_products_refuse(lib):
    eye = scipy.sparse.eye_array(2, dtype=np.int8)
    with pytest.raises(tilemul.InvalidRequestError, match="no zero points"):
        lib.matmul(eye, np.ones((2, 2), np.int8), b_zero_point=1)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("placement", ["auto", "workers"])
@pytest.mark.parametrize("largest", [True, False])
def test_a_stored_corpus_is_scanned_in_8_bits_with_the_plain_scans_answer(placed, dtype, placement, largest):
    tm = placed[placement]
    random = np.random.default_rng(0)
    corpus, queries = (
        random.standard_normal((9000, 48)).astype(dtype),
        random.standard_normal((5, 48)).astype(dtype),
    )
    corpus[8000:] = corpus[:1000]
    stored = tm.put(corpus).T
    assert tm.explain(queries, stored, top_k=7).kernel.endswith("_scan")
    values, indices = tm.topk(queries, stored, 7, largest=largest, placement=placement)
    full = tm.matmul(queries, stored)
    unrounded = tm.matmul(queries, stored, out_dtype="float64")
    order = np.argsort(unrounded * (-1 if largest else 1), kind="stable")[:, :7]
    assert indices.tolist() == order.tolist()
    assert values.tobytes() == np.take_along_axis(full, order, axis=1).tobytes()


def test_a_negative_scale_takes_the_plain_scan(lib):
    stored, query = (
        lib.put(np.arange(32 * 600, dtype=np.float32).reshape(32, 600)),
        np.ones((1, 32), np.float32),
    )
    plan = lib.explain(query, stored, top_k=1, scale=-1)
    assert plan.rejected["portable_scan"] == "a scale is not positive and finite"
    assert lib.topk(query, stored, 1, scale=-1)[1].tolist() == [[0]]


def test_top_k_of_a_matrix_times_a_vector_ranks_its_rows(lib):
    values, indices = lib.topk(lib.put(np.float32([[1], [5], [3]])), np.float32([2]), 9)
    assert (values.tolist(), indices.tolist()) == ([10, 6, 2], [1, 2, 0])


def test_top_k_memory_does_not_grow_with_the_product(lib):
    line = np.arange(300_000, dtype=np.float32)[:, None]
    assert lib.explain(line, line.T, top_k=2).memory_bytes < 64 << 20  # the product would take 335 GiB


def test_the_numpy_kernel_gets_top_k_in_small_tiles_since_it_sorts_them_whole(lib):
    plan = lib.explain(np.ones((1000, 4)), np.ones((4, 100_000)), top_k=5, kernel="numpy")
    assert max((bottom - top) * (right - left) for top, bottom, left, right in plan.tile_extents) < 2e6
