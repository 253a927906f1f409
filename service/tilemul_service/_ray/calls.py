"""The service's side of each call to a worker: what is sent, and what its reply means."""

import pickle
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ray.exceptions import ObjectLostError, RayError, RayTaskError

from tilemul._contract.dtypes import Array
from tilemul_service._ray.actor import Attached, Kept
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._running.backend import Shard, ShardLost, TileDone, WorkerLost

Result = TypeVar("Result")

# Generous on purpose: estimates are rough, machines are shared, and a false alarm costs a worker.
_SLOWDOWN_ALLOWED = 20
_SLOWEST_BYTES_PER_SECOND = 10e6


@dataclass(eq=False)
class Worker:
    """One actor, as the dispatcher sees it."""

    name: str
    node_id: str
    actor: Any
    pid: int
    threads: int
    features: frozenset[str]
    calls: "list[Call[Any]]" = field(default_factory=list)
    """In flight, oldest first. A worker runs them in this order."""
    since: float = 0
    """When it turned to its oldest call, or fell idle."""
    kept: set[int] = field(default_factory=set)
    """The keys of the views that it is known to keep."""
    loss: str | None = None
    """What became of it, once it has been given up."""


class Call(Generic[Result]):
    def __init__(self, node_ids: Collection[str], owner: object, seconds: float = 0) -> None:
        self.future: Future[Result] = Future()
        self.node_ids = frozenset(node_ids)
        self.owner = owner
        self.seconds = seconds
        """The longest that a healthy worker may take, less the fixed allowance for any call."""
        self.shards: Sequence[Shard] = ()

    def send(self, worker: Worker) -> Any:
        """Start the call, and give the reference of its reply."""
        raise NotImplementedError

    def result(self, worker: Worker, reply: Any) -> Result:
        raise NotImplementedError

    def failure(self, error: BaseException) -> BaseException:
        """Ray's errors in our terms. The engine's own come through as they are."""
        cause: BaseException = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, ObjectLostError):
            for shard in self.shards:
                shard.lost |= shard.reference.hex() == cause.object_ref_hex
        if isinstance(cause, RayError):
            return self.lost_shard() or WorkerLost(f"Ray could not finish a call ({type(cause).__name__})")
        return cause

    def lost_shard(self) -> ShardLost | None:
        return next(
            (
                ShardLost(f"a shard on node {shard.node_id[:8]} is gone")
                for shard in self.shards
                if shard.lost
            ),
            None,
        )


class RunTile(Call[TileDone]):
    def __init__(
        self, tile: Tile, buffers: Sequence[Shard | Array], node_ids: Collection[str], owner: object
    ) -> None:
        super().__init__(node_ids, owner)
        self.shards = [buffer for buffer in buffers if isinstance(buffer, Shard)]
        self._tile, self._buffers = tile, buffers
        self._keys: list[int] = []

    def send(self, worker: Worker) -> Any:
        moving_bytes = sum(
            buffer.nbytes
            for buffer in self._buffers
            if not isinstance(buffer, Shard) or buffer.node_id != worker.node_id
        )
        self.seconds = (
            self._tile.expected_seconds * _SLOWDOWN_ALLOWED + moving_bytes / _SLOWEST_BYTES_PER_SECOND
        )
        inline: list[Array | Attached | Kept] = []
        attached = []
        self._keys = []
        for buffer in self._buffers:
            if not isinstance(buffer, Shard) and buffer.nbytes < INLINE_BYTES:
                inline.append(buffer)
            elif not isinstance(buffer, Shard):
                inline.append(Attached())
                attached.append((buffer,))
            elif buffer.key in worker.kept:
                inline.append(Kept(buffer.key))
            else:
                # A kept view delays the freeing of its shard. One of another node's shard would also pin a
                # replica that no budget counts.
                keep = buffer.cached and buffer.node_id == worker.node_id
                inline.append(Attached(buffer.key if keep else None))
                attached.append(buffer.reference)
                self._keys += [buffer.key] * keep
        return worker.actor.run.remote(pickle.dumps((self._tile, inline), pickle.HIGHEST_PROTOCOL), *attached)

    def result(self, worker: Worker, reply: Any) -> TileDone:
        worker.kept.update(self._keys)
        arrays, start, stop = pickle.loads(reply) if isinstance(reply, bytes) else reply
        return TileDone(arrays, worker.name, start, stop)


class StoreArray(Call[Shard]):
    def __init__(self, array: Array, node_id: str) -> None:
        super().__init__([node_id], StoreArray, array.nbytes / _SLOWEST_BYTES_PER_SECOND)
        self._array = array

    def send(self, worker: Worker) -> Any:
        receipt, self._reference = worker.actor.store.options(num_returns=2).remote(self._array)
        return receipt

    def result(self, worker: Worker, reply: Any) -> Shard:
        return Shard(worker.node_id, self._array.nbytes, None, self._reference)


class Forget(Call[None]):
    """With no keys, this only asks whether the worker still answers."""

    def __init__(self, keys: list[int]) -> None:
        super().__init__((), Forget)
        self._keys = keys

    def send(self, worker: Worker) -> Any:
        worker.kept.difference_update(self._keys)
        return worker.actor.forget.remote(self._keys)

    def result(self, worker: Worker, reply: Any) -> None:
        return None
