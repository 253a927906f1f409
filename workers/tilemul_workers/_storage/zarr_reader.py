"""Reads a Zarr array at a location."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import BadFileError, Error, NotFoundError
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._storage import zarr_format
from tilemul_workers._storage.located import LocatedReader
from tilemul_workers._storage.place import Entry, Place


class ZarrReader(LocatedReader):
    """A chunk that is not stored has the array's fill value, as the format says."""

    def __init__(self, place: Place, entries: Mapping[str, Entry]) -> None:
        metadata = zarr_format.read_metadata(place, entries)
        assert metadata is not None
        self._place, self._metadata = place, metadata
        self._metadata_key = next(key for key in zarr_format.METADATA_KEYS if key in entries)
        array, self._spelling = self._array, zarr_format.spelling_of(metadata)
        super().__init__(
            place, entries, array.shape, supported_dtype(array.dtype, f"the type of {place.location}")
        )
        if array.ndim == 2:
            self.chunks = max(array.chunks[0], 1), max(array.chunks[1], 1)

    @cached_property
    def _array(self) -> Any:
        return zarr_format.array_at(self._place, self._metadata)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A node that lacks the array would find no chunk, and read only fill values. So it looks first."""
        vars(self).update(state)
        if self._place.get(self._metadata_key) is None:
            raise NotFoundError(
                f"a worker finds no array at {self.name}; every node must see the same storage"
            )

    def owns(self, key: str) -> bool:
        """Chunks of another spelling are those of a result that is yet to replace this array."""
        return key in zarr_format.METADATA_KEYS or zarr_format.spelling_of_key(key) == self._spelling

    @property
    def chunk_bytes(self) -> int:
        return int(np.prod(self._array.chunks, dtype=object)) * self.dtype.itemsize  # an edge's is whole too

    def read_into(self, out: Array, rows: slice, columns: slice) -> None:
        self._decode(out, (rows, columns))

    def read_other(self, out: Array) -> None:
        self._decode(out, (slice(None),) * out.ndim)

    def _decode(self, out: Array, where: tuple[slice, ...]) -> None:
        try:
            zarr_format.read_into(self._array, out, where)
        except (Error, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            place = ", ".join(f"{part.start or 0}:{part.stop or ''}" for part in where)
            raise BadFileError(
                f"{self.name} has a damaged chunk in [{place}]: {str(error)[:200]!r}"
            ) from None
