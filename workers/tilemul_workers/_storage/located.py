"""What the readers of all formats at a location share."""

import math
from collections.abc import Mapping, Sequence

from tilemul._contract.dtypes import Array, DType
from tilemul_workers._operands.source import Reader
from tilemul_workers._storage.place import Entry, Place, version_of


class LocatedReader(Reader):
    """Its version is that of the files or objects that it reads."""

    notes: Sequence[str] = ()  # what it skips or assumes

    def __init__(
        self, place: Place, entries: Mapping[str, Entry], shape: tuple[int, ...], dtype: DType
    ) -> None:
        """`entries` were listed before anything was read. A `shape` of two dimensions is a matrix's."""
        self._place, self.location, self.name = place, place.location, str(place.location)
        self.own_shape, self.dtype = shape, dtype
        self.shape = math.prod(shape[:-1]), math.prod(shape[-1:])
        self.chunks = 1, max(self.shape[1], 1)
        self.version = self._version(entries)

    def owns(self, key: str) -> bool:
        """Whether its values depend on the file or object with this key."""
        return True

    def read_other(self, out: Array) -> None:
        """Reads all of a vector or a stack."""
        raise NotImplementedError

    def current_version(self) -> str:
        return self._version(self._place.entries())

    def _version(self, entries: Mapping[str, Entry]) -> str:
        return version_of({key: entry for key, entry in entries.items() if self.owns(key)})
