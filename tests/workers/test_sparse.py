import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from tests.workers.tiles import bits, kernels, name_of, run
from tilemul_workers._engine.forms import CsrRows
from tilemul_workers._ops.epilogue import Epilogue, SumOverflowError


def csr(dense, stored):
    indptr = np.append(0, stored.sum(axis=1).cumsum())
    return CsrRows(dense[stored], np.nonzero(stored)[1].astype(np.int32), indptr)


@pytest.mark.parametrize("kernel", kernels("sparse_f32", "sparse_f64", "sparse_i64"), ids=name_of)
@settings(max_examples=25)
@given(
    m=st.integers(1, 40),
    k=st.sampled_from([0, 1, 50, 300]),
    n=st.sampled_from([1, 2, 8, 9, 17, 33, 64, 65, 140]),
    density=st.sampled_from([0, 0.02, 0.5]),
    transposed=st.booleans(),
)
@example(m=3, k=20_000, n=64, density=0.1, transposed=False)  # chains pause between runs of depth
@example(m=30, k=20_000, n=64, density=0.001, transposed=False)  # entries are prefetched
def test_whole_numbers_are_exact(kernel, m, k, n, density, transposed):
    random = np.random.default_rng([m, k, n])
    stored = random.random((m, k)) < density
    a, b = random.integers(-9, 9, (m, k)) * stored, random.integers(-9, 9, (k, n))
    epilogue = Epilogue(np.dtype("int64"), integer_sums=True, bias=np.arange(m)[:, None])
    result = run(kernel, csr(a, stored), b.astype(kernel.scheme.wide), epilogue, transposed=transposed)
    assert (result.T if transposed else result).tolist() == (a @ b + epilogue.bias).tolist()


@pytest.mark.parametrize("scheme", ["f32", "f64"])
@pytest.mark.parametrize("n", [1, 8, 70])
def test_each_output_is_one_chain_in_index_order(scheme, n):
    """A row of 200 entries, spread over a great depth, has the bits of one dense run of the same terms."""
    random, dense = np.random.default_rng(n), kernels(scheme, compiled=True)[0]
    values, b = (random.standard_normal(shape).astype(dense.scheme.sums) for shape in [(5, 200), (6000, n)])
    indices = np.sort(random.choice(6000, 200, replace=False)).astype(np.int32)
    rows = CsrRows(values.ravel(), np.tile(indices, 5), np.arange(6) * 200)
    for kernel in kernels(f"sparse_{scheme}", compiled=True):
        assert bits(run(kernel, rows, b)) == bits(run(dense, values, b[indices]))


@pytest.mark.parametrize("kernel", kernels("sparse_f32", "sparse_f64"), ids=name_of)
def test_only_a_stored_zero_spreads_nan(kernel):
    b = np.tile(np.array([[np.nan], [3]], kernel.scheme.wide), 70)
    result = run(kernel, csr(np.array([[0, 2], [0, 2]]), np.array([[False, True], [True, True]])), b)
    assert bits(result) == bits(np.array([[6] * 70, [np.nan] * 70], b.dtype))


@pytest.mark.parametrize("kernel", kernels("sparse_i64"), ids=name_of)
def test_an_overflow_is_reported(kernel):
    a = np.full((1, 2), 2**62)
    with pytest.raises(SumOverflowError):
        run(kernel, csr(a, a > 0), np.ones((2, 9), int), Epilogue(a.dtype, integer_sums=True))
