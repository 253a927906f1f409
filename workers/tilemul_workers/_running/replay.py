"""Small products come again and again with only new values in the inline side. Those skip planning.

Planning and describing a tile to the engine take some hundred Python calls, each slow in caches that the
product before has just emptied. A replay keeps their outcome, and lasts only as long as its shards do.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.reports import Plan
from tilemul_workers._engine.engine import BoundTile
from tilemul_workers._planning.plan import Schedule
from tilemul_workers._product.product import Product
from tilemul_workers._running.backend import Node, Shard
from tilemul_workers._running.merging import inline_side, merge_key

_MOST_REPLAYS = 128
_MOST_REPLAY_BYTES = 1 << 19  # for its vectors, such as a bias, in the key and as the engine reads them


def replay_key(product: Product, is_merged: bool) -> Hashable | None:
    """All that a plain product's plan depends on. None if that includes its inline values."""
    key, inline, options = merge_key(product), inline_side(product), product.options
    dtype = inline.matrix.dtype
    if key is None or (dtype.kind in "iu" and dtype.itemsize > 1):
        return None
    return (
        key,
        inline.name,
        inline.lines,
        *product.outputs.values(),
        options.cache_a,
        options.cache_b,
        is_merged,
    )


def can_replay(schedule: Schedule, tile: BoundTile) -> bool:
    epilogue = schedule.work.epilogue
    vectors = [*epilogue.channels().values(), schedule.wide.source.side.zero_point]
    key_bytes = sum(vector.nbytes for vector in vectors if vector is not None)
    return (
        len(schedule.tiles) == 1
        and schedule.wide.cached
        and schedule.narrow.source.form == "rows"
        and key_bytes + tile.own_bytes <= _MOST_REPLAY_BYTES
    )


class Replay:
    """A schedule of one tile. It keeps neither operand alive."""

    def __init__(self, schedule: Schedule, tile: BoundTile, plan: Plan) -> None:
        source, self._tile, self.plan = schedule.narrow.source, tile, plan
        self._source = dataclasses.replace(source, side=dataclasses.replace(source.side, matrix=np.empty(0)))
        self.shard_keys, self.extent = tuple(schedule.claims), schedule.extent(schedule.tiles[0])

    def run(self, product: Product) -> dict[str, Array]:
        """The outputs as matrices, whatever shape the product gives them."""
        return self._tile.run(self._source.converted(inline_side(product).dense))


class Replays:
    """For the one thread that runs small products. Other threads only make entries vanish."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Replay, Sequence[Node], list[weakref.ref[Shard]]]] = {}
        self._seen: set[int] = set()

    def find(self, key: Hashable, nodes: Sequence[Node]) -> Replay | None:
        entry = self._known.get(key)
        return entry[0] if entry is not None and entry[1] is nodes else None

    def has_seen(self, key: Hashable) -> bool:
        """Whether it was asked this before. Many products never come again, and deserve no replay."""
        if len(self._seen) > 16 * _MOST_REPLAYS:
            self._seen.clear()
        count = len(self._seen)
        self._seen.add(hash(key))
        return len(self._seen) == count

    def keep(self, key: Hashable, replay: Replay, nodes: Sequence[Node], shards: Sequence[Shard]) -> None:
        known = self._known
        for oldest in list(known)[: 1 - _MOST_REPLAYS]:
            known.pop(oldest, None)
        known[key] = replay, nodes, [weakref.ref(held, lambda _: known.pop(key, None)) for held in shards]
