"""Reads an .npy file at a location, by ranges of bytes."""

from collections.abc import Mapping

import numpy as np

from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import BadFileError
from tilemul._contract.wire import npy
from tilemul_workers._storage.located import LocatedReader
from tilemul_workers._storage.place import Entry, Place

_HEADER_BYTES = 16 << 10
_LONGEST_WHOLE_LINE = 1 << 16  # of a longer one, only the wanted part is fetched


class NpyReader(LocatedReader):
    def __init__(self, place: Place, entries: Mapping[str, Entry]) -> None:
        try:
            self._header, self._offset = npy.inspect(
                place.require("", slice(0, _HEADER_BYTES)), entries[""].size
            )
        except BadFileError as error:
            raise BadFileError(f"at {place.location}, {error}") from None
        super().__init__(place, entries, self._header.shape, supported_dtype(self._header.dtype))
        self._length = self.shape[not self._header.fortran_order]  # of a line, as the file has them
        run = max(min(self._length, _LONGEST_WHOLE_LINE), 1)
        self.chunks = (run, 1) if self._header.fortran_order else (1, run)

    def read_into(self, out: Array, rows: slice, columns: slice) -> None:
        if self._header.fortran_order:
            out, rows, columns = out.T, columns, rows
        if (length := self._length) <= _LONGEST_WHOLE_LINE:
            out[...] = self._values(rows.start * length, len(out) * length).reshape(-1, length)[:, columns]
        else:
            for row, line in enumerate(out, rows.start):
                line[...] = self._values(row * length + columns.start, len(line))

    def read_other(self, out: Array) -> None:
        if out.size:
            out[...] = self._values(0, out.size).reshape(
                out.shape, order="F" if self._header.fortran_order else "C"
            )

    def _values(self, first: int, count: int) -> Array:
        start, nbytes = self._offset + first * self.dtype.itemsize, count * self.dtype.itemsize
        if len(data := self._place.require("", slice(start, start + nbytes))) != nbytes:
            raise BadFileError(f"{self.name} is truncated")
        return np.frombuffer(data, self._header.dtype)
