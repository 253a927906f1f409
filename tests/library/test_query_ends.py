"""C does what stands before and after a short search's pass, with the bits of its NumPy specification."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

import tilemul
from tilemul_workers._operands import norms
from tilemul_workers._ops.top_k import TopK


@given(
    arrays(
        st.sampled_from(["float16", "float32", "float64", "int8", "int64"]),
        st.tuples(st.integers(1, 11), st.integers(0, 40)),
    ),
    st.sampled_from(["float32", "float64"]),
)
def test_native_inverse_norms_have_the_bits_of_their_specification(lines, dtype):
    summing = norms.Summing("float64" if lines.itemsize == 8 else dtype, in_runs=True)
    ours = norms.of_dense(lines, summing)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(norms, "lib", None)
        expected = norms.of_dense(lines, summing)
    np.testing.assert_equal((ours.inverses, ours.shifts), (expected.inverses, expected.shifts))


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
