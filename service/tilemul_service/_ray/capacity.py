"""What a node offers: workers, threads, and the split of its object store.

    |<-------------------------- store -------------------------->|
    |<--------- cache --------->|<- flight ->|       slack        |
    0                                       68%

Ray never evicts an object that is still referenced, and its allocator fragments, so the slack is never
promised to anyone. The store's pages are only taken when first written: an idle store costs nothing.
"""

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import TYPE_CHECKING

from tilemul_service._ray.errors import StartError
from tilemul_workers import usable_cores, usable_memory_bytes

if TYPE_CHECKING:  # The keeper imports this module too, and starts sooner without Pydantic.
    from tilemul_service._settings import NodeSettings

GPU_MARK = "/"
"""The id of a GPU's node is that of its machine's node, this mark, and its worker's name."""

_MIB = 1 << 20
_PROMISED_SHARE = 0.68
_DEFAULT_SHARE_OF_MEMORY = 0.4
_MIN_STORE_BYTES = 128 * _MIB
_MAX_FLIGHT_BYTES = 1024 * _MIB
_MACOS_STORE_BYTES = 2048 * _MIB
# Threads of one worker share their packed blocks, but a crash or a slow tile stalls them all.
_MAX_DEFAULT_THREADS = 8


@dataclass(frozen=True)
class Capacity:
    workers: int
    threads: int
    store_bytes: int
    cache_bytes: int
    flight_bytes: int
    gpus: int = 0
    gpu_cache_bytes: int | None = None

    def __str__(self) -> str:
        return (
            f"{self.workers} x {self.threads} worker threads, and {self.cache_bytes // _MIB:,} MiB of cache "
            f"in an object store of {self.store_bytes // _MIB:,} MiB"
        ) + f"; GPUs: {self.gpus}" * bool(self.gpus)

    def labels(self) -> dict[str, str]:
        """The Ray node labels by which the service learns of this capacity."""
        return {_label(name): str(value) for name, value in asdict(self).items() if value is not None}


_REQUIRED = {field.name for field in fields(Capacity) if field.default is MISSING}


def of_this_machine(settings: "NodeSettings") -> Capacity:
    memory_bytes, shared_bytes = usable_memory_bytes(), _shared_memory_bytes()
    # With next to no shared memory, as in a default container, Ray maps a file instead and warns.
    room_bytes = min(memory_bytes, shared_bytes) if shared_bytes >= _MIN_STORE_BYTES else memory_bytes
    default_bytes = int(min(memory_bytes * _DEFAULT_SHARE_OF_MEMORY, room_bytes * 0.9))
    if shared_bytes < _MIN_STORE_BYTES:
        default_bytes = min(default_bytes, 2048 * _MIB)
    store_bytes = settings.object_store_bytes or max(default_bytes, _MIN_STORE_BYTES)
    if settings.object_store_bytes is None and settings.cache_bytes is not None:
        store_bytes = int((settings.cache_bytes + _flight_bytes(store_bytes)) / _PROMISED_SHARE) + _MIB
    if store_bytes > room_bytes:
        raise StartError(
            f"the object store needs {store_bytes // _MIB} MiB, but memory and /dev/shm have room for "
            f"{room_bytes // _MIB} MiB: lower --cache-bytes or --object-store-bytes, or raise shm_size"
        )
    if store_bytes < _MIN_STORE_BYTES:
        raise StartError(f"--object-store-bytes must be at least {_MIN_STORE_BYTES // _MIB} MiB")
    offer = divide(usable_cores(), store_bytes, settings.workers, settings.threads, settings.cache_bytes)
    gpu_cache_bytes = None if settings.gpu_cache_bytes is None else int(settings.gpu_cache_bytes)
    return replace(offer, gpus=settings.gpus, gpu_cache_bytes=gpu_cache_bytes)


def is_tilemul_node(labels: Mapping[str, str]) -> bool:
    """True if Tilemul started the node with these labels, rather than `ray start`."""
    return all(_label(name) in labels for name in _REQUIRED)


def of_ray_node(labels: Mapping[str, str], resources: Mapping[str, float]) -> Capacity | None:
    """Reads a node's capacity from its labels, or else from its resources. None if it offers no worker."""
    told = {
        field.name: int(value)
        for field in fields(Capacity)
        if (value := labels.get(_label(field.name), "")).isdecimal()
    }
    if told.keys() >= _REQUIRED:
        return Capacity(**told)
    cores = int(resources.get("CPU", 0))
    if cores == 0 or told.get("workers") == 0:
        return None
    offer = divide(cores, int(resources["object_store_memory"]), told.get("workers"), told.get("threads"))
    return replace(offer, gpus=told.get("gpus", 0), gpu_cache_bytes=told.get("gpu_cache_bytes"))


def divide(
    cores: int,
    store_bytes: int,
    workers: int | None = None,
    threads: int | None = None,
    cache_bytes: int | None = None,
) -> Capacity:
    """Fill in what was left open: two workers or more where cores allow, and no more threads than cores."""
    if workers is None and threads is None:
        fewest = min(cores, max(2, -(-cores // _MAX_DEFAULT_THREADS)))
        workers = min(range(fewest, 2 * fewest + 1), key=lambda count: cores % count)
    workers = workers or max(1, cores // (threads or 1))
    threads = threads or max(1, cores // workers)

    promised_bytes = int(store_bytes * _PROMISED_SHARE)
    if cache_bytes is None:
        cache_bytes = promised_bytes - _flight_bytes(store_bytes)
    flight_bytes = min(promised_bytes - cache_bytes, _MAX_FLIGHT_BYTES)
    if flight_bytes < _flight_bytes(_MIN_STORE_BYTES):
        raise StartError(
            f"a cache of {cache_bytes // _MIB} MiB leaves no room for work in an object store of "
            f"{store_bytes // _MIB} MiB: keep --cache-bytes under half of --object-store-bytes"
        )
    return Capacity(workers, threads, int(store_bytes), int(cache_bytes), flight_bytes)


def _flight_bytes(store_bytes: int) -> int:
    return min(int(store_bytes * _PROMISED_SHARE) * 2 // 5, _MAX_FLIGHT_BYTES)


def _shared_memory_bytes() -> int:
    if sys.platform == "darwin":
        return _MACOS_STORE_BYTES
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def _label(name: str) -> str:
    return f"tilemul/{name.replace('_', '-')}"
