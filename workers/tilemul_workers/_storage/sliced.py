"""Other libraries' arrays, such as those of Zarr, HDF5 and Dask: read by slices."""

import os
import sys
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import BadFileError, Error, InvalidRequestError
from tilemul._contract.locations import Location
from tilemul_workers._operands.source import Reader
from tilemul_workers._storage.folder_place import FolderPlace
from tilemul_workers._storage.place import version_of


def is_zarr(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("zarr"), "Array", ())) and hasattr(array, "store_path")


def folder_of(array: Any) -> str | None:
    """The folder of a Zarr array that lies in one."""
    if is_zarr(array) and isinstance(array.store, sys.modules["zarr"].storage.LocalStore):
        return os.path.realpath(str(array.store.root / array.path))
    return None


def chunks_of(array: Any) -> tuple[int, ...] | None:
    """Dask lists the length of each chunk along an axis, and the others give one."""
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple) or len(chunks) != len(array.shape):
        return None
    return tuple(int(np.max(lengths, initial=1)) for lengths in chunks)


class SlicedReader(Reader):
    def __init__(self, array: Any, name: str) -> None:
        self.array, self._folder = array, folder_of(array)
        self.name = f"the Zarr array at {self._folder!r}" if self._folder else f"the operand {name}"
        self.shape, self.dtype = array.shape, supported_dtype(array.dtype, f"the type of {name}")
        self.chunks = chunks_of(array) or (1, 1)  # type: ignore[assignment]
        self.is_sequential = not is_zarr(array)
        self.version = self.current_version()

    def current_version(self) -> str:
        if self._folder is None:
            return str(self.array.shape)
        return version_of(
            FolderPlace(Location(self._folder, "file", tuple(self._folder.split("/")[1:]))).entries()
        )

    def read_into(self, out: Array, rows: slice, columns: slice) -> None:
        try:
            if is_zarr(self.array):
                from tilemul_workers._storage.zarr_format import read_into

                return read_into(self.array, out, (rows, columns))
            values = np.asanyarray(self.array[rows, columns])
        except (Error, MemoryError):
            raise
        except Exception as error:
            where = f"[{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]"
            raise BadFileError(f"cannot read {where} of {self.name}: {str(error)[:200]!r}") from error
        if np.ma.is_masked(values):
            raise InvalidRequestError(f"{self.name} has masked values; choose what they count as")
        if values.shape != out.shape or not np.can_cast(values.dtype, out.dtype):
            raise InvalidRequestError(
                f"a slice of {self.name} is {values.dtype} of shape {values.shape}, and should be "
                f"{out.dtype} of shape {out.shape}"
            )
        out[...] = values
        return None
