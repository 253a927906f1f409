"""C does what stands before and after a short search's pass, with the bits of its NumPy specification."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tilemul
from tilemul_workers._ops.top_k import TopK
from tilemul_workers._planning import norms
from tilemul_workers._product.product import Side


@given(arrays(np.float32, st.tuples(st.integers(1, 3), st.integers(0, 40)), elements=st.floats(width=32)))
def test_a_querys_inverse_norm_is_that_of_a_stored_line(lines):
    expected = norms.inverse_norms(Side("a", lines, False, None, "never"), "float32")
    ours = np.empty((len(lines), 1), np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(norms, "inverse_norms")
        norms.write_inverse_norms(lines, ours)
    np.testing.assert_array_equal(ours[:, 0], expected)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
@pytest.mark.parametrize("k", [1, 7, 64])
def test_short_heaps_are_sorted_without_numpy(k, dtype, largest, monkeypatch):
    a, b = (np.random.default_rng(k).integers(-2, 3, shape).astype(dtype) for shape in [(5, 3), (3, 70)])
    if dtype != "int8":
        b[0, ::5] = np.nan
    with tilemul.embedded() as lib:
        expected = TopK(k, largest).select(lib.matmul(a, b))
        monkeypatch.delattr(TopK, "_sorted")
        values, indices = lib.topk(a, b, k, largest=largest)
    np.testing.assert_equal({"values": values, "indices": indices}, expected)
