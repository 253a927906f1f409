import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tilemul_workers._cache.directory import ShardCache, ShardKey


def key(name, node="here"):
    return ShardKey(name, None, node)


def shard():
    return SimpleNamespace(lost=False)


def use(cache, name, nbytes, budget):
    """Whether it was a hit."""
    hits = cache.info(budget).hits
    assert cache.pin({key(name): nbytes}, {"here": budget}, "owner")
    cache.get(key(name), shard)
    cache.unpin("owner")
    return cache.info(budget).hits > hits


def test_the_least_recently_used_shard_leaves_first():
    cache = ShardCache()
    assert [use(cache, name, 10, 30) for name in "abcacdacb"] == [0, 0, 0, 1, 1, 0, 1, 1, 0]
    info = cache.info(30)
    assert (info.evictions, info.entries, info.bytes) == (2, 3, 30)


def test_ruys_published_scenarios(published):
    for scenario in json.loads((published / "ruy_prepacked_cache.json").read_text())["scenarios"]:
        cache, budget = ShardCache(), scenario["max_bytes"]
        for step in scenario["steps"]:
            if "get" in step:
                assert use(cache, step["get"], scenario["matrices"][step["get"]]["bytes"], budget) == (
                    step["expect"] == "hit"
                )
            else:
                info = cache.info(budget)
                assert {"count": info.entries, "bytes": info.bytes}.items() >= step.items()


def test_pinned_shards_stay_and_a_refused_claim_evicts_nothing():
    cache, budgets = ShardCache(), {"here": 30, "there": 30}
    use(cache, "idle", 10, 30)
    cache.pin({key("busy"): 20}, budgets, "busy")
    assert not cache.pin({key("new"): 11}, budgets, "new")
    assert cache.is_ready(key("idle"))
    assert cache.pin({key("new", "there"): 30}, budgets, "new")


def test_a_dropped_shard_stays_until_its_last_pin():
    cache = ShardCache()
    cache.pin({key("a"): 5}, {"here": 5}, "owner")
    held = cache.get(key("a"), shard)
    cache.drop(lambda _: True)
    assert cache.get(key("a"), shard) is held
    cache.unpin("owner")
    assert cache.info(5).entries == 0


def test_concurrent_misses_pack_once():
    cache, packed, everyone = ShardCache(), [], threading.Barrier(8)

    def ask(_):
        cache.pin({key("a"): 5}, {"here": 5}, "owner")
        everyone.wait()
        return id(cache.get(key("a"), lambda: packed.append(np.ones(10**6).sum()) or shard()))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, range(8)))) == len(packed) == 1


def test_a_lost_shard_is_packed_again():
    cache = ShardCache()
    cache.pin({key("a"): 5}, {"here": 5}, "owner")
    cache.get(key("a"), shard).lost = True
    assert not cache.get(key("a"), shard).lost


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize(
    ("policy", "cached_at_widths"),
    [
        ("auto", []),
        ("never", []),
        ("if_large_speedup", [1]),
        ("if_significant_speedup", [1, 9]),
        ("always", [1, 9, 300]),
    ],
)
def test_policies_go_by_the_other_sides_width(lib, side, policy, cached_at_widths):
    for width in (1, 9, 300):
        own = (
            np.random.default_rng([width, *policy.encode(), ord(side)])
            .integers(0, 9, (50, 50))
            .astype(np.float32)
        )
        other = np.ones((width, 50), np.float32)
        a, b = (own, other.T) if side == "a" else (other, own)
        before = lib.cache()
        for _ in range(2):
            assert np.array_equal(lib.matmul(a, b, **{f"cache_{side}": policy}), a @ b)
        after, cached = lib.cache(), width in cached_at_widths
        assert (after.misses - before.misses, after.hits - before.hits) == (cached, cached)


def test_a_square_matrix_and_its_transpose_are_cached_apart(lib):
    square, x = np.arange(1600.0).reshape(40, 40), np.eye(40)
    stored = lib.put(square)
    for _ in range(2):
        assert np.array_equal(x @ stored, square)
        assert np.array_equal(x @ stored.T, square.T)
        assert np.array_equal(stored @ stored.T, square @ square.T)


def test_zero_points_that_shape_the_packed_bytes_are_in_the_key(lib):
    stored, x = lib.put(np.full((3, 20), 1000, np.int16)), np.ones((1, 3), np.float32)
    assert [lib.matmul(x, stored, b_zero_point=zero)[0, 0] for zero in (0, 1, 999)] == [3000, 2997, 3]


def test_explain_computes_and_caches_nothing(lib):
    stored, x = lib.put(np.full((70, 90), 3.0)), np.ones((2, 70))
    before = lib.cache()
    assert lib.explain(x, stored).b.shards_ready == 0
    assert lib.cache() == before
    x @ stored
    assert lib.explain(x, stored).b.shards_ready == 1
