"""The worker process's side of a Ray call. The service wraps `TileWorker` in `ray.remote`.

A worker keeps its view of a cached shard, and later calls name that shard by key: resolving each of a tile's
object references would cost about as much as the call itself.
"""

import os
import pickle
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_service._ray.shared_memory import require_room
from tilemul_workers import FEATURES, Card, Engine, HugePages, reuse_freed_memory

if TYPE_CHECKING:
    from tilemul_workers import GpuEngine, PieceRunner

Stored = tuple[Array, ...]
"""An object in Ray's store: the array, then perhaps padding."""


Cargo = tuple[bytes, list[Array | None]]
"""A pickled tile and its buffers, with None for each that is a shard."""


class Description(NamedTuple):
    """What a worker says of itself once it is ready. Only a GPU's worker has the last three."""

    pid: int
    features: frozenset[str]
    card: Card | None = None
    cache_bytes: int = 0
    flight_bytes: int = 0


class TileWorker:
    """The actor: an engine, and the views of shards that it keeps."""

    def __init__(self, threads: int, inline_bytes: int) -> None:
        reuse_freed_memory()
        self._engine: Engine | GpuEngine = Engine(threads)
        self._inline_bytes = inline_bytes
        self._threads = threads
        self._pieces: PieceRunner | None = None
        self._pages = HugePages()
        self._kept: dict[int | None, Array] = {}

    def describe(self) -> Description:
        return Description(os.getpid(), FEATURES)

    def run(
        self, cargo: Cargo, keys: Sequence[int | None], *shards: Stored | None
    ) -> tuple[dict[str, Array], float, float]:
        """Runs a tile. Returns its arrays, and when it started and stopped.

        A shard that has a key is kept under it, and is None in later calls.
        """
        start, (pickled_tile, loose), views = time.time(), cargo, map(self._view, keys, shards)
        buffers = [next(views) if array is None else array for array in loose]
        arrays = self._engine.run(pickle.loads(pickled_tile), buffers)
        nbytes = sum(array.nbytes for array in arrays.values())
        if nbytes > self._inline_bytes // 2:  # with its wrapping, it may well go through the store
            require_room(nbytes)
        return arrays, start, time.time()

    def run_piece(self, pickled_piece: bytes) -> bytes:
        """Reads, multiplies and writes a piece of a streamed product. Returns its steps' answers, pickled."""
        from tilemul_workers import PieceRunner  # most workers never need the planner

        self._pieces = self._pieces or PieceRunner(self._threads)
        answers = pickle.dumps(self._pieces.run(pickle.loads(pickled_piece)), pickle.HIGHEST_PROTOCOL)
        if len(answers) > self._inline_bytes // 2:
            require_room(len(answers))
        return answers

    def _view(self, key: int | None, shard: Stored | None) -> Array:
        view = self._kept[key] if shard is None else self._pages.view(shard[0])
        if key is not None:
            self._kept[key] = view
        return view

    def store(self, array: Array) -> tuple[None, Stored]:
        """Returns a receipt, and a copy that stays in this node's store and outlives this process.

        Only a call's result can belong to the caller. Ray would send a small one back, hence the padding.
        """
        require_room(array.nbytes)
        return None, (array, np.zeros(max(0, self._inline_bytes - array.nbytes), np.uint8))

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self._kept.pop(key, None)
