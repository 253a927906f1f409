"""PyTorch tensors and pandas frames as operands."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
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


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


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
