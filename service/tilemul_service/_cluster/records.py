"""What the cluster hands to its callers."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Protocol

from tilemul._dtypes import Array

_keys = itertools.count()


class Tile(Protocol):
    """All that the cluster needs to know of a tile, besides that it pickles."""

    @property
    def expected_seconds(self) -> float: ...


@dataclass(frozen=True)
class Node:
    id: str
    is_local: bool
    """Whether the service runs on it, and so can read its store."""
    cache_bytes: int
    flight_bytes: int
    """Room in its store for work in flight, beside the cache."""
    workers: int
    threads: int
    """In each worker."""
    features: frozenset[str]


@dataclass(eq=False)
class Held:
    """An array in one node's object store. It is freed when the last reference to this goes."""

    node_id: str
    nbytes: int
    view: Array | None
    """The array itself, read-only and not a copy, if it lies on the service's node."""
    reference: Any
    lost: bool = False
    cached: bool = False
    """Whether later products will read it too."""
    key: int = field(default_factory=lambda: next(_keys))


@dataclass(frozen=True, slots=True)
class TileDone:
    arrays: dict[str, Array]
    worker: str
    start: float
    stop: float
