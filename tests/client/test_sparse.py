import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st

from tilemul._contract.dtypes import BFLOAT16
from tilemul._contract.errors import InvalidRequestError, TooLargeError
from tilemul._contract.sparse import (
    canonical,
    csr_from_entries,
    csr_from_parts,
    is_sparse,
    to_scipy,
    transposed,
)

FORMS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]


def assert_canonical(matrix, dense):
    assert (matrix.indices.dtype, matrix.indptr.dtype, matrix.shape) == (np.int32, np.int64, dense.shape)
    assert to_scipy(matrix).has_canonical_format
    np.testing.assert_array_equal(to_scipy(matrix).toarray(), dense)


def summed(values, dtype):
    at_origin = np.zeros(len(values), int)
    return csr_from_entries(np.array(values, dtype), at_origin, at_origin, (1, 1)).data


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", FORMS)
def test_every_scipy_class(form, kind):
    dense = np.random.default_rng(0).integers(-2, 3, (6, 8)).astype("float32")
    for case in (dense, dense.T, dense * 0, dense[:1], dense[:0], dense[:, :0]):
        sparse = getattr(scipy.sparse, f"{form}_{kind}")(case)
        assert is_sparse(sparse)
        assert canonical(sparse).dtype == np.float32
        assert_canonical(canonical(sparse), case)
        assert_canonical(transposed(canonical(sparse)), case.T)


def test_blocks_and_diagonals_that_overhang():
    blocks = scipy.sparse.bsr_array(np.arange(24).reshape(4, 6), blocksize=(2, 3))
    diagonals = scipy.sparse.dia_array((np.arange(1, 22).reshape(3, 7), [-2, 1, 9]), shape=(4, 5))
    for sparse in (blocks, diagonals):
        assert_canonical(canonical(sparse), sparse.toarray())


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4), st.integers(-128, 127))),
    st.sampled_from(["int8", "uint16", ">i4", "uint64"]),
)
def test_entries_in_any_order_and_width_sum_exactly(entries, width):
    row, col, data = np.array(entries, int).reshape(-1, 3).T
    dense = np.zeros((4, 5), int)
    np.add.at(dense, (row, col), data)
    matrix = csr_from_entries(data.astype("int8"), row.astype(width), col.astype(width), (4, 5))
    assert_canonical(matrix, dense)
    assert len(matrix.data) == len(set(zip(row, col, strict=True)))  # zeros stay stored


@pytest.mark.parametrize(
    ("values", "dtype", "total", "widened"),
    [
        ([200, 100], "uint8", 300, "int16"),
        ([200, 55], "uint8", 255, "uint8"),
        ([True, True], "bool", 2, "uint8"),
        ([-(2**31), -1], "int32", -(2**31) - 1, "int64"),
        ([2**63 - 1, 5, -6], "int64", 2**63 - 2, "int64"),
        ([2**63, 2**63 - 1], "uint64", 2**64 - 1, "uint64"),
        ([60000, 60000], "float16", 120000, "float32"),
        ([256, 1, 1], BFLOAT16, 258, "bfloat16"),
        ([np.inf, 1], "float32", np.inf, "float32"),
    ],
)
def test_duplicates_never_wrap(values, dtype, total, widened):
    data = summed(values, dtype)
    assert (data.tolist(), data.dtype.name) == ([total], widened)


def test_a_sum_beyond_64_bits_is_refused():
    with pytest.raises(InvalidRequestError, match="does not fit in 64 bits"):
        summed([2**62, 2**62], "int64")


def test_the_callers_matrix_is_neither_changed_nor_needlessly_copied():
    unsorted = scipy.sparse.csr_array(([1.0, 2, 3], [2, 0, 2], [0, 3]), shape=(1, 3))
    assert_canonical(canonical(unsorted), np.array([[2, 0, 4]]))
    assert (unsorted.data.tolist(), unsorted.indices.tolist()) == ([1, 2, 3], [2, 0, 2])
    clean = scipy.sparse.eye_array(3, format="csr")
    assert np.shares_memory(canonical(clean).data, clean.data)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("indices", [0, -1, 1]),
        ("indices", [0, 3, 1]),
        ("indices", [0, 2**32, 1]),
        ("indices", np.array([0, 2**64 - 1, 1], "uint64")),
        ("indices", [0, 1]),
        ("indices", [0.0, 1.0, 2.0]),
        ("indptr", [0, 4, 3]),
        ("indptr", np.array([0, 2**63, 3], "uint64")),
        ("indptr", [0, 3]),
        ("indptr", [1, 2, 3]),
        ("indptr", [0, 1, 2]),
        ("indptr", [0, 2, 9]),
        ("shape", [2, -3]),
        ("shape", [2, 2**31]),
        ("shape", [2, 3, 1]),
        ("data", [[1, 2, 3]]),
        ("data", [1j, 2, 3]),
    ],
)
def test_malformed_structure_names_its_field(field, value):
    parts = {"data": [1, 2, 3], "indices": [0, 2, 1], "indptr": [0, 2, 3], "shape": [2, 3], field: value}
    with pytest.raises(InvalidRequestError, match=rf"^b\.{field} "):
        csr_from_parts(**{name: np.array(part) for name, part in parts.items()}, name="b")


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "lil"])
def test_a_spoiled_scipy_matrix_is_refused_before_scipy_touches_it(form):
    sparse = scipy.sparse.eye_array(3, format=form)
    indices = sparse.rows[0] if form == "lil" else sparse.row if form == "coo" else sparse.indices
    indices[0] = 2**30
    with pytest.raises(InvalidRequestError, match="holds 1073741824"):
        canonical(sparse)


def test_a_few_entries_cannot_claim_billions_of_rows():
    for form in (scipy.sparse.coo_array, scipy.sparse.csc_array):
        with pytest.raises(TooLargeError, match="2,000,000,000 rows"):
            canonical(form(([1.0], ([0], [0])), shape=(2_000_000_000, 1)))


def test_a_sparse_vector_is_refused_with_advice():
    with pytest.raises(InvalidRequestError, match="toarray"):
        canonical(scipy.sparse.coo_array(np.ones(3)))
