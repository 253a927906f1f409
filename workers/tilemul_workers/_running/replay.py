"""Small products come again and again with only new inline values, or a new mask. Those skip planning.

Planning and describing a tile to the engine take some hundred Python calls, each slow in caches that the
product before has just emptied. A replay keeps their outcome, and lasts only as long as its shards do.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.forms import FORMS
from tilemul_workers._engine.tile import BoundTile
from tilemul_workers._planning.norms import inverse_norms
from tilemul_workers._planning.plan import Plan
from tilemul_workers._product.mask import Mask
from tilemul_workers._product.outputs import Result
from tilemul_workers._product.product import Product, Side
from tilemul_workers._running.backend import Node, Shard

_MOST_REPLAYS = 128
_MOST_REPLAY_BYTES = 1 << 19  # for its vectors, such as a bias. Norms are kept anyway


def can_replay(plan: Plan, tile: BoundTile) -> bool:
    """Whether the plan is one tile that reads its inline side where it lies, and keeps little alive."""
    return (
        len(plan.tiles) == 1
        and plan.wide.cached
        and FORMS[plan.narrow.form].optional
        and tile.own_bytes - np.asarray(plan.epilogue.column_norm).nbytes <= _MOST_REPLAY_BYTES
    )


class Replay:
    """A plan of one tile, bound to its shards. It keeps neither operand alive."""

    def __init__(self, product: Product, plan: Plan, tile: BoundTile) -> None:
        self._transposed, self._conversion, self._tile = plan.narrow.transposed, plan.narrow.conversion, tile
        self._kind, self._outputs, self._dtype = product.output_kind, product.outputs, product.dtype
        self._row_norm = plan.epilogue.row_norm  # the tile reads these where they lie
        self.shard_keys, self.extent = tuple(plan.claims), plan.extent(plan.tiles[0])
        tile.tile = self._unmasked = dataclasses.replace(tile.tile, mask=None)

    def run(self, inline: Array, mask: Mask | None) -> Result:
        """The result for an inline operand of the same shape and type as before, and a mask if it had one."""
        lines = inline[None] if inline.ndim == 1 else inline.T if self._transposed else inline
        if self._row_norm is not None:
            self._row_norm[:, 0] = inverse_norms(
                Side("a", lines, False, None, "never"), self._row_norm.dtype.name
            )
        if mask is not None:
            top, bottom, left, right = self.extent
            own = mask.part(slice(top, bottom), slice(left, right))
            self._tile.tile = dataclasses.replace(self._unmasked, mask=own)
        try:
            arrays = self._kind.finished(self._tile.run(self._conversion.apply(lines)), self._dtype)
        finally:
            self._tile.tile = self._unmasked
        return {name: arrays[name].reshape(shape) for name, (shape, *_) in self._outputs.items()}


class Replays:
    """The replays by key, for whichever thread runs small products. Others only make entries vanish."""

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
        """Keeps it until any of its shards is freed, or the nodes change."""
        known = self._known
        for oldest in list(known)[: 1 - _MOST_REPLAYS]:
            known.pop(oldest, None)
        known[key] = replay, nodes, [weakref.ref(shard, lambda _: known.pop(key, None)) for shard in shards]
