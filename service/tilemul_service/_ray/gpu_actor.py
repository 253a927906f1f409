"""The worker process of one GPU. Its shards lie in the card's memory, so they end with it."""

import os
from typing import Any, NamedTuple

from tilemul._contract.dtypes import Array
from tilemul_service._ray.actor import TileWorker
from tilemul_workers import Card, DeviceError, DeviceFull


class OpenedGpu(NamedTuple):
    pid: int
    card: Card
    cache_bytes: int
    flight_bytes: int


class GpuWorker(TileWorker):
    """A fault leaves a CUDA context unusable. So the worker reports it, and ends at its next chore."""

    _has_failed = False

    def open(self, index: int, cache_bytes: int | None) -> OpenedGpu | str:
        """The first call. Text says why the GPU cannot be used."""
        from tilemul_workers import open_gpu

        try:
            self._engine = self._gpu = gpu = open_gpu(index, cache_bytes)
        except DeviceError as error:
            return str(error)
        return OpenedGpu(os.getpid(), gpu.card, gpu.cache_bytes, gpu.flight_bytes)

    def run(self, message: bytes, *attached: Any) -> Any:
        try:
            return super().run(message, *attached)
        except DeviceError as error:
            self._has_failed |= not isinstance(error, DeviceFull)
            raise

    def keep(self, key: int, packed: Array) -> None:
        self._kept[key] = self._gpu.hold(packed)

    def forget(self, keys: list[int]) -> None:
        if self._has_failed:
            os._exit(1)
        super().forget(keys)
