"""A float result depends on its inputs and options alone."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import tilemul
from tests.servers import running_server
from tilemul_workers._engine.native import families

POLICIES = st.sampled_from(["auto", "never", "if_large_speedup", "if_significant_speedup", "always"])


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture(scope="module")
def lib():
    with tilemul.embedded() as embedded:
        yield embedded


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """Other workers and threads, and a store so small that operands stream through it in many shards."""
    flags = "--workers", "3", "--threads", "2", "--object-store-bytes", "128MiB", "--cache-bytes", "24MiB"
    with (
        running_server(*flags, data_dir=tmp_path_factory.mktemp("data")) as server,
        tilemul.Client(server.url) as client,
    ):
        yield client


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 600), st.integers(1, 200)),
    dtype=st.sampled_from(["float32", "float64", "float16", "bfloat16"]),
    options=st.fixed_dictionaries(
        {
            "kernel": st.sampled_from(families()[:-1]),
            "placement": st.sampled_from(["auto", "workers"]),
            "traversal": st.sampled_from(["auto", "linear", "z", "u", "hilbert"]),
            "cache_a": POLICIES,
            "cache_b": POLICIES,
        }
    ),
)
def test_kernels_workers_traversals_caches_and_batches_agree(lib, cramped, shape, dtype, options):
    a, b, bias = normal(*shape[:2], dtype=dtype), normal(*shape[1:], dtype=dtype), normal(shape[2])
    expected = lib.matmul(a, b, bias=bias)
    in_library = options | {"placement": "auto"}
    for client, given_options in [(lib, in_library), (cramped, options), (cramped, options)]:
        assert client.matmul(a, b, bias=bias, **given_options).tobytes() == expected.tobytes()
    assert cramped.matmul(a[-1], b, bias=bias, **options).tobytes() == expected[-1].tobytes()


def test_operands_larger_than_the_cache_stream_without_emptying_it(lib, cramped):
    small, a, b = cramped.put(normal(64, 64)), normal(1100, 1500), normal(1500, 5000)
    normal(1, 64) @ small
    before = cramped.cache()
    stored = cramped.put(b)
    plan = cramped.explain(a, stored, placement="workers")
    assert (plan.placement, plan.b.cached, plan.b.shards > 4) == ("workers", False, True)
    for placement in ("auto", "workers"):
        assert cramped.matmul(a, stored, placement=placement).tobytes() == lib.matmul(a, b).tobytes()
    assert cramped.cache() == before


@pytest.mark.parametrize("stored", ["a", "b", "neither"])
def test_a_deep_product_is_split_at_group_edges(lib, cramped, stored):
    a, b, bias = normal(5, 140_000), normal(140_000, 19), normal(19)
    groups = [
        lib.matmul(a[:, start : start + 65536], b[start : start + 65536])
        for start in range(0, 140_000, 65536)
    ]
    expected = groups[0] + groups[1] + groups[2] + bias
    for client, placement in [(lib, "auto"), (cramped, "workers")]:
        operands = client.put(a) if stored == "a" else a, client.put(b) if stored == "b" else b
        assert client.explain(*operands).depth_splits == 3
        assert client.matmul(*operands, bias=bias, placement=placement).tobytes() == expected.tobytes()
        values, _ = client.topk(*operands, 2, bias=bias, placement=placement)
        assert values.tobytes() == np.sort(expected)[:, :-3:-1].tobytes()
