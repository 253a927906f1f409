"""The service's side of each call to a worker: what is sent, and what its reply means."""

import logging
import pickle
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ray.exceptions import ObjectLostError, RayError, RayTaskError

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import UnavailableError
from tilemul_service._ray.shared_memory import SharedMemoryFullError
from tilemul_workers import Piece, PieceDone, Shard, ShardLost, Tile, TileDone, WorkerLost

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Generous on purpose: estimates are rough, machines are shared, and a false alarm costs a worker.
_SLOWDOWN_ALLOWED = 20
_SLOWEST_BYTES_PER_SECOND = 10e6
_STORAGE_SECONDS = 120  # for a request to an object store to be retried, and then to fail by itself


@dataclass(eq=False)
class Worker:
    """One actor, as the dispatcher sees it."""

    name: str
    node_id: str
    actor: Any
    pid: int
    threads: int
    kernels: list[str]
    device: str
    calls: "list[Call[Any]]" = field(default_factory=list)
    """In flight, oldest first. A worker runs them in this order."""
    since: float = 0
    """When it turned to its oldest call, or fell idle."""
    kept: set[int] = field(default_factory=set)
    """The keys of the views that it is known to keep."""
    loss: str | None = None
    """What became of it, once it has been given up."""


class Call(Generic[Result]):
    """One call to any worker of a node, and the future of its result."""

    def __init__(self, node_id: str, owner: object, seconds: float = 0) -> None:
        self.future: Future[Result] = Future()
        self.node_id = node_id
        self.owner = owner
        self.seconds = seconds
        """The longest that a healthy worker may take, less the fixed allowance for any call."""
        self.shards: Sequence[Shard] = ()
        self.cargo: Any = None
        """What it carries. Large cargo is put in the store before the call is queued, so no send waits."""
        self.cargo_bytes = 0

    def send(self, worker: Worker) -> Any:
        """Starts the call, and returns the reference of its reply."""
        raise NotImplementedError

    def result(self, worker: Worker, reply: Any) -> Result:
        raise NotImplementedError

    def failure(self, error: BaseException) -> BaseException:
        """Translates Ray's errors into ours. The engine's own come through as they are."""
        cause: BaseException = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, ObjectLostError):
            for shard in self.shards:
                shard.lost |= shard.reference.hex() == cause.object_ref_hex
        if isinstance(cause, RayError):
            return self.lost_shard() or WorkerLost(f"Ray could not finish a call ({type(cause).__name__})")
        return refusal(cause, self.node_id) if isinstance(cause, SharedMemoryFullError) else cause

    def lost_shard(self) -> ShardLost | None:
        return next(
            (
                ShardLost(f"a shard on node {shard.node_id[:8]} is gone")
                for shard in self.shards
                if shard.lost
            ),
            None,
        )


def refusal(full: SharedMemoryFullError, node_id: str) -> UnavailableError:
    """Logs that a node's shared memory is full, and gives the error for the client."""
    _log.error("on node %s, %s", node_id[:8], full)
    return UnavailableError(f"on node {node_id[:8]}, {full}")


class RunTile(Call[TileDone]):
    """Runs one tile. `lend` makes a result that lies in the store safe to hand on."""

    def __init__(
        self,
        tile: Tile,
        buffers: Sequence[Shard | Array],
        node_id: str,
        owner: object,
        lend: Callable[[Array], Array],
    ) -> None:
        super().__init__(node_id, owner)
        self.shards = [buffer for buffer in buffers if isinstance(buffer, Shard)]
        pickled_tile = pickle.dumps(tile, pickle.HIGHEST_PROTOCOL)
        loose = [None if isinstance(buffer, Shard) else buffer for buffer in buffers]
        self.cargo = pickled_tile, loose
        self.cargo_bytes = len(pickled_tile) + sum(array.nbytes for array in loose if array is not None)
        moving_bytes = self.cargo_bytes + sum(
            shard.nbytes for shard in self.shards if shard.node_id != node_id
        )
        self.seconds = tile.expected_seconds * _SLOWDOWN_ALLOWED + moving_bytes / _SLOWEST_BYTES_PER_SECOND
        self._lend = lend

    def send(self, worker: Worker) -> Any:
        self._keys = [shard.key if self._is_kept(shard, worker) else None for shard in self.shards]
        references = [None if shard.key in worker.kept else shard.reference for shard in self.shards]
        return worker.actor.run.remote(self.cargo, self._keys, *references)

    def _is_kept(self, shard: Shard, worker: Worker) -> bool:
        # A kept view delays the freeing of its shard. One of another node's shard would also pin a
        # replica that no budget counts.
        return shard.key in worker.kept or (shard.cached and shard.node_id == self.node_id)

    def result(self, worker: Worker, reply: Any) -> TileDone:
        worker.kept.update(key for key in self._keys if key is not None)
        arrays, start, stop = reply
        return TileDone({name: self._lend(array) for name, array in arrays.items()}, worker.name, start, stop)


class RunPiece(Call[PieceDone]):
    """Has a worker read, multiply and write a piece of a streamed product."""

    def __init__(self, piece: Piece, seconds: float, node_id: str, owner: object) -> None:
        cargo = pickle.dumps(piece, pickle.HIGHEST_PROTOCOL)
        super().__init__(
            node_id,
            owner,
            seconds * _SLOWDOWN_ALLOWED + _STORAGE_SECONDS + len(cargo) / _SLOWEST_BYTES_PER_SECOND,
        )
        self.cargo, self.cargo_bytes = cargo, len(cargo)

    def send(self, worker: Worker) -> Any:
        return worker.actor.run_piece.remote(self.cargo)

    def result(self, worker: Worker, reply: Any) -> PieceDone:
        return PieceDone(pickle.loads(reply), worker.name)


class StoreArray(Call[Shard]):
    """Has a worker copy an array into its node's store."""

    def __init__(self, array: Array, node_id: str) -> None:
        super().__init__(node_id, StoreArray, array.nbytes / _SLOWEST_BYTES_PER_SECOND)
        self.cargo, self.cargo_bytes = array, array.nbytes

    def send(self, worker: Worker) -> Any:
        receipt, self._reference = worker.actor.store.options(num_returns=2).remote(self.cargo)
        return receipt

    def result(self, worker: Worker, reply: Any) -> Shard:
        return Shard(worker.node_id, self.cargo_bytes, None, self._reference)


class KeepOnGpu(Call[Shard]):
    """Has a GPU's worker copy an array to its card, where tiles find it by the shard's key."""

    def __init__(self, array: Array, shard: Shard) -> None:
        super().__init__(shard.node_id, StoreArray, array.nbytes / _SLOWEST_BYTES_PER_SECOND)
        self.cargo, self.cargo_bytes, self._shard = array, array.nbytes, shard

    def send(self, worker: Worker) -> Any:
        self._shard.reference = worker.actor.keep.remote(self._shard.key, self.cargo)  # only a receipt
        return self._shard.reference

    def result(self, worker: Worker, reply: Any) -> Shard:
        worker.kept.add(self._shard.key)
        return self._shard


class Forget(Call[None]):
    """Has a worker drop its views of freed shards. With no keys, it only shows that the worker answers."""

    def __init__(self, keys: list[int], node_id: str) -> None:
        super().__init__(node_id, Forget)
        self._keys = keys

    def send(self, worker: Worker) -> Any:
        worker.kept.difference_update(self._keys)
        return worker.actor.forget.remote(self._keys)

    def result(self, worker: Worker, reply: Any) -> None:
        return None
