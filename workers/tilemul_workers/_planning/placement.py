"""Which node holds each shard of a product's larger side. Tiles go there, and the smaller side follows."""

from collections.abc import Callable, Sequence

import numpy as np

from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.packed_side import PackedSide
from tilemul_workers._cache.sharding import Sharding
from tilemul_workers._planning.node import Node
from tilemul_workers._planning.plan import TileBounds

Homes = dict[tuple[int, int], str]
"""A node's id for each shard, by its group and index."""


def _share_out(costs: Sequence[float], weights: Sequence[float]) -> list[int]:
    """Gives each weight a run of neighbouring costs in proportion to it."""
    middles = (np.cumsum(costs) - np.divide(costs, 2)) / (sum(costs) or 1)
    owners: list[int] = np.searchsorted(np.cumsum(weights)[:-1] / (sum(weights) or 1), middles).tolist()
    return owners


def _spread(sharding: Sharding, nodes: Sequence[Node], weights: Sequence[float]) -> Homes:
    owners = _share_out(list(sharding.sizes.values()), weights)
    return {shard: nodes[owner].id for shard, owner in zip(sharding.sizes, owners, strict=True)}


def _fit(homes: Homes, sharding: Sharding, nodes: Sequence[Node]) -> bool:
    return all(
        sum(size for shard, size in sharding.sizes.items() if homes[shard] == node.id) <= node.cache_bytes
        for node in nodes
    )


def _with_missing(present: Homes, sharding: Sharding, nodes: Sequence[Node]) -> Homes | None:
    """Homes for a side that has grown, in which no packed shard moves. None if it must be spread anew."""
    if set(present.values()) == {nodes[0].id}:
        return None  # the usual choices keep it there, or spread it once it is too large
    homes, room = dict(present), {node.id: node.cache_bytes for node in nodes}
    for shard, node_id in present.items():
        room[node_id] -= sharding.sizes[shard]
    for shard, size in sharding.sizes.items():
        if shard not in homes:
            homes[shard] = max(room, key=room.__getitem__)
            room[homes[shard]] -= size
    return homes if min(room.values()) >= 0 else None


def find_homes(
    side: PackedSide, nodes: Sequence[Node], is_ready: Callable[[ShardKey], bool], *, heavy: bool
) -> Homes:
    """A product is `heavy` when its arithmetic outweighs moving the operands, and then it uses every node."""
    sharding = side.sharding
    if side.cached and not heavy:
        present = {
            shard: node.id
            for node in reversed(nodes)
            for shard in sharding.sizes
            if is_ready(side.key(*shard, node.id))
        }
        if len(present) == len(sharding.sizes):
            return present
        if len(side.segments) > 1 and present and (grown := _with_missing(present, sharding, nodes)):
            return grown
    by_cores = _spread(sharding, nodes, [node.cores for node in nodes])
    choices = [by_cores] if heavy else [dict.fromkeys(sharding.sizes, nodes[0].id), by_cores]
    if not side.cached:
        return choices[0]
    choices.append(_spread(sharding, nodes, [node.cache_bytes for node in nodes]))
    return next((homes for homes in choices if _fit(homes, sharding, nodes)), choices[0])


def tile_nodes(
    tiles: Sequence[TileBounds], homes: Homes, nodes: Sequence[Node], *, by_wide: bool, heavy: bool
) -> tuple[str, ...]:
    """Each tile's node. `homes` are the wide or the narrow side's. Without any, all stay on the first."""
    if not homes:
        return (nodes[0].id,) * len(tiles)
    if heavy and len(homes) < 4 * len(nodes):  # too few shards to share the work out evenly: copy them
        owners = _share_out([tile.core_seconds for tile in tiles], [node.cores for node in nodes])
        return tuple(nodes[owner].id for owner in owners)
    return tuple(homes[tile.group, tile.wide.start if by_wide else tile.narrow] for tile in tiles)
