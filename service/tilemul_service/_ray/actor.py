"""The worker process's side of a Ray call. The service wraps `TileWorker` in `ray.remote`.

Two things make a short call cheap. Small values travel as pickled bytes, which Ray passes on untouched, at
less than the price of its own serializer. And resolving an object reference costs about as much as the call
itself, so a worker keeps its view of a shard when asked to, and later calls name the shard by key.
"""

import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_service._ray.shared_memory import require_room
from tilemul_workers import FEATURES, Engine, HugePages, reuse_freed_memory

if TYPE_CHECKING:
    from tilemul_workers import GpuEngine

Stored = tuple[Array, ...]
"""An object in Ray's store: the array, then perhaps padding."""


@dataclass(frozen=True, slots=True)
class Attached:
    """A shard that comes as a further argument of the call. With a key, the worker keeps its view."""

    key: int | None = None


Place = Attached | int
"""A number is the key of a shard that an earlier call left here."""


class TileWorker:
    """The actor: an engine, and the views of shards that it keeps."""

    def __init__(self, threads: int, inline_bytes: int) -> None:
        reuse_freed_memory()
        self._engine: Engine | GpuEngine = Engine(threads)
        self._inline_bytes = inline_bytes
        self._pages = HugePages()
        self._kept: dict[int, Array] = {}

    def describe(self) -> tuple[int, frozenset[str]]:
        return os.getpid(), FEATURES

    def run(self, message: bytes, *attached: Any) -> bytes | tuple[dict[str, Array], float, float]:
        """The tile's arrays, and when it started and stopped: pickled if they are small.

        The message holds the cargo, and where to find each shard. Cargo too large for it is attached first.
        """
        start, arrivals = time.time(), iter(attached)
        cargo, places = pickle.loads(message)
        pickled_tile, loose = cargo or next(arrivals)
        shards = iter(places)
        buffers = [self._shard(next(shards), arrivals) if array is None else array for array in loose]
        arrays = self._engine.run(pickle.loads(pickled_tile), buffers)
        reply = arrays, start, time.time()
        nbytes = sum(array.nbytes for array in arrays.values())
        if nbytes > self._inline_bytes // 2:  # with its wrapping, it may well go through the store
            require_room(nbytes)
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL) if nbytes < self._inline_bytes else reply

    def _shard(self, place: Place, arrivals: Iterator[Stored]) -> Array:
        if isinstance(place, int):
            return self._kept[place]
        view = self._pages.view(next(arrivals)[0])
        if place.key is not None:
            self._kept[place.key] = view
        return view

    def store(self, array: Array) -> tuple[None, Stored]:
        """A receipt, and a copy that stays in this node's store and outlives this process.

        Only a call's result can belong to the caller. Ray would send a small one back, hence the padding.
        """
        require_room(array.nbytes)
        return None, (array, np.zeros(max(0, self._inline_bytes - array.nbytes), np.uint8))

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self._kept.pop(key, None)
