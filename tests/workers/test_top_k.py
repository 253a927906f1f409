import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.workers.tiles import assert_is_stable_sort, kernels, name_of, run
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.top_k import TopK


@pytest.mark.parametrize("kernel", kernels("f32", "f64", "u8_s8", "i64"), ids=name_of)
@settings(max_examples=40)
@given(
    data=st.data(),
    m=st.integers(1, 40),
    n=st.integers(1, 200),
    k=st.sampled_from([1, 2, 7, 300]),
    largest=st.booleans(),
    transposed=st.booleans(),
)
def test_top_k_is_a_stable_sort_of_the_product(kernel, data, m, n, k, largest, transposed):
    random, top = np.random.default_rng([m, n]), TopK(k, largest)
    a = random.integers(0, 3, (m, 4)).astype(kernel.scheme.narrow)
    b = random.integers(-3, 2, (4, n)).astype(kernel.scheme.wide)
    if b.dtype.kind == "f":
        b[0, ::5], b[1, 1::11] = np.nan, -np.inf
        out = data.draw(st.sampled_from(["float16", "bfloat16", "float32", "float64"]))
        epilogue = Epilogue(np.dtype(out), scale=random.choice([-1, 1], (1, n)).astype(b.dtype))
    else:
        out = data.draw(
            st.sampled_from([f"{sign}int{size}" for sign in ("", "u") for size in (8, 16, 32, 64)])
        )
        epilogue = Epilogue(np.dtype(out), True, scale=random.choice([1, -40, 1e30], (1, n)))
    full = run(kernel, a, b, epilogue, transposed=transposed)
    assert_is_stable_sort(run(kernel, a, b, epilogue, transposed=transposed, top_k=top, threads=3), full, top)


@pytest.mark.parametrize("kernel", kernels("f32"), ids=name_of)
def test_padding_never_beats_negative_scores(kernel):
    found = run(kernel, np.float32([[1]]), np.float32([[-7, -2, -5]]), top_k=TopK(2))
    assert (found["values"].tolist(), found["indices"].tolist()) == ([[-2, -5]], [[1, 2]])


@pytest.mark.parametrize("kernel", kernels("f32", compiled=True), ids=name_of)
@pytest.mark.parametrize("largest", [True, False])
def test_rows_that_rise_fall_or_never_change(kernel, largest):
    a = np.float32([[1, 0], [-1, 0], [0, 0], [0, 1], [0, np.inf], [0, -np.inf], [np.nan, 0]])
    b, top = np.float32([np.arange(900), np.ones(900)]), TopK(3, largest)
    assert_is_stable_sort(run(kernel, a, b, top_k=top, traversal="hilbert"), run(kernel, a, b), top)
