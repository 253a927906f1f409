"""What a sparse `exclude` and a sparse vector mean in a selection."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import tilemul

DOCS = scipy.sparse.csr_array(np.float32([[0, 0, 1], [-2, 0, 0], [0, 5, 0], [3, 0, 1]]))
QUERIES = scipy.sparse.csr_array(np.float32([[1, 0, 0]]))


@pytest.fixture(params=["lib", "tm"])
def client(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("values", "left"),
    [
        (np.float32([0, 1.5]), [2, 0]),
        (np.int8([0, 0]), [2, 0]),
        (np.float64([-0.0, np.nan]), [2, 0]),
        (np.array([False, True]), [3, 2, 0]),
    ],
)
def test_every_stored_entry_excludes_but_a_false(client, values, left):
    seen = scipy.sparse.csr_array((values, ([0, 0], [3, 1])), shape=(1, 4))
    a, b = np.ones((1, 1)), np.float64([[1, 2, 3, 4]])
    for exclude in (seen, seen.tocoo(), seen.tocsc(), seen[0], client.put(seen)):
        for pair in [(a, b), (scipy.sparse.csr_array(a), scipy.sparse.csr_array(b))]:
            assert client.topk(*pair, 4, exclude=exclude)[1][0].tolist() == [*left, -1, -1][:4]
            assert client.matmul(*pair, threshold=0, exclude=exclude).indices.tolist() == sorted(left)


def test_lists_of_every_column_are_not_taken_for_a_mask(lib):
    with pytest.raises(tilemul.InvalidRequestError, match="may list every column"):
        lib.topk([1], [[1, 2, 3]], 1, exclude=[2, 0, 1])
    assert lib.topk([1], [[1, 2, 3]], 1, exclude={2, 0, 1})[1].tolist() == [-1]
    assert lib.topk([1], [[1, 2, 3]], 1, exclude=[2, 0, 2])[1].tolist() == [1]


def test_duplicates_in_exclude(lib):
    places, scores = ([0, 0, 0], [1, 1, 2]), np.float32([[1, 2, 3]])
    for values, left in [([1, -1, 0], [0, -1]), ([True, True, False], [2, 0])]:
        exclude = scipy.sparse.coo_array((values, places), shape=(1, 3))
        assert lib.topk([1], scores, 2, exclude=exclude)[1].tolist() == left


@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"largest": False}, {"exclude": [3]}])
def test_a_sparse_vector_selects_as_a_matrix_of_one_row(client, options):
    values, indices = client.topk(QUERIES[[0]], DOCS.T, 3, **options)
    assert set(indices[0]) <= {1, 3, -1}
    vector, stored = QUERIES[0], client.put(DOCS, name="sparse-docs")
    for found in (
        client.topk(vector, DOCS.T, 3, **options),
        client.topk(vector, "sparse-docs", 3, transpose_b=True, **options),
        client.topk(stored, vector, 3, **options),
        client.prepare(DOCS.T, top_k=3, **options)(vector),
        client.topk(stored[[3, 1]][1] * -0.5, stored.T, 3, **options),
    ):
        assert_array_equal(found[0], values[0], strict=True)
        assert_array_equal(found[1], indices[0], strict=True)
    client.delete("sparse-docs")
    assert client.matmul(vector, DOCS.T, threshold=-9).indices.tolist() == [1, 3]


def test_a_sparse_vector_in_a_job_and_as_a_prepared_operand(tm, lib):
    assert tm.submit(QUERIES[0], DOCS.T, top_k=3).result()[1].tolist() == [3, 1, -1]
    for client in (tm, lib):
        assert client.prepare(QUERIES[0], top_k=3)(DOCS)[1].tolist() == [3, 1, -1]


def test_a_sparse_vector_is_not_made_dense_for_a_search(lib):
    docs = scipy.sparse.csr_array(([2.0, 3], [7, 2**31 - 2], [0, 1, 2]), shape=(2, 2**31 - 1))
    vector = scipy.sparse.coo_array(([1.0], ([2**31 - 2],)), shape=(2**31 - 1,))
    assert lib.topk(vector, docs, 2, transpose_b=True)[1].tolist() == [1, -1]


def test_a_sparse_vectors_whole_product(lib):
    assert_array_equal(lib.matmul(QUERIES[0], DOCS.T, bias=1), np.float32([1, -1, 1, 4]), strict=True)
    assert lib.matmul(QUERIES[0], np.float32([[2], [np.nan], [1]])).tolist() == [2]
    assert lib.matmul(QUERIES[0], np.ones((2, 3, 4), np.float32)).shape == (2, 4)
    assert lib.matmul(QUERIES[0], np.float32([[1], [3], [4]]), metric="euclidean").tolist() == [5]


@pytest.mark.parametrize(("a", "reason"), [(DOCS, "a has 4"), (np.ones((1, 3)), "a is dense")])
def test_as_vector_needs_one_sparse_row(lib, a, reason):
    with pytest.raises(tilemul.InvalidRequestError, match=reason):
        lib.matmul(a, DOCS.T, as_vector="a")
