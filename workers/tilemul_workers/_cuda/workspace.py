"""What one tile at a time may use of a GPU: its kernels, its streams, and scratch memory by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilemul._contract.dtypes import Array
from tilemul_workers._cuda.arguments import ArgumentList
from tilemul_workers._cuda.copies import Downloads, Uploads
from tilemul_workers._engine.gpu_shapes import THREADS
from tilemul_workers._generator.cuda import ENTRIES

if TYPE_CHECKING:
    from tilemul_workers._cuda.driver import Driver

KEPT_PIECES = 12
"""Between tiles, scratch memory is kept up to so many times `piece_bytes`."""


class Workspace:
    """A GPU's kernels, streams and scratch. Tiles go in pieces whose arrays are about `piece_bytes`."""

    def __init__(self, driver: "Driver", code: bytes, piece_bytes: int) -> None:
        self.piece_bytes, self.multiprocessors = piece_bytes, driver.card.multiprocessors
        self._driver, self._stream, self._arguments = driver, driver.stream(), ArgumentList()
        module = driver.load(code)
        self._functions = {
            name: (driver.function(module, f"{name}_entry", entry.shared_bytes), entry.shared_bytes)
            for name, entry in ENTRIES.items()
        }
        self._resident_blocks = {
            name: driver.blocks_at_once(function, THREADS, shared_bytes) * self.multiprocessors
            for name, (function, shared_bytes) in self._functions.items()
        }
        self._uploads, self._downloads = Uploads(driver, piece_bytes // 16), Downloads(driver)
        self._scratch: dict[str, tuple[int, int]] = {}  # addresses and sizes
        self._lasting: dict[str, Array] = {}

    def scratch(self, name: str, nbytes: int) -> int:
        """The address of at least so many bytes. They keep their contents unless the name asks for more."""
        address, size = self._scratch.get(name, (0, -1))
        if nbytes > size:
            self._release(name)
            address = self._driver.allocate(max(nbytes, 1))
            self._scratch[name] = address, nbytes
        return address

    def zeros(self, name: str, nbytes: int) -> int:
        self._driver.zero(self._stream, address := self.scratch(name, nbytes), nbytes)
        return address

    def send(self, array: Array, address: int) -> None:
        """Queues an upload. It does not wait for kernels, so none of this tile may have used those bytes."""
        self._uploads.send(array, address)

    def copy(self, name: str, array: Array) -> int:
        """Uploads an array to scratch, once for each name in a tile, and returns its address."""
        self.send(array, address := self.scratch(name, array.nbytes))
        return address

    def lasting_copy(self, name: str, array: Array) -> int:
        """Copies an array that never changes, unless it is the last one that was sent under this name."""
        last = self._lasting.pop(name, None)  # which has kept its address from being reused
        is_there = last is array or (
            last is not None and last.__array_interface__ == array.__array_interface__
        )
        address = self._scratch[name][0] if is_there else self.copy(name, array)
        self._lasting[name] = array
        return address

    def launch(self, name: str, arguments: Any, blocks: int, rows_of_blocks: int = 1) -> None:
        function, shared_bytes = self._functions[name]
        self._uploads.come_before(self._stream)
        grid = blocks, rows_of_blocks
        self._driver.launch(
            self._stream, function, grid, THREADS, shared_bytes, self._arguments.of(arguments)
        )

    def resident_blocks(self, name: str, wanted: int) -> int:
        """The number of blocks to launch of a kernel whose blocks share out the work among themselves."""
        return min(wanted, self._resident_blocks[name])

    def fetch(self, *parts: tuple[int, int]) -> Callable[[], list[Array]]:
        """Queues a download (see `Downloads.fetch`) behind all the kernels so far."""
        return self._downloads.fetch(self._stream, *parts)

    def drain(self) -> None:
        for stream in (self._uploads.stream, self._stream, self._downloads.stream):
            self._driver.drain(stream)

    def trim(self) -> None:
        if sum(size for _, size in self._scratch.values()) > KEPT_PIECES * self.piece_bytes:
            self.release()

    def release(self) -> None:
        """Frees all the memory. The workspace can still be used."""
        self.drain()
        for name in list(self._scratch):
            self._release(name)
        self._uploads.release()
        self._downloads.release()

    def _release(self, name: str) -> None:
        if name in self._scratch:
            self.drain()
            self._lasting.pop(name, None)
            self._driver.free(self._scratch.pop(name)[0])
