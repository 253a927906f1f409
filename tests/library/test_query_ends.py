"""C does what stands before and after a short search's pass, with the bits of its NumPy specification."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

from tilemul_workers._operands import norms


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
