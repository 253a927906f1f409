"""PyTorch tensors, pandas frames and SciPy vectors as operands."""

import asyncio
import importlib
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import tilemul


def test_frames_and_series(tm):
    frame = pd.DataFrame({"p": pd.array([1, 2], "Int32"), "q": [0.5, 1.5], "r": [True, False]})
    result = tm.matmul(frame, pd.Series([2, 4, 8]), bias=pd.Series([1.0]))
    assert_array_equal(result, np.array([13.0, 11.0]), strict=True)
    assert tm.put(pd.DataFrame(np.eye(2, dtype=np.float32))).dtype == np.float32


@pytest.mark.parametrize(
    ("column", "words"), [(["x", "y"], "drop it"), (pd.array([1, None], "Int64"), "fillna")]
)
def test_a_column_without_numbers_is_named(tm, column, words):
    with pytest.raises(tilemul.InvalidRequestError, match=f"column 'odd' of x .*{words}"):
        tm.put(pd.DataFrame({"fine": [1.0, 2.0], "odd": column}))


def objects(*items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def test_a_column_of_vectors_is_stacked(tm, whole_numbers):
    x, weights = whole_numbers(4, 3), whole_numbers(3, 2)
    for column in (pd.Series(list(x), index=list("wxyz")), objects(*x)):
        assert_array_equal(tm.matmul(column, weights), x @ weights, strict=True)
        assert tm.put(column).id == tm.put(x).id
    assert_array_equal(tm.put(pd.Series(x.tolist())).download(), x.astype(np.float64), strict=True)
    assert_array_equal(tm.put(objects(*x).reshape(2, 2)).download(), x.reshape(2, 2, 3))
    assert tm.put(objects([1, 2], np.float32([0.5, 3]))).download().tolist() == [[1, 2], [0.5, 3]]


@pytest.mark.parametrize(
    ("operand", "words"),
    [
        (pd.Series([[1, 2], [3, 4], [5]]), r"item 2 of x has shape \(1,\), but item 0 has \(2,\)"),
        (pd.Series([None, [1, 2]]), "item 0 of x is None"),
        (pd.Series([[1, 2], np.nan]), "item 1 of x is nan"),
        (objects([1, 2], ["p", "q"]), "item 1 of x is not an array of numbers"),
        (objects(scipy.sparse.eye_array(2)), "vstack"),
        (pd.DataFrame({"n": [1], "embedding": [[1, 2]]}), r"frame\['embedding'\]"),
    ],
)
def test_a_vector_that_does_not_fit_is_named(tm, operand, words):
    with pytest.raises(tilemul.InvalidRequestError, match=words):
        tm.put(operand)


def test_pandas_leaves_the_operator_to_a_stored_matrix(tm, whole_numbers):
    x, weights = whole_numbers(4, 3), whole_numbers(3, 2)
    frame, w = pd.DataFrame(x), tm.put(weights)
    assert_array_equal(frame @ w, x @ weights, strict=True)
    assert_array_equal(pd.Series(x[0]) @ w, x[0] @ weights, strict=True)
    assert_array_equal(pd.Series(list(x)) @ w, x @ weights, strict=True)
    assert_array_equal(w.T @ frame.T, weights.T @ x.T, strict=True)
    pd.testing.assert_frame_equal(frame @ weights, pd.DataFrame(x @ weights))

    async def product():
        async with tilemul.AsyncClient(tm.url) as client:
            return await (frame @ await client.matrix(w.id))

    assert_array_equal(asyncio.run(product()), x @ weights)


def test_pandas_may_be_imported_after_the_matrix_is_stored(tm):
    script = (
        f"import sys, tilemul; w = tilemul.Client({tm.url!r}).put([[3], [4]]); "
        "assert 'pandas' not in sys.modules; import pandas; print(pandas.DataFrame([[1, 2]]) @ w)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[[11]]\n"


def test_a_sparse_vector_on_either_side(tm, whole_numbers):
    x, dense = whole_numbers(3, 5).clip(0), whole_numbers(5, 5)
    row = scipy.sparse.csr_array(x)[0]
    for vector in (row, row.tocsr(), row.todok()):
        for other in (dense, tm.put(dense), tm.put(scipy.sparse.csr_array(dense))):
            assert_array_equal(tm.matmul(vector, other), x[0] @ dense, strict=True)
            assert_array_equal(tm.matmul(other, vector), dense @ x[0], strict=True)
        assert_array_equal(vector @ tm.put(dense), x[0] @ dense, strict=True)
    assert_array_equal(tm.matmul(row, row), x[0] @ x[0], strict=True)
    assert tm.topk(row, dense, 1)[0].tolist() == [(x[0] @ dense).max()]
    repeated = scipy.sparse.coo_array((np.int8([100, 100]), ([1, 1],)), shape=(2,))
    assert tm.put(repeated).download().tolist() == [0, 200]


@pytest.fixture
def torch():
    """PyTorch is too large for `make test` to install. CI does install it, and must not pass without it."""
    return importlib.import_module("torch") if os.getenv("CI") else pytest.importorskip("torch")


def test_parameters_that_require_gradients(tm, torch, whole_numbers):
    x, weights, bias = whole_numbers(2, 4), whole_numbers(3, 4), whole_numbers(3)
    w = tm.put(torch.nn.Parameter(torch.from_numpy(weights)))
    assert_array_equal(torch.from_numpy(x) @ w.T, x @ weights.T, strict=True)
    result = tm.matmul(torch.from_numpy(x), w.T, bias=torch.tensor(bias, requires_grad=True))
    assert_array_equal(result, x @ weights.T + bias)


def test_bfloat16_tensors_keep_their_bits(tm, torch):
    stored = tm.put(torch.tensor([[1.5, -2.0], [3.0, 2.0**100]], dtype=torch.bfloat16).T).download()
    assert stored.dtype == ml_dtypes.bfloat16
    assert stored.astype(float).tolist() == [[1.5, 3.0], [-2.0, 2.0**100]]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_stay_sparse(tm, torch):
    dense = torch.tensor([[0.0, 2.0], [3.0, 0.0]])
    for tensor in (dense.to_sparse(), dense.to_sparse_csr()):
        assert tm.put(tensor).download().toarray().tolist() == dense.tolist()


def test_tensors_that_cannot_serve(tm, torch):
    for tensor, words in [(torch.ones(2, device="meta"), "cpu"), (torch.ones(2) * 1j, "complex")]:
        with pytest.raises(tilemul.InvalidRequestError, match=words):
            tm.put(tensor)
