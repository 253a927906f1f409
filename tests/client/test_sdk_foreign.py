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


LEFT = pd.DataFrame([[1, 2], [3, 4]], index=["ann", "bob"], columns=["p", "q"])
RIGHT = pd.DataFrame([[5, 6], [7, 8]], index=["p", "q"], columns=["tea", "jam"])
PRICES, PEOPLE = pd.Series({"tea": 1, "jam": 0}), pd.Series({"ann": 1, "bob": 0})
LABELLED = {
    "frames": lambda tm, order: tm.matmul(LEFT, order(RIGHT)),
    "series": lambda tm, order: tm.matmul(order(LEFT.loc["ann"]), RIGHT["tea"]),
    "transposed": lambda tm, order: tm.matmul(order(LEFT.T), RIGHT.T, transpose_a=True, transpose_b=True),
    "vectors": lambda tm, order: tm.matmul(LEFT, order(RIGHT.apply(list, axis=1))),
    "stored": lambda tm, order: LEFT @ tm.put(order(RIGHT)),
    "both stored": lambda tm, order: tm.put(order(LEFT.T)).T @ tm.put(RIGHT),
    "prepared": lambda tm, order: tm.prepare(order(RIGHT))(LEFT),
    "bias": lambda tm, order: tm.matmul(np.eye(2), RIGHT, bias=order(PRICES)),
    "bias by row": lambda tm, order: tm.matmul(LEFT, np.eye(2), bias=order(PEOPLE), channel_axis=0),
    "prepared bias": lambda tm, order: tm.prepare(np.eye(2), bias=order(PEOPLE), channel_axis=0)(LEFT),
    "allow": lambda tm, order: tm.topk(LEFT, RIGHT, 1, allow=order(PRICES > 0)),
    "exclude rows": lambda tm, order: tm.topk(LEFT, RIGHT, 1, exclude=order(LEFT @ RIGHT > 45)),
    "exclude columns": lambda tm, order: tm.topk(LEFT, RIGHT, 1, exclude=order((LEFT @ RIGHT > 45).T).T),
}


@pytest.mark.parametrize("product", LABELLED.values(), ids=LABELLED)
def test_the_same_labels_in_another_order_are_refused(tm, product):
    with tilemul.embedded() as embedded:
        for client in (tm, embedded):
            with pytest.raises(tilemul.InvalidRequestError, match=r"another order.*reindex"):
                product(client, lambda labelled: labelled.iloc[::-1])
            product(client, lambda labelled: labelled)


def test_other_labels_and_outer_labels_go_by_position(tm):
    expected = (LEFT @ RIGHT).to_numpy()
    assert_array_equal(tm.matmul(LEFT, RIGHT.reset_index(drop=True)), expected)
    assert_array_equal(tm.matmul(LEFT, RIGHT.set_axis(["bob", "ann"], axis=1)), expected)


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


def test_a_tensor_that_requires_a_gradient_is_refused_wherever_it_stands(any_tm, torch):
    tm, x, tracked = any_tm, np.ones((2, 2), np.float32), torch.ones(2, 2, requires_grad=True)
    w, docs = tm.put(x), tm.create_collection("gradients", dim=2, exist_ok=True)
    for call in [
        lambda: tracked @ w,
        lambda: w @ (2 * tracked),
        lambda: tm.matmul(tracked.to_sparse(), x),
        lambda: tm.matmul(list(tracked), x),
        lambda: tm.matmul(x, w, bias=tracked[0]),
        lambda: tm.matmul(x, w, bias=list(tracked[0])),
        lambda: tm.matmul(x, w, scale=tracked[0, 0]),
        lambda: tm.matmul(x, w, clamp=(tracked[0, 0], None)),
        lambda: tm.topk(x, w, 1, threshold=tracked[0, 0]),
        lambda: tm.put(torch.nn.Parameter(tracked)),
        lambda: tm.prepare(w, bias=tracked[0]),
        lambda: tm.prepare(w)(tracked),
        lambda: tm.pack(tracked, (1, 1)),
        lambda: docs.upsert([0, 1], tracked),
        lambda: docs.search(list(tracked)),
    ]:
        with pytest.raises(tilemul.InvalidRequestError, match="detach"):
            call()
    docs.drop()
    assert_array_equal(tracked.detach() @ w, x @ x, strict=True)
    with torch.no_grad():
        assert_array_equal(tm.matmul(tracked, tm.put(tracked), bias=tracked[0]), x @ x + 1, strict=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_so_is_one_with_a_forward_gradient(tm, torch):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tilemul.InvalidRequestError, match="detach"):
        tm.matmul(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)), np.ones(2))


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
