"""The storage seam: the files or objects under one location."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

from blake3 import blake3

from tilemul._contract.errors import NotFoundError
from tilemul._contract.locations import Location
from tilemul._contract.raw import Buffer


class Entry(NamedTuple):
    """One file or object."""

    size: int
    stamp: str  # changes whenever it is written


def version_of(entries: Mapping[str, Entry]) -> str:
    return blake3(repr(sorted(entries.items())).encode()).hexdigest(16)


class Place(ABC):
    """Keys are paths under the location, and "" is the location itself. Every error names the location."""

    is_remote = False

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """Everything under it. If the location is itself a file, that has the key ""."""

    @abstractmethod
    def get(self, key: str, part: slice = slice(None)) -> Buffer | None:
        """The bytes, or None if there is no such key. A part with a negative start is the last so many."""

    @abstractmethod
    def put(self, key: str, data: Buffer, *, replace: bool = True) -> bool:
        """Writes it whole or not at all. Without `replace`, it gives False if the key is taken."""

    @abstractmethod
    def delete(self, keys: Collection[str]) -> None: ...

    def require(self, key: str, part: slice = slice(None)) -> Buffer:
        if (data := self.get(key, part)) is None:
            raise NotFoundError(f"{self.name_of(key)} is missing")
        return data

    def name_of(self, key: str) -> str:
        return f"{key[:200]!r} in {self.location}" if key else str(self.location)
