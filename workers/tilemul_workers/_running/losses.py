"""Bounds how often a product's tiles are sent again after a worker or a shard was lost."""

from collections import Counter
from collections.abc import Hashable

from tilemul._contract.errors import ServerError
from tilemul_workers._running.counters import Counters

_MAX_ATTEMPTS = 4


class Losses:
    """How often each of one product's tiles has been lost."""

    def __init__(self, counters: Counters) -> None:
        self._counters, self._counts = counters, Counter[Hashable]()

    def add(self, tile: Hashable, loss: Exception) -> None:
        """Counts a retry. A tile that is lost too often is taken for the cause, and fails its product."""
        self._counts[tile] += 1
        if self._counts[tile] >= _MAX_ATTEMPTS:
            raise ServerError(f"a tile was lost {_MAX_ATTEMPTS} times, so the product was given up: {loss}")
        self._counters["retries"] += 1
