"""Opens locations and sliced arrays, as operands and as results. Every call blocks."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, ForbiddenError, InvalidRequestError, NotFoundError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.locations import Location
from tilemul._contract.raw import Allocate, check_size
from tilemul._contract.sliced import Sliced
from tilemul._contract.wire import npy
from tilemul_workers._operands.operand import Operand
from tilemul_workers._operands.source import Source
from tilemul_workers._ops.sink import Sink
from tilemul_workers._product.product import Product
from tilemul_workers._storage.array_result import InPlaceResult
from tilemul_workers._storage.folder_place import FolderPlace
from tilemul_workers._storage.located import LocatedReader
from tilemul_workers._storage.npy_reader import NpyReader
from tilemul_workers._storage.place import Place
from tilemul_workers._storage.sliced import SlicedReader, is_zarr

_ZARR_KEYS = ("zarr.json", ".zarray", ".zgroup")


@contextlib.contextmanager
def _with_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InvalidRequestError(f"this location needs {error.name}; install tilemul[storage]") from None


class Storage:
    """The locations that may be used: those under `roots`, or with None all."""

    def __init__(self, roots: Sequence[Location] | None = None, max_bytes: int = sys.maxsize) -> None:
        """`max_bytes` bounds an operand that is read whole."""
        self._roots, self._max_bytes = roots, max_bytes

    def operand(
        self, given: str | Sliced, name: str, options: FileOptions, allocate: Allocate = np.empty
    ) -> Operand:
        """A matrix as a source. A vector or a stack at a location is read now."""
        if isinstance(given, Sliced):
            return _operand(Source.of(SlicedReader(given.array, name)))
        reader = self._reader(self._place(given), options)
        if len(reader.own_shape) == 2:
            return _operand(Source.of(reader), reader.notes)
        check_size(math.prod(reader.shape) * reader.dtype.itemsize, self._max_bytes, reader.name)
        check_size(reader.chunk_bytes, self._max_bytes, f"a chunk of {reader.name}")
        reader.read_other(values := allocate(reader.own_shape, reader.dtype))
        reader.check_unchanged()
        return Operand(values.view(np.uint8) != 0 if values.dtype.kind == "b" else values)

    def loaded(
        self, operand: Operand, allocate: Allocate = np.empty, check: Callable[[], None] = lambda: None
    ) -> Operand:
        """The operand, read whole if it is a source."""
        source: Any = operand.data
        if not isinstance(source, Source):
            return operand
        check_size(max(source.nbytes, source.reader.chunk_bytes), self._max_bytes, source.reader.name)
        values: Array = source.read_whole(allocate(source.shape, source.dtype), check)
        return Operand(values, notes=operand.notes)

    def paired(self, a: Operand, b: Operand, allocate: Allocate = np.empty) -> tuple[Operand, Operand]:
        """The operands of one product. A stack is not streamed, so a source beside one is read whole."""
        if max(a.data.ndim, b.data.ndim) <= 2:
            return a, b
        return self.loaded(a, allocate), self.loaded(b, allocate)

    def sink(self, out: Any, product: Product, *resuming: Any) -> Sink:
        """Where a result goes: a location, or an array with slices. See `ZarrResult` for `resuming`."""
        if is_zarr(out) and out.store.supports_deletes and out.store.supports_listing:
            from tilemul_workers._storage.staged_result import StagedResult

            return StagedResult(out, product)
        if not isinstance(out, str):
            return InPlaceResult(out, product)
        place = self._place(out)
        with _with_extra():
            from tilemul_workers._storage.zarr_result import ZarrResult
        return ZarrResult(place, product, *resuming)

    def _place(self, text: str) -> Place:
        location, root = Location.parse(text), None
        if self._roots is not None:
            roots = [root for root in self._roots if location.is_under(root)]
            if (root := max(roots, key=lambda root: len(root.parts), default=None)) is None:
                raise ForbiddenError(f"{location} is not under a --storage-root of this server")
        if location.scheme == "file":
            return FolderPlace(location, root)
        with _with_extra():
            from tilemul_workers._storage.s3_place import S3Place
        return S3Place(location)

    def _reader(self, place: Place, options: FileOptions) -> LocatedReader:
        entries = place.entries()
        if any(key in entries for key in _ZARR_KEYS):
            with _with_extra():
                from tilemul_workers._storage.zarr_reader import ZarrReader
            return ZarrReader(place, entries)
        from tilemul_workers._storage.parquet_reader import ParquetReader, is_data

        first = min(filter(is_data, entries), default=None)
        if first is None or any(key.startswith(".tilemul-writing") for key in entries):
            raise NotFoundError(f"there is no array at {place.location}")
        lead = bytes(place.require(first, slice(0, len(npy.MAGIC))))
        if lead.startswith(b"PAR1"):
            return ParquetReader(place, entries, options)
        if lead == npy.MAGIC and not first:
            return NpyReader(place, entries)
        raise BadFileError(f"{place.location} is not a Zarr array, an .npy file or Parquet files")


def _operand(source: Any, notes: Sequence[str] = ()) -> Operand:
    return Operand(source, notes=notes)
