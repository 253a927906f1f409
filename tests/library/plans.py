"""Plans for clusters of any shape, with no cluster."""

from types import SimpleNamespace

from tilemul_workers._engine.native import FEATURES
from tilemul_workers._planning.less_work import with_less_work
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.planner import make_plan
from tilemul_workers._planning.search_stats import SearchHistory

GIB = 1 << 30


def plan_for(product, nodes=1, ready=False, cache=GIB, features=FEATURES, **limits):
    """With `ready`, the first node holds every shard. The cache has room for whatever is asked."""
    cluster = [Node(f"n{index}", not index, cache, GIB // 4, 2, 1, features) for index in range(nodes)]
    view = SimpleNamespace(is_ready=lambda key: ready and key.node_id == "n0", has_room=lambda *_: True)
    return make_plan(with_less_work(product, lambda _: ready), cluster, view, SearchHistory(), **limits)
