"""Planning is a pure function, so clusters of any shape can be planned for here."""

from collections import Counter

import numpy as np
import pytest
import scipy.sparse

from tests.library.plans import GIB, plan_for
from tilemul._contract.errors import TooLargeError
from tilemul_workers._operands.operand import Operand
from tilemul_workers._planning.planner import INLINE_SECONDS, SMALL_SECONDS
from tilemul_workers._product.validate import validate

FEATURES = frozenset({"avx2", "portable", "numpy"})


def planned(m, k, n, nodes=1, ready=False, cache=GIB, seconds=0, **options):
    a, b = (np.broadcast_to(np.float32(0), shape) for shape in [(m, k), (k, n)])
    product = validate(Operand(a), Operand(b, "b3:b"), options, 64 * GIB)
    return plan_for(product, nodes, ready, cache, FEATURES, inline_seconds=max(seconds, SMALL_SECONDS))


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize(
    "shape", [(4096, 4096, 4096), (8, 4096, 70_001), (100_003, 64, 300), (64, 400_000, 64)]
)
def test_tiles_cover_each_group_once_and_are_short(shape, nodes):
    plan = planned(*shape, nodes)
    areas = Counter()
    for tile in plan.tiles:
        areas[tile.group] += len(tile.rows) * len(tile.columns)
        assert tile.core_seconds < 0.25
    assert set(areas.values()) == {shape[0] * shape[2]}
    assert len(areas) == -(-shape[1] // 65536)
    assert len(plan.tiles) >= 2
    assert plan.flight_bytes <= GIB // 4


def test_only_a_small_and_warm_product_stays_in_the_service():
    assert planned(8, 4096, 4096, ready=True).inline
    assert not planned(8, 4096, 4096).inline
    assert not planned(4096, 4096, 4096, ready=True).inline


def test_a_longer_product_may_stay_unless_its_operand_needs_other_nodes_or_much_memory():
    def stays(*shape, **how):
        return planned(*shape, seconds=INLINE_SECONDS, **how).inline

    assert stays(512, 4096, 4096)
    assert stays(512, 4096, 4096, nodes=3, ready=True)
    assert not stays(4096, 4096, 4096, ready=True)
    assert not stays(8, 4096, 8192, nodes=3)
    assert not stays(8, 4096, 1024, nodes=3, cache=8 << 20)
    assert stays(8, 4096, 8192)
    assert stays(8, 4096, 8192, cache_b="never")  # it is read where it lies
    assert not stays(8, 70_000, 512, cache_b="never")  # a split depth is packed
    assert not stays(512, 1024, 4096, kernel="numpy")


@pytest.mark.parametrize(
    ("shape", "options"),
    [((900, 16, 200_000), {"top_k": 2000}), ((20, 16, 200_000), {"top_k": 200_000}), ((6000, 2, 6000), {})],
)
def test_large_selections_and_results_go_to_the_workers_in_tiles_that_can_be_cancelled(shape, options):
    plan = planned(*shape, ready=True, seconds=INLINE_SECONDS, **options)
    assert not plan.inline
    assert len(plan.tiles) > 2


def test_a_large_sparse_side_that_is_not_kept_streams_to_the_workers(tm):
    stored = tm.put(scipy.sparse.csr_array(np.ones((90_000, 100), np.float32)))
    x = np.ones(100, np.float32)
    assert tm.explain(stored, x).placement == "service"
    assert tm.explain(stored, x, cache_a="never").placement == "workers"
    stored.delete()


def test_an_operand_that_fits_the_services_node_lives_there():
    assert set(planned(8, 4096, 30_000, 3).tile_nodes) == {"n0"}


def test_a_larger_operand_is_held_once_across_nodes_and_tiles_go_to_it():
    plan = planned(8, 4096, 160_000, 3)
    held = Counter()
    for key, nbytes in plan.claims.items():
        held[key.node_id] += nbytes
    assert sum(held.values()) == plan.wide.sharding.nbytes
    assert max(held.values()) <= GIB
    assert list(plan.tile_nodes) == sorted(plan.tile_nodes)


def test_a_heavy_product_uses_every_node():
    assert set(planned(4096, 4096, 4096, 3, ready=True).tile_nodes) == {"n0", "n1", "n2"}


def test_a_product_that_would_never_end_is_refused():
    with pytest.raises(TooLargeError, match="core hours"):
        planned(10**7, 512, 10**8, top_k=1)
