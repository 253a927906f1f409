"""Copies between the host and a GPU. Each way has its own stream and two pinned buffers, so that the host
fills or empties one while the other travels, and kernels run meanwhile."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.forms import copy_rows
from tilemul_workers._engine.rounding import round_up

if TYPE_CHECKING:
    from tilemul_workers._cuda.driver import Driver, Handle

_ALIGNMENT = 64


class _Buffer:
    """Pinned bytes, and the event after which the GPU is done with them."""

    def __init__(self, driver: "Driver") -> None:
        self._driver, self.done = driver, driver.event()
        self.bytes, self.address = np.empty(0, np.uint8), 0

    def claim(self, nbytes: int) -> None:
        """Waits until the buffer is free, and grows it to at least this size."""
        self._driver.wait(self.done)
        if nbytes > len(self.bytes):
            self.release()
            self.bytes = self._driver.pin(1 << max(16, (nbytes - 1).bit_length()))
            self.address = self.bytes.ctypes.data

    def release(self) -> None:
        if len(self.bytes):
            self._driver.unpin(self.bytes)
            self.bytes = np.empty(0, np.uint8)


class _Lane:
    def __init__(self, driver: "Driver") -> None:
        self._driver, self.stream, self._event = driver, driver.stream(), driver.event()
        self._buffers = [_Buffer(driver), _Buffer(driver)]

    def _next_buffer(self, nbytes: int) -> _Buffer:
        self._buffers.reverse()
        self._buffers[0].claim(nbytes)
        return self._buffers[0]

    def release(self) -> None:
        """Frees the pinned buffers. The stream must be drained first."""
        for buffer in self._buffers:
            buffer.release()


class Uploads(_Lane):
    """Copies to the GPU. Small arrays share a buffer, and large ones go in parts of `part_bytes`."""

    def __init__(self, driver: "Driver", part_bytes: int) -> None:
        super().__init__(driver)
        self._part_bytes, self._used, self._is_followed = part_bytes, 0, True

    def send(self, array: Array, address: int) -> None:
        """Queues a vector or a matrix, to arrive row-major. The array may change as soon as this returns."""
        if not array.size:
            return
        each, row_bytes = array.shape[0], array.itemsize * math.prod(array.shape[1:])
        each = max(1, min(each, self._part_bytes // row_bytes))
        for start in range(0, len(array), each):
            part, buffer = array[start : start + each], self._buffers[0]
            if self._used + part.nbytes > len(buffer.bytes):
                self._driver.record(self.stream, buffer.done)
                self._used = 0
                buffer = self._next_buffer(part.nbytes)
            staged = np.ndarray(part.shape, part.dtype, buffer.bytes, self._used)
            if part.ndim == 2:
                copy_rows(part, staged)
            else:
                staged[...] = part
            self._driver.upload(
                self.stream, address + start * row_bytes, buffer.address + self._used, part.nbytes
            )
            self._used, self._is_followed = self._used + round_up(part.nbytes, _ALIGNMENT), False

    def come_before(self, stream: "Handle") -> None:
        """Makes later work on that stream wait for all that was sent."""
        if not self._is_followed:
            self._driver.record(self.stream, self._event)
            self._driver.follow(stream, self._event)
            self._is_followed = True


class Downloads(_Lane):
    def fetch(self, after: "Handle", *parts: tuple[int, int]) -> Callable[[], list[Array]]:
        """Queues runs of bytes, each an address and a size, behind the work on the stream `after`.

        The function waits for them. They last until the second `fetch` after this one.
        """
        driver, views, used = self._driver, [], 0
        buffer = self._next_buffer(sum(round_up(nbytes, _ALIGNMENT) for _, nbytes in parts))
        driver.record(after, self._event)
        driver.follow(self.stream, self._event)
        for address, nbytes in parts:
            if nbytes:
                driver.download(self.stream, buffer.address + used, address, nbytes)
            views.append(buffer.bytes[used : used + nbytes])
            used += round_up(nbytes, _ALIGNMENT)
        driver.record(self.stream, buffer.done)

        def arrived() -> list[Array]:
            driver.wait(buffer.done)
            return views

        return arrived
