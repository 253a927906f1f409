"""Reads the Parquet files at a location as one matrix, in the order of their names."""

import bisect
import contextlib
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow.parquet as pq

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul_workers._files.arrow_files import read_row_groups
from tilemul_workers._files.columns import Rows
from tilemul_workers._files.reading import Reading, blaming
from tilemul_workers._machine.threads import in_threads
from tilemul_workers._storage.located import LocatedReader
from tilemul_workers._storage.place import Entry, Place

_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 512 << 10
_FOOTERS_AT_ONCE = 8
_MOST_CURSORS = 2  # a matrix against itself is read at two places


def is_data(key: str) -> bool:
    """False for what Spark and others write beside the data, such as `_SUCCESS`."""
    return not any(part.startswith((".", "_")) for part in key.split("/"))


def _natural(key: str) -> list[Any]:
    """Sorts `part-2` before `part-10`."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split("([0-9]+)", key))]


class _File(io.RawIOBase):
    """A file or object, for PyArrow to read by ranges."""

    def __init__(self, place: Place, key: str, size: int) -> None:
        self._place, self._key, self._size, self._at = place, key, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, self._at = self._at, self._size if size < 0 else min(self._at + size, self._size)
        return bytes(self._place.require(self._key, slice(start, self._at))) if start < self._at else b""


class ParquetReader(LocatedReader):
    """A row group can only be decoded from its start, so a read that follows another goes on from there."""

    is_sequential = True

    def __init__(self, place: Place, entries: Mapping[str, Entry], options: FileOptions) -> None:
        self._place, self._options = place, options
        keys = sorted(filter(is_data, entries), key=_natural)
        self._sizes, counts = {key: entries[key].size for key in keys}, dict[str, list[int]]()

        def count(key: str) -> None:
            with self._opened(key) as file:
                counts[key] = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]

        in_threads(_FOOTERS_AT_ONCE, count, keys)
        self._groups = [(key, at) for key in keys for at, rows in enumerate(counts[key]) if rows]
        self._edges = [0, *itertools.accumulate(counts[key][at] for key, at in self._groups)]
        if not self._groups:
            raise BadFileError(f"the Parquet files at {place.location} have no rows")
        first = next(self._batches(*self._groups[0], 1, reading := Reading(options)))
        self._names, self.notes = first.names, [*dict.fromkeys(reading.notes)]
        super().__init__(place, entries, (self._edges[-1], first.vectors.shape[1]), first.vectors.dtype)
        self._cursors: dict[int, tuple[Array, Iterator[Array]]] = {}  # by row: decoded rows, and later ones

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursors": {}}

    def owns(self, key: str) -> bool:
        return is_data(key)

    def read_into(self, out: Array, rows: slice, columns: slice) -> None:
        rest, later = self._cursors.pop(rows.start, (out[:0], self._rows_from(rows.start)))
        while len(out):
            if not len(rest):
                rest = next(later)
            count = min(len(rest), len(out))
            out[:count] = rest[:count, columns]
            out, rest = out[count:], rest[count:]
        self._cursors[rows.stop] = rest, later
        if len(self._cursors) > _MOST_CURSORS:
            del self._cursors[next(iter(self._cursors))]

    def _rows_from(self, start: int) -> Iterator[Array]:
        width, step = self.shape[1], max(1, _BATCH_BYTES // max(self.chunk_bytes, 1))
        for index in range(bisect.bisect(self._edges, start) - 1, len(self._groups)):
            (key, group), at = self._groups[index], self._edges[index]
            for batch in self._batches(key, group, step, Reading(self._options)):
                values, name = batch.vectors, self._place.name_of(key)
                if (batch.names, values.shape[1], values.dtype) != (self._names, width, self.dtype):
                    raise BadFileError(
                        f"{name} has rows of {values.shape[1]} {values.dtype} from the columns "
                        f"{batch.names[:8]}, and the first file {width} {self.dtype} from {self._names[:8]}"
                    )
                yield values[max(start - at, 0) :]
                at += len(values)
            if at != self._edges[index + 1]:
                raise BadFileError(f"{self._place.name_of(key)} is damaged: it lacks rows that it claims")

    def _batches(self, key: str, group: int, step: int, reading: Reading) -> Iterator[Rows]:
        with self._opened(key) as file:
            yield from (rows for rows in read_row_groups(file, [group], step, reading) if len(rows.vectors))

    @contextlib.contextmanager
    def _opened(self, key: str) -> Iterator[Any]:
        try:
            with blaming("the Parquet file"):
                source = _File(self._place, key, self._sizes[key])
                yield pq.ParquetFile(
                    source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                )
        except InvalidRequestError as error:
            raise type(error)(f"at {self._place.name_of(key)}, {error}") from None
