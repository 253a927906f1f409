"""Writes a result into the caller's own array: one of HDF5 or the like, that takes slices."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import Error, InvalidRequestError
from tilemul_workers._machine.locks import Lock
from tilemul_workers._operands.source import Reader
from tilemul_workers._ops.sink import Sink, Write
from tilemul_workers._product.product import Product
from tilemul_workers._storage.folder_place import kind_of
from tilemul_workers._storage.result_axes import ResultAxes
from tilemul_workers._storage.sliced import SlicedReader, chunks_of, folder_of, is_zarr


def _is_read_by(out: Any, reader: Reader) -> bool:
    folder = folder_of(out)
    if not isinstance(reader, SlicedReader):
        location: Any = getattr(reader, "location", None)
        return location.scheme == "file" and os.path.realpath("/" + "/".join(location.parts)) == folder
    if is_zarr(out) and is_zarr(reader.array):
        return str(out.store_path) == str(reader.array.store_path) or (
            folder is not None and folder == folder_of(reader.array)
        )
    return out is reader.array or getattr(out, "id", 0) == getattr(reader.array, "id", 1)  # HDF5's


class InPlaceResult(Sink):
    """It is filled as a NumPy array is. Making one checks the array."""

    def __init__(self, array: Any, product: Product) -> None:
        self._array, self._axes, self._turn = array, ResultAxes(product), Lock()
        shape, dtype = product.shape, product.signature.dtype
        if array.shape != shape or array.dtype.name != dtype.name:
            advice = "" if array.dtype.name == dtype.name else "; out_dtype sets the result's type"
            raise InvalidRequestError(
                f"out is {array.dtype} of shape {array.shape}, "
                f"and the result is {dtype} of shape {shape}{advice}"
            )
        if getattr(array, "read_only", False):
            raise InvalidRequestError("out is read-only")
        if any(_is_read_by(array, reader) for reader in product.readers):
            raise InvalidRequestError(
                "out is also an operand, and would change while it is read; write to another array, "
                "or give both as locations"
            )
        self._own_chunks = getattr(array, "shards", None) or chunks_of(array) or (1,) * len(shape)
        self.chunks = self._axes.both(self._own_chunks)

    def begin(self, chunks: tuple[int, int], versions: list[str]) -> Write:
        return lambda extent, scores: self._axes.tasks(self._write, extent, scores, self._own_chunks)

    def _write(self, where: tuple[slice, ...], values: Array) -> None:
        with self._turn, self._explained("write to"):
            self._array[where] = values

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:  # each library has errors of its own
            name = f"the Zarr array at {str(self._array.store_path)!r}" if is_zarr(self._array) else "out"
            raise kind_of(error)(f"cannot {verb} {name}: {str(error)[:200]!r}") from error
