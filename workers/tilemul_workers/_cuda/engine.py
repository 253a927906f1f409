"""One GPU as an engine: it holds shards, and runs one tile at a time."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tilemul._contract.dtypes import Array
from tilemul_workers._cuda.collectors import SELECTORS, fetch_all
from tilemul_workers._cuda.copies import Uploads
from tilemul_workers._cuda.operands import Resident, WideLines
from tilemul_workers._cuda.scores import Scores
from tilemul_workers._cuda.searches import search_by_scan, search_plainly
from tilemul_workers._cuda.workspace import KEPT_PIECES, Workspace
from tilemul_workers._engine.device_errors import DeviceError, DeviceFull
from tilemul_workers._engine.schemes import SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._machine.locks import Lock
from tilemul_workers._ops.outputs import Arrays

if TYPE_CHECKING:
    from tilemul_workers._cuda.driver import Driver

_MOST_PIECE_BYTES = 128 << 20
_MOST_FLIGHT_BYTES = 4 << 30
_LEAST_FREE_BYTES = 256 << 20
_USED_SHARE = 0.9  # the driver rounds each allocation up, and kernels need some memory of their own


def _free(driver: "Driver", address: int, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must not call the driver
        with contextlib.suppress(DeviceError), driver:
            driver.free(address)


class GpuEngine:
    """Runs tiles on one GPU. The memory free at its start goes to scratch, streaming shards and the cache."""

    threads = 1

    def __init__(self, driver: "Driver", code: bytes, cache_bytes: int | None) -> None:
        self.card, self._driver = driver.card, driver
        self._running, self._holding = Lock(), Lock()
        self._is_closed = False
        with driver:
            if (free_bytes := driver.free_bytes()) < _LEAST_FREE_BYTES:
                raise DeviceError(f"only {free_bytes >> 20} MiB of its memory are free")
            piece_bytes = min(_MOST_PIECE_BYTES, free_bytes // 128)
            self.space, self._shard_uploads = (
                Workspace(driver, code, piece_bytes),
                Uploads(driver, piece_bytes // 8),
            )
        self.flight_bytes = min(_MOST_FLIGHT_BYTES, free_bytes // 8)
        room_bytes = int(free_bytes * _USED_SHARE) - self.flight_bytes - KEPT_PIECES * piece_bytes
        self.cache_bytes = room_bytes if cache_bytes is None else min(cache_bytes, room_bytes)

    def hold(self, packed: Array) -> Array:
        """Copies a shard to the GPU, beside any tile that is running. It is freed when the stand-in goes."""
        with self._turn(self._holding):
            resident = Resident.at(self._driver.allocate(packed.nbytes))
            weakref.finalize(resident, _free, self._driver, resident.address, os.getpid()).atexit = False
            try:
                self._shard_uploads.send(packed, resident.address)
            finally:
                self._driver.drain(self._shard_uploads.stream)
        return resident

    def bind(self, tile: Tile, shards: Sequence[Array]) -> "GpuJob":
        return GpuJob(self, tile, shards)

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> Arrays:
        """Runs a tile as `Engine.run` does. Each buffer may be on the host, or come from `hold`."""
        return self.bind(tile, buffers[1:]).run(tile, buffers, out)

    @contextlib.contextmanager
    def working(self) -> Iterator[Workspace]:
        """Lends the workspace to one tile."""
        with self._turn(self._running):
            try:
                yield self.space
            except DeviceFull:
                self.space.release()
                raise
            except BaseException:
                self.space.drain()  # the caller may now free the shards
                raise
            self.space.trim()

    def close(self) -> None:
        with contextlib.suppress(DeviceError), self._turn(self._running), self._holding:
            self._is_closed = True
            self.space.release()
            self._shard_uploads.release()
            self._driver.close()

    @contextlib.contextmanager
    def _turn(self, lock: Lock) -> Iterator[None]:
        with lock, self._driver:
            if self._is_closed:
                raise DeviceError("the GPU was closed")
            yield


def _outputs(scores: Scores, out: Array | None) -> Arrays:
    tile = scores.tile
    if not tile.output_kind.selects:
        arrays = fetch_all(scores, out)
    else:
        selector = SELECTORS[type(tile.output_kind)](scores, tile.output_kind)
        if SCHEMES[tile.scheme].kind == "scan" and not tile.epilogue.varies_by_column:
            search_by_scan(scores, selector)
        else:
            search_plainly(scores, selector, range(len(tile.rows)))
        arrays = selector.arrays()
    scores.check()
    return arrays


class GpuJob:
    """A tile bound on a GPU. What does not lie there is sent with each use."""

    def __init__(self, engine: GpuEngine, tile: Tile, shards: Sequence[Array]) -> None:
        self._engine = engine
        self._wide: WideLines | None = None

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> Arrays:
        with self._engine.working() as space:
            if self._wide is None or not self._wide.are_resident:
                self._wide = WideLines(space, tile, buffers[1:])
            return _outputs(Scores(space, tile, buffers[0], self._wide), out)
