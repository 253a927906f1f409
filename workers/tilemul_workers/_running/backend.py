"""The backend seam: where shards are held, and where tiles run.

The library's own backend is `LocalBackend`, in plain memory and threads. The server's is its Ray cluster.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.tile import Tile
from tilemul_workers._planning.node import Node

if TYPE_CHECKING:
    from tilemul_workers._running.pieces import Piece, StepDone

_keys = itertools.count()


class WorkerLost(Exception):
    """The worker died or hung, or its node left, before it answered. The caller retries."""


class ShardLost(Exception):
    """A shard is gone, and its `lost` is set. The caller packs it again."""


@dataclass(eq=False)
class Shard:
    """Packed bytes on one node. They are freed when the last reference to this goes."""

    node_id: str
    nbytes: int
    view: Array | None  # the bytes themselves, not a copy, if they lie on the local node
    reference: Any = None  # the backend's own handle on them; without one, tiles carry the bytes
    lost: bool = False
    cached: bool = False  # later products will read it too
    key: int = field(default_factory=lambda: next(_keys))


def view_of(buffer: Shard | Array) -> Array:
    """The bytes of a buffer that lies on the local node."""
    view = buffer.view if isinstance(buffer, Shard) else buffer
    assert view is not None
    return view


class TileDone(NamedTuple):
    """A worker's answer: the tile's arrays, and when it started and stopped."""

    arrays: dict[str, Array]
    worker: str
    start: float
    stop: float


class PieceDone(NamedTuple):
    """A worker's answer for each step of a piece."""

    steps: "Sequence[StepDone]"
    worker: str


class Backend(Protocol):
    """Holds shards and runs tiles. Any thread may call it."""

    copies_shards: bool
    """Whether `hold` copies its array, which the caller may then fill again."""

    def nodes(self) -> Sequence[Node]:
        """The nodes that take tiles, the local CPUs first. It is the same object until they change."""

    def hold(self, array: Array, node_id: str, check: Callable[[], None]) -> Shard:
        """Puts packed bytes on that node, and waits until they are there. Raises `WorkerLost`.

        It calls `check` while it waits, which ends the wait by raising.
        """

    def submit(
        self, tile: Tile, buffers: Sequence[Shard | Array], node_id: str, owner: object, target: Array | None
    ) -> Future[TileDone]:
        """Queues a tile for that node's first free worker. Owners take turns.

        A worker in this process writes straight into `target`, if there is one, and answers with it. The
        future fails with `WorkerLost`, `ShardLost` or the engine's error. Its callbacks must be brief.
        """

    def submit_piece(self, piece: "Piece", seconds: float, node_id: str, owner: object) -> Future[PieceDone]:
        """Queues a piece of a streamed product, which should take about so long, as `submit` does a tile.

        It is not called for a node whose engine lies in this process.
        """
