"""The worker process of one GPU. Its shards lie in the card's memory, so they end with it."""

import os
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul_service._ray.actor import Description, TileWorker
from tilemul_workers import GPU_FEATURES, DeviceError, DeviceFull


class GpuWorker(TileWorker):
    """A GPU's actor. A fault leaves its CUDA context unusable, so it then ends at its next chore."""

    _has_failed = False

    def open(self, index: int, cache_bytes: int | None) -> Description | str:
        """Opens the GPU, in place of `describe`. A string says why it cannot be used."""
        from tilemul_workers import open_gpu

        try:
            self._engine = self._gpu = gpu = open_gpu(index, cache_bytes)
        except DeviceError as error:
            return str(error)
        return Description(os.getpid(), GPU_FEATURES, gpu.card, gpu.cache_bytes, gpu.flight_bytes)

    def run(self, *arguments: Any) -> Any:
        try:
            return super().run(*arguments)
        except DeviceError as error:
            self._has_failed |= not isinstance(error, DeviceFull)
            raise

    def keep(self, key: int, packed: Array) -> None:
        self._kept[key] = self._gpu.hold(packed)

    def forget(self, keys: list[int]) -> None:
        if self._has_failed:
            os._exit(1)
        super().forget(keys)
