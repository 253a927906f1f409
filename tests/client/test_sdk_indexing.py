"""What a `Matrix` shares with an array, and `exclude` as column numbers: alike embedded and on a server."""

import asyncio
import copy
import inspect
import pydoc

import httpx
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import tilemul
from tilemul._contract.options import Options

DENSE = np.float32([[1, 0, 2, 0], [0, 0, 0, 0], [3, 4, 0, 5], [0, 6, 7, 0], [8, 0, 0, 9]])
INDEXES = [2, -1, np.uint8(1), slice(1, 3), slice(None, None, -2), slice(9, 99), [3, 0, 3, -2], [], range(2)]


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_rows_diagonals_and_sizes_are_numpys(any_tm, form):
    stored = any_tm.put(form(DENSE))
    for matrix, expected in ((stored, DENSE), (stored.T, DENSE.T)):
        assert (len(matrix), matrix.nnz) == (len(expected), 9 if stored.sparse else 20)
        for index in [*INDEXES, expected[:, 0] > 1, ([1, 0], slice(None))]:
            rows = matrix[index]
            assert scipy.sparse.issparse(rows) == stored.sparse
            assert_array_equal(rows.toarray() if stored.sparse else rows, expected[index], strict=True)
        for offset in range(-7, 8):
            assert_array_equal(matrix.diagonal(offset), expected.diagonal(offset), strict=True)
        assert_array_equal(matrix.dot(expected.T), expected @ expected.T)


def test_rows_of_a_table_a_stack_and_a_vector(any_tm):
    table, stack, ids = any_tm.put(DENSE), DENSE.reshape(2, 5, 2), [[4, 0], [2, 2]]
    assert_array_equal(table[ids], DENSE[ids], strict=True)
    assert_array_equal(any_tm.put(stack).T[[1]], stack.mT[[1]], strict=True)
    assert any_tm.put(DENSE[2])[1] == 4
    table[0][:] = -1
    assert_array_equal(table[0], DENSE[0])
    assert any_tm.put(DENSE[:0])
    with pytest.raises(tilemul.InvalidRequestError, match="two dimensions"):
        any_tm.put(stack).diagonal()


@pytest.mark.parametrize("index", [5, -6, [0, 2**40], 2**70, 1.0, "a", None, (0, 1), [True], [[0], [1, 2]]])
def test_a_bad_index_is_an_index_error(index):
    with tilemul.embedded() as tm, pytest.raises(IndexError, match="no row") as caught:
        tm.put(DENSE)[index]
    assert isinstance(caught.value, tilemul.InvalidRequestError)


def test_the_routes_take_json_and_check_the_rows(server, tm):
    url = f"{server.url}/v1/matrices/{tm.put(DENSE).id}"
    assert httpx.post(f"{url}/rows", json=[4, 0]).json()["data"] == DENSE[[4, 0]].tolist()
    for bad in ([5], [-1], [0.5], [[1]]):
        assert httpx.post(f"{url}/rows", json=bad).status_code in (400, 422)
    assert httpx.get(f"{url}/diagonal?offset={10**30}", headers={"Accept": "application/json"}).json()[
        "shape"
    ] == [0]


def test_numpys_matmul_multiplies_where_the_matrix_is_and_nothing_else_downloads_it(any_tm):
    stored, x, out = any_tm.put(DENSE), np.ones((2, 5), np.float32), np.empty((2, 4))
    assert_array_equal(np.matmul(x, stored), x @ DENSE, strict=True)
    assert_array_equal(np.matmul(stored.T, stored), DENSE.T @ DENSE)
    assert np.matmul(x, stored, out=out) is out
    assert_array_equal(out, x @ DENSE)
    with pytest.raises(tilemul.InvalidRequestError, match="out has shape"):
        np.matmul(x[0], stored, out=out)
    for refused in (list, np.asarray, np.exp, lambda w: DENSE + w, lambda w: np.matmul(x, w, dtype=int)):
        with pytest.raises(TypeError):
            refused(stored)


def test_an_async_matrix_has_them_awaited(server):
    async def main():
        async with tilemul.AsyncClient(server.url) as tm:
            w = await tm.put(DENSE)
            return len(w), w.nnz, (await w[2]).tolist(), list(await w.diagonal()), list(await w.dot([1] * 4))

    assert asyncio.run(main()) == (5, 20, [3, 4, 0, 5], [1, 0, 0, 0], [3, 0, 12, 13, 17])


def test_a_copy_of_an_embedded_handle_keeps_its_content():
    with tilemul.embedded() as tm:
        twin = copy.deepcopy(tm.put(DENSE, "w"))
        tm.put(DENSE + 1, "w")
        assert_array_equal(twin.download(), DENSE)


QUERIES, ITEMS = np.ones((2, 1)), np.array([[4.0, 3, 2, 1]])
EXCLUSIONS = [
    ([[0, 1], []], [2, 0]),
    ([[0], [1]], [1, 0]),
    ([[1, 0, 1], [2, 0, 1]], [2, 3]),
    ([[], []], [0, 0]),
    ([[1, 1, 0, 0], [0, 1, 1, 1]], [2, 0]),  # the product's shape, so a mask
]


@pytest.mark.parametrize(
    ("exclude", "best"),
    [
        *EXCLUSIONS,
        ([{0}, {1}], [1, 0]),
        ([np.arange(3), range(1)], [3, 1]),
        (np.uint8([[0, 1], [0, 2]]), [2, 1]),
        (np.array([[0, 1], [0]], object), [2, 1]),
    ],
)
def test_exclude_takes_column_numbers_beside_a_dense_mask(any_tm, exclude, best):
    assert any_tm.topk(QUERIES, ITEMS, 1, exclude=exclude)[1].ravel().tolist() == best


@pytest.mark.parametrize(("exclude", "best"), EXCLUSIONS)
def test_json_and_jobs_take_column_numbers_too(server, tm, exclude, best):
    request = {"a": QUERIES.tolist(), "b": ITEMS.tolist(), "top_k": 1, "exclude": exclude}
    assert httpx.post(f"{server.url}/v1/matmul", json=request).json()["indices"]["data"] == [
        [x] for x in best
    ]
    assert tm.submit(QUERIES, ITEMS, top_k=1, exclude=exclude).result()[1].ravel().tolist() == best


def test_one_query_takes_a_flat_list_and_bad_lists_are_explained(any_tm):
    for exclude in ([0, 1], {0, 1}, [True, True, False, False], [1, 1, 0, 0]):
        assert any_tm.topk(QUERIES[0], ITEMS, 1, exclude=exclude)[1].tolist() == [2]
    for exclude, text in [
        ([0, 1], "for 1 rows, and the product has 2"),
        ([[4], []], "column 4, and the product has 4"),
        ([[-1], []], "row 0 of exclude"),
        ([[0], [0.5, 1]], "row 1 of exclude"),
        ([[0], 1], "row 1 of exclude"),
        ([[-1], [0]], "from 0 up"),
        ([[0, 0, 1], [0, 0, 0]], r"shape \(2, 3\)"),
        ([[True], [False]], r"shape \(2, 1\)"),
    ]:
        with pytest.raises(tilemul.InvalidRequestError, match=text):
            any_tm.topk(QUERIES, ITEMS, 1, exclude=exclude)


@pytest.mark.parametrize("owner", [tilemul, tilemul.Client, tilemul.AsyncClient, tilemul.Embedded])
def test_options_show_in_signatures_and_help(owner):
    assert inspect.signature(owner.matmul).parameters.keys() >= {*Options.model_fields, "tensor", "out"}
    assert inspect.signature(owner.topk).parameters.keys() >= Options.model_fields.keys() - {"top_k"}
    assert "bias: Added to the product" in pydoc.render_doc(owner.topk)
    assert not hasattr(owner.matmul, "__wrapped__")
