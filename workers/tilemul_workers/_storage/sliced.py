"""Other libraries' arrays, such as those of Zarr, HDF5 and Dask: read, or written, by slices."""

import os
import sys
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import BadFileError, Error, InvalidRequestError
from tilemul._contract.locations import Location
from tilemul_workers._operands.source import Reader
from tilemul_workers._ops.outputs import Extent
from tilemul_workers._ops.sink import Sink, Write
from tilemul_workers._product.product import Product
from tilemul_workers._storage.folder_place import FolderPlace
from tilemul_workers._storage.place import version_of
from tilemul_workers._storage.result_axes import ResultAxes


def _is_zarr(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("zarr"), "Array", ())) and hasattr(array, "store_path")


def _folder_of(array: Any) -> str | None:
    """The folder of a Zarr array that lies in one."""
    if _is_zarr(array) and isinstance(array.store, sys.modules["zarr"].storage.LocalStore):
        return os.path.realpath(str(array.store.root / array.path))
    return None


def _chunks_of(array: Any) -> tuple[int, ...] | None:
    """Dask lists the length of each chunk along an axis, and the others give one."""
    chunks = getattr(array, "chunks", None)
    if not isinstance(chunks, tuple) or len(chunks) != len(array.shape):
        return None
    return tuple(int(np.max(lengths, initial=1)) for lengths in chunks)


class SlicedReader(Reader):
    def __init__(self, array: Any, name: str) -> None:
        self.array, self._folder = array, _folder_of(array)
        self.name = f"the Zarr array at {self._folder!r}" if self._folder else f"the operand {name}"
        self.shape, self.dtype = array.shape, supported_dtype(array.dtype, f"the type of {name}")
        self.chunks = _chunks_of(array) or (1, 1)  # type: ignore[assignment]
        if not _is_zarr(array):
            self.most_threads = 1
        self.version = self.current_version()

    def current_version(self) -> str:
        if self._folder is None:
            return str(self.array.shape)
        return version_of(
            FolderPlace(Location(self._folder, "file", tuple(self._folder.split("/")[1:]))).entries()
        )

    def read_into(self, out: Array, rows: slice, columns: slice) -> None:
        try:
            if _is_zarr(self.array):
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


class SlicedSink(Sink):
    """The caller's own array, which is written in place, as a NumPy array is."""

    def __init__(self, array: Any, product: Product) -> None:
        self._array, self._axes = array, ResultAxes(product)
        shape, dtype = product.shape, product.signature.dtype
        if array.shape != shape or array.dtype.name != dtype.name:
            advice = "" if array.dtype.name == dtype.name else "; out_dtype sets the result's type"
            raise InvalidRequestError(
                f"out is {array.dtype} of shape {array.shape}, "
                f"and the result is {dtype} of shape {shape}{advice}"
            )
        if getattr(array, "read_only", False):
            raise InvalidRequestError("out is read-only")
        if any(self._is_read_by(reader) for reader in product.readers):
            raise InvalidRequestError(
                "out is also an operand, and would change while it is read; write to another array, "
                "or give both as locations"
            )
        self.chunks = self._axes.both(
            getattr(array, "shards", None) or _chunks_of(array) or (1,) * len(shape)
        )

    def _is_read_by(self, reader: Reader) -> bool:
        out, folder = self._array, _folder_of(self._array)
        if not isinstance(reader, SlicedReader):
            location: Any = getattr(reader, "location", None)
            return location.scheme == "file" and os.path.realpath("/" + "/".join(location.parts)) == folder
        if _is_zarr(out) and _is_zarr(reader.array):
            return str(out.store_path) == str(reader.array.store_path) or (
                folder is not None and folder == _folder_of(reader.array)
            )
        return out is reader.array or getattr(out, "id", 0) == getattr(reader.array, "id", 1)  # HDF5's

    def begin(self, chunks: tuple[int, int], versions: list[str]) -> Write:
        return self._write

    def _write(self, extent: Extent, scores: Array) -> None:
        for where, values in self._axes.slabs(extent, scores, self.chunks or (1, 1)):
            self._array[where] = values
