"""What the readers of a collection's pages have still to see.

A listing has the ids of the rows that matched when the first page was read. Each page looks its ids up anew,
so a row that is written meanwhile keeps its place, and neither comes twice nor is missed.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._collections.filters import Filter
from tilemul_workers._collections.labels import Lines
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._machine.locks import Lock

_MOST_KEPT = 64
_KEPT_BYTES = 32 << 20  # but the newest two are kept at any size
_CURSOR = re.compile("-".join(["([0-9]{1,18})"] * 4))


class Cursor(NamedTuple):
    """The rest of a listing: so many `rows` of its `total`, with serials from `first` to `last`."""

    first: int
    last: int
    rows: int
    total: int

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not (found := _CURSOR.fullmatch(text)):
            raise InvalidRequestError("after must be the `next` of the page before")
        return cls(*map(int, found.groups()))

    def __str__(self) -> str:
        return "-".join(map(str, self))


@dataclass(frozen=True, eq=False)
class _Listing:
    """The serials, which rise, and the ids of one row or more."""

    serials: Array
    ids: Lines

    @classmethod
    def of(cls, snapshot: Snapshot, positions: Array) -> "_Listing":
        chosen = np.zeros(snapshot.edges[-1], bool)
        chosen[positions] = True
        masks = zip(snapshot.parts, np.split(chosen, snapshot.edges[1:-1]), strict=True)
        ids = Lines.joined([part.segment.labels.ids.kept(mask) for part, mask in masks])
        return cls(snapshot.serials(positions), ids)

    @property
    def nbytes(self) -> int:
        return self.serials.nbytes + self.ids.text.nbytes + self.ids.edges.nbytes

    def cursor(self, place: int) -> Cursor | None:
        """The cursor of the rows from this place on, if there are any."""
        rest = self.serials[max(place, 0) :]
        return Cursor(int(rest[0]), int(rest[-1]), len(rest), len(self.serials)) if len(rest) else None


class Listings:
    """One collection's recent listings, which readers share. One that is lost is made again."""

    def __init__(self) -> None:
        self._recent: dict[tuple[Filter, int, int], _Listing] = {}  # the least recently read first
        self._lock = Lock()

    def page(
        self, snapshot: Snapshot, where: Filter, cursor: Cursor | None, limit: int
    ) -> tuple[Array, Cursor | None]:
        """The positions of the next rows, at most `limit`, and the cursor of the rest."""
        with self._lock:
            listing = self._recent.get((where, cursor.last, cursor.total)) if cursor else None
        start = cursor.total - cursor.rows if cursor else 0
        if listing is None or listing.cursor(start) != cursor:
            if len(positions := _remaining(snapshot, where, cursor)) <= limit:
                return positions, None
            listing, start = _Listing.of(snapshot, positions), 0
        self._keep(where, listing)
        found, allowed = snapshot.find(listing.ids.between(start, start + limit)), snapshot.allowed(where)
        found = found[found >= 0]
        return found if allowed is None else found[allowed[found]], listing.cursor(start + limit)

    def _keep(self, where: Filter, listing: _Listing) -> None:
        with self._lock:
            self._recent.pop(key := (where, int(listing.serials[-1]), len(listing.serials)), None)
            sizes = {each: each[0].nbytes + other.nbytes for each, other in self._recent.items()}
            while len(sizes) >= _MOST_KEPT or (len(sizes) > 1 and sum(sizes.values()) > _KEPT_BYTES):
                del sizes[oldest := next(iter(sizes))], self._recent[oldest]
            self._recent[key] = listing


def _remaining(snapshot: Snapshot, where: Filter, cursor: Cursor | None) -> Array:
    """The positions of a cursor's rows. If some are gone, also all later rows, where they may be now."""
    positions = snapshot.matching(where)
    if cursor is None:
        return positions
    ends = snapshot.position_after(cursor.first - 1), snapshot.position_after(cursor.last)
    start, stop = positions.searchsorted(ends)
    return positions[start : stop if stop - start == cursor.rows else None]
