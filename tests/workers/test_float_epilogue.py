import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.workers.tiles import bits, kernels, name_of, run
from tilemul_workers._ops.epilogue import Epilogue, finish

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def through(kernel, values, epilogue):
    values = np.array(values, kernel.scheme.sums, ndmin=2)
    return run(kernel, np.ones((1, 1), values.dtype), values, epilogue, shard_lines=2**15)[0]


@pytest.mark.parametrize("kernel", kernels("f32", "f64", compiled=True), ids=name_of)
@settings(max_examples=30)
@given(
    out=st.sampled_from(FLOATS),
    shape=st.sampled_from([(1, 1), (7, 1), (1, 150)]),
    steps=st.sets(st.sampled_from(["scale", "bias", "low", "high"])),
)
def test_the_compiled_epilogue_has_the_references_bits(kernel, out, shape, steps):
    random, dtype = np.random.default_rng(0), np.dtype(kernel.scheme.sums)
    a, b, scale, bias = (
        random.standard_normal(size).astype(dtype) for size in [(7, 5), (5, 150), shape, shape]
    )
    b[0, :3] = np.nan, np.inf, -np.inf
    given_steps = {"scale": scale, "bias": bias, "low": -0.5, "high": 1.25}
    epilogue = Epilogue(np.dtype(out), **{name: given_steps[name] for name in steps})
    assert bits(run(kernel, a, b, epilogue)) == bits(finish(run(kernel, a, b), epilogue))


@pytest.mark.parametrize("kernel", kernels("f32", "f64"), ids=name_of)
@pytest.mark.parametrize("out", ["float16", "bfloat16"])
def test_every_halfway_point_and_its_neighbours_round_once(kernel, out):
    codes = np.arange(np.array(np.inf, out).view(np.uint16), dtype=np.uint16)
    below = codes.view(out).astype(np.float64)
    gaps = np.diff(below)
    halfway = (below + np.append(gaps, gaps[-1]) / 2).astype(kernel.scheme.sums)
    cases = [
        (np.nextafter(halfway, 0), codes),
        (halfway, codes + codes % 2),
        (np.nextafter(halfway, np.inf), codes + 1),
    ]
    for values, expected in cases:
        assert through(kernel, values, Epilogue(np.dtype(out))).view(np.uint16).tolist() == expected.tolist()
        assert (
            through(kernel, -values, Epilogue(np.dtype(out))).view(np.uint16).tolist()
            == (expected + 0x8000).tolist()
        )


@pytest.mark.parametrize("kernel", kernels("f32", "f64"), ids=name_of)
@pytest.mark.parametrize("out", FLOATS)
def test_clamping_keeps_nan(kernel, out):
    result = through(kernel, [np.nan, -np.inf, 0.5, np.inf] * 9, Epilogue(np.dtype(out), low=0.0, high=6.0))
    assert bits(result) == bits(np.array([np.nan, 0, 0.5, 6] * 9, out))
