"""Every call to the CUDA driver. Device memory is an address, and work is queued on streams.

All but the constructor and `release` must be called inside `with driver:`, which lends the thread the
card's context.
"""

import contextlib
import ctypes
from typing import Any, TypeAlias

import numpy as np
from cuda.bindings import driver as cuda

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.card import Card
from tilemul_workers._engine.device_errors import DeviceError, DeviceFull

Handle: TypeAlias = Any
"""Of a stream, an event, a module or a function."""

_LEAST_DRIVER = 13000  # the major version of the NVRTC whose code it must load
_SHARED_MEMORY_RATE = 1e11  # for a GPU in the host's memory, which may report no clock
_SUCCESS = cuda.CUresult.CUDA_SUCCESS


def _checked(reply: tuple[Any, ...]) -> Any:
    if reply[0] != _SUCCESS:
        kind = DeviceFull if reply[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver answered {reply[0].name}")
    return reply[-1]


def _find(index: int) -> Handle:
    try:
        version = _checked(cuda.cuDriverGetVersion())
    except (RuntimeError, OSError):
        raise DeviceError("no NVIDIA driver was found (libcuda.so.1)") from None
    if version < _LEAST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}, and "
            f"{_LEAST_DRIVER // 1000} is needed (driver 580 or later)"
        )
    _checked(cuda.cuInit(0))
    if index >= (count := _checked(cuda.cuDeviceGetCount())):
        raise DeviceError(f"the NVIDIA driver lists only {count}")
    return _checked(cuda.cuDeviceGet(index))


def _describe(device: Handle) -> Card:
    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cuda.cuDeviceGetAttribute(which, device)))

    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    multiprocessors, lanes = attribute("MULTIPROCESSOR_COUNT"), 64 if capability == 80 else 128
    float32_per_second = 2e3 * attribute("CLOCK_RATE") * multiprocessors * lanes  # clocks are in kHz
    return Card(
        _checked(cuda.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(errors="replace").strip(),
        capability,
        multiprocessors,
        int(_checked(cuda.cuDeviceTotalMem(device))),
        2e3 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        or _SHARED_MEMORY_RATE,
        float32_per_second,
        float32_per_second / attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"),
    )


class Driver:
    """One card, through its primary context, which it shares with any PyTorch in the process."""

    def __init__(self, index: int) -> None:
        self._device = _find(index)
        self.card = _describe(self._device)
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(self._device))
        self._made = contextlib.ExitStack()

    def __enter__(self) -> None:
        _checked(cuda.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cuda.cuCtxPopCurrent()

    def close(self) -> None:
        """Destroys this driver's modules, streams and events. The context stays: shards may outlive this."""
        self._made.close()

    def release(self) -> None:
        """Gives up the context of a card that holds no shard. It takes hundreds of MiB there."""
        with contextlib.suppress(DeviceError), self:
            self.close()
        cuda.cuDevicePrimaryCtxRelease(self._device)

    def free_bytes(self) -> int:
        return int(_checked(cuda.cuMemGetInfo()[:2]))

    def allocate(self, nbytes: int) -> int:
        return int(_checked(cuda.cuMemAlloc(nbytes)))

    def free(self, address: int) -> None:
        """Frees memory that no queued work uses. Like `unpin`, it cannot fail: a broken context frees all."""
        cuda.cuMemFree(address)

    def pin(self, nbytes: int) -> Array:
        """Page-locked bytes of the host, the only kind that a copy can use while kernels run."""
        address = int(_checked(cuda.cuMemHostAlloc(nbytes, 0)))
        return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))

    def unpin(self, pinned: Array) -> None:
        cuda.cuMemFreeHost(pinned.ctypes.data)

    def load(self, code: bytes) -> Handle:
        module = _checked(cuda.cuModuleLoadData(code))
        self._made.callback(cuda.cuModuleUnload, module)
        return module

    def function(self, module: Handle, name: str, shared_bytes: int) -> Handle:
        function = _checked(cuda.cuModuleGetFunction(module, name.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    def blocks_at_once(self, function: Handle, threads: int, shared_bytes: int) -> int:
        """How many of a kernel's blocks one multiprocessor holds."""
        return int(
            _checked(cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes))
        )

    def stream(self) -> Handle:
        stream = _checked(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._made.callback(cuda.cuStreamDestroy, stream)
        return stream

    def event(self) -> Handle:
        event = _checked(cuda.cuEventCreate(int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        self._made.callback(cuda.cuEventDestroy, event)
        return event

    def upload(self, stream: Handle, address: int, pinned_address: int, nbytes: int) -> None:
        _checked(cuda.cuMemcpyHtoDAsync(address, pinned_address, nbytes, stream))

    def download(self, stream: Handle, pinned_address: int, address: int, nbytes: int) -> None:
        _checked(cuda.cuMemcpyDtoHAsync(pinned_address, address, nbytes, stream))

    def zero(self, stream: Handle, address: int, nbytes: int) -> None:
        _checked(cuda.cuMemsetD8Async(address, 0, nbytes, stream))

    def launch(
        self,
        stream: Handle,
        function: Handle,
        grid: tuple[int, int],
        threads: int,
        shared: int,
        arguments: int,
    ) -> None:
        """Queues a kernel. `arguments` points to a list of their addresses; they are copied at once."""
        _checked(cuda.cuLaunchKernel(function, *grid, 1, threads, 1, 1, shared, stream, arguments, 0))

    def record(self, stream: Handle, event: Handle) -> None:
        _checked(cuda.cuEventRecord(event, stream))

    def follow(self, stream: Handle, event: Handle) -> None:
        """Makes later work on the stream wait for the event, as it was last recorded."""
        _checked(cuda.cuStreamWaitEvent(stream, event, 0))

    def wait(self, event: Handle) -> None:
        _checked(cuda.cuEventSynchronize(event))

    def drain(self, stream: Handle) -> None:
        _checked(cuda.cuStreamSynchronize(stream))
