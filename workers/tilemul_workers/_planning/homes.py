"""Which node holds each shard of a product's larger side. Tiles go there, and the smaller side follows."""

from collections.abc import Callable, Sequence

import numpy as np

from tilemul_workers._planning.sharding import Sharding
from tilemul_workers._running.backend import Node

Homes = dict[tuple[int, int], str]


def share_out(costs: Sequence[float], weights: Sequence[float]) -> list[int]:
    """Gives each weight a run of neighbouring costs in proportion to it."""
    middles = (np.cumsum(costs) - np.divide(costs, 2)) / (sum(costs) or 1)
    owners: list[int] = np.searchsorted(np.cumsum(weights)[:-1] / (sum(weights) or 1), middles).tolist()
    return owners


def cores(node: Node) -> int:
    return node.workers * node.threads


def _spread(sharding: Sharding, nodes: Sequence[Node], weights: Sequence[float]) -> Homes:
    owners = share_out(list(sharding.sizes.values()), weights)
    return {shard: nodes[owner].id for shard, owner in zip(sharding.sizes, owners, strict=True)}


def _fit(homes: Homes, sharding: Sharding, nodes: Sequence[Node]) -> bool:
    return all(
        sum(size for shard, size in sharding.sizes.items() if homes[shard] == node.id) <= node.cache_bytes
        for node in nodes
    )


def find_homes(
    sharding: Sharding, nodes: Sequence[Node], *, heavy: bool, is_held: Callable[[int, int, str], bool] | None
) -> Homes:
    """`heavy`: the arithmetic outweighs moving the operands. `is_held` is None for an uncached side."""
    if is_held and not heavy:
        present = {
            shard: node.id for node in reversed(nodes) for shard in sharding.sizes if is_held(*shard, node.id)
        }
        if len(present) == len(sharding.sizes):
            return present
    by_cores = _spread(sharding, nodes, [cores(node) for node in nodes])
    choices = [by_cores] if heavy else [dict.fromkeys(sharding.sizes, nodes[0].id), by_cores]
    if is_held is None:
        return choices[0]
    choices.append(_spread(sharding, nodes, [node.cache_bytes for node in nodes]))
    return next((homes for homes in choices if _fit(homes, sharding, nodes)), choices[0])
