"""A matrix in segments that is masked, changes, or spreads over nodes."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from tests.library.plans import GIB
from tilemul_workers._engine.native import FEATURES
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.planner import make_plan
from tilemul_workers._planning.search_stats import SearchHistory
from tilemul_workers._product.validate import validate
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._running.scheduler import Scheduler

RANDOM = np.random.default_rng(0)


@pytest.fixture
def scheduler():
    with contextlib.closing(Scheduler(LocalBackend(2, GIB, GIB), 2)) as scheduler:
        yield scheduler


def segments(parts, centre=None):
    return Segments([Operand(rows, id) for id, rows in parts], centre)


def search(queries, rows, **options):
    given = {"transpose_b": True, "top_k": 3, **options}
    return validate(Operand(queries), rows if isinstance(rows, Segments) else Operand(rows), given, GIB)


def bits(result):
    return [array.tobytes() for array in result.values()]


def parts_of(dtype):
    return [(str(count), RANDOM.integers(-99, 99, (count, 32)).astype(dtype)) for count in (1501, 3, 700)]


@pytest.mark.parametrize("metric", ["dot", "cosine", "euclidean"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
def test_a_narrow_allow_gathers_from_segments(scheduler, dtype, metric):
    parts = parts_of(dtype)
    whole = np.concatenate([rows for _, rows in parts])
    allow = np.isin(np.arange(len(whole)), [0, 1500, 1504, 2203, 77])
    expected = scheduler.multiply(search(whole[:2], whole, allow=allow, metric=metric))
    found = scheduler.multiply(search(whole[:2], segments(parts), allow=allow, metric=metric))
    assert (bits(found), scheduler.cache_info().misses) == (bits(expected), 0)


@pytest.mark.parametrize("kernel", [None, "numpy"])
def test_a_prepared_product_takes_each_requests_own_mask(scheduler, kernel):
    parts = parts_of("float32")
    whole = np.concatenate([rows for _, rows in parts])
    for turn in range(9):
        masks = {
            "allow": RANDOM.random(len(whole)) < 0.5 if turn % 3 != 1 else None,
            "exclude": RANDOM.random((2, len(whole))) < 0.5 if turn % 3 != 2 else None,
        }
        expected = scheduler.multiply(search(whole[:2], whole, kernel=kernel, **masks))
        found = scheduler.multiply(search(whole[:2], segments(parts), kernel=kernel, **masks))
        assert bits(found) == bits(expected)
    assert scheduler.counters["plans"] == 2


def test_with_a_centre_of_its_own_any_segment_can_be_replaced_alone(scheduler):
    parts, centre = parts_of("float32"), np.ones(32)
    for first in (parts[0], ("new", parts[0][1][1:] + 1)):
        scheduler.multiply(search(first[1][:1], segments([first, *parts[1:]], centre), metric="euclidean"))
    assert scheduler.cache_info().misses == 4


def test_a_matrix_that_grows_across_nodes_moves_no_shard():
    nodes = [Node(f"n{index}", not index, GIB, GIB // 4, 2, 1, FEATURES) for index in range(3)]
    rows, held = np.broadcast_to(np.float32(0), (20_000, 1024)), {}
    cache = SimpleNamespace(is_ready=held.__contains__, has_room=lambda *_: True)
    for count in range(15, 25):
        product = search(rows[:1], segments([(str(number), rows) for number in range(count)]))
        claims = make_plan(product, nodes, cache, SearchHistory()).claims
        assert held.keys() <= claims.keys()
        held |= claims
    assert {key.node_id for key in held} == {"n0", "n1", "n2"}
