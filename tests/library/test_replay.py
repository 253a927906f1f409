"""From its third time on, a small product is replayed. Nothing but its time may show that."""

import itertools
import weakref

import numpy as np
import pytest
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.replay import Replays, can_replay

import tilemul
from tests.library.plans import plan_for
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.forms import pack_shard
from tilemul_workers._operands.operand import Operand
from tilemul_workers._product.validate import validate
from tilemul_workers._running.backend import Shard

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(-99, 99, (40, 40), np.int8)
FLOAT_OPTIONS = [
    {},
    {"bias": 1},
    {"bias": np.arange(40)},
    {"clamp": (0, 50)},
    {"top_k": 3},
    {"b_zero_point": 2},
]


def same(tm, a, b, **options):
    """The workers never replay."""
    ours, theirs = (tm.matmul(a, b, placement=placement, **options) for placement in ("auto", "workers"))
    np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "int8"])
def test_products_that_differ_in_any_way_take_turns_and_keep_their_own_results(tm, dtype):
    stored = tm.put(BYTES)
    for _, options, shape in itertools.product(range(3), FLOAT_OPTIONS, [(40,), (1, 40), (40, 40)]):
        x = RANDOM.integers(0, 99, shape).astype(dtype)
        same(tm, x, stored, **options)
        same(tm, x.T.copy().T, stored.T, **options)
    for _, shape in itertools.product(range(3), [(40,), (40, 1), (40, 40)]):
        same(tm, stored, RANDOM.integers(0, 99, shape).astype(dtype))


def test_wide_integers_are_planned_by_their_values_every_time(tm):
    stored = tm.put(BYTES.astype(np.int64))
    for top in (5, 5, 5, 5, 2**50):
        x = np.full((1, 40), top + 1)
        assert (x @ stored).tolist() == (x @ BYTES).tolist()


def test_an_overflow_is_found_in_a_replay_too(tm):
    stored, bias = tm.put(np.full((4, 4), 127, np.int8)), 2**31 - 1000
    for _ in range(3):
        assert tm.matmul(np.ones(4, np.uint8), stored, bias=bias).tolist() == [bias + 508] * 4
    with pytest.raises(tilemul.ResultOverflowError):
        tm.matmul(np.full(4, 2, np.uint8), stored, bias=bias)


def test_a_replay_counts_its_hit_and_ends_with_the_cached_shard(tm):
    weights, x = np.full((30, 31), 7.0), np.ones(30)
    stored = tm.put(weights)
    for _ in range(2):
        tm.clear_cache()
        before = tm.cache()
        assert [(x @ stored).tolist() for _ in range(5)] == [[210] * 31] * 5
        assert (tm.cache().misses - before.misses, tm.cache().hits - before.hits) == (1, 4)


def test_a_replay_is_freed_with_its_shard_and_ignored_once_the_nodes_change():
    replays, nodes, replay = Replays(), [], np.zeros(1)
    shard, watched = Shard("node", 1, None, None), weakref.ref(replay)
    assert [replays.has_seen("key"), replays.has_seen("key")] == [False, True]
    replays.keep("key", replay, nodes, [shard])
    assert replays.find("key", nodes) is replay
    assert replays.find("key", []) is None
    del shard, replay
    assert (replays.find("key", nodes), watched()) == (None, None)


def test_only_so_many_replays_are_kept():
    replays, nodes = Replays(), []
    for key in range(1000):
        replays.keep(key, "replay", nodes, [])
    assert [key for key in range(1000) if replays.find(key, nodes)] == list(range(872, 1000))


@pytest.mark.parametrize(("columns", "kept"), [(1000, True), (200_000, False)])
def test_a_zero_point_spread_over_many_columns_is_too_large_to_keep(columns, kept):
    a, b = np.ones((1, 8), np.uint8), np.ones((8, columns), np.uint8)
    plan = plan_for(validate(Operand(a), Operand(b, "b3:b"), {}, 1 << 30), ready=True)
    tile = plan.tile(plan.tiles[0], None, 1)
    bound = Engine(1).bind(tile, [pack_shard(tile.wide[0], b.T.view(np.int8))])
    assert can_replay(plan, bound) == kept


def test_new_values_keep_the_key():
    def key(x):
        product = validate(Operand(x), Operand(BYTES, "b3:b"), {}, 1 << 20)
        return replay_key(product, merge_key(product))

    assert key(np.ones((2, 40))) == key(np.zeros((2, 40))) is not None


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "bool"])
@pytest.mark.parametrize(
    "options",
    [*FLOAT_OPTIONS[:5], {"transpose_a": True, "transpose_b": True}, {"metric": "euclidean"}],
    ids=str,
)
def test_a_product_with_nothing_stored_is_replayed_with_new_values_on_both_sides(dtype, options):
    with tilemul.embedded() as lib:
        for shape, order in itertools.product([(40,), (40, 40)], "CCCF"):
            a, b = (RANDOM.integers(-2, 99, size).astype(dtype, order) for size in (shape, (40, 40)))
            with tilemul.embedded() as fresh:
                expected = fresh.matmul(a, b, **options)
            np.testing.assert_array_equal(lib.matmul(a, b, **options), expected, strict=True)
        assert lib._library.scheduler.counters["replays"] == 4


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("int64", {}), ("float32", {"metric": "cosine"}), ("float32", {"cache_b": "always"})],
)
def test_what_depends_on_the_second_sides_values_is_not_replayed(dtype, options):
    with tilemul.embedded() as lib, tilemul.embedded() as fresh:
        for top in (5, 6, 7, 8, 2**50):
            a, b = np.ones((2, 40), np.int8), (np.eye(40) + top).astype(dtype)
            result = lib.matmul(a, b, **options)
        np.testing.assert_array_equal(result, fresh.matmul(a, b, **options))
        assert lib._library.scheduler.counters["replays"] == 0
