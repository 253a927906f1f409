"""What is remembered of the searches of each cached matrix: how many, how they went, and its axes."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.packed_side import Axes, PackedSide
from tilemul_workers._machine.locks import Lock

SEARCHES_BEFORE_PREFIXES = 16
"""PCA prefixes cost as much as some hundred searches. Whoever has come this often is likely to go on."""

_QUERIES_A_SEARCH = 256  # a larger batch counts as several
_MOST_MATRICES = 4096


@dataclass(eq=False)
class SearchStats:
    """Search counts for one packed matrix. A count that two threads spoil does no harm."""

    form: str
    count: float = 0
    due_at: float = SEARCHES_BEFORE_PREFIXES
    lacks_prefixes: bool = False  # some of its shards could have them, and do not
    axes: Axes | None = None
    refusal: str | None = None  # why it has no axes, once they were sought
    passes: Array | None = None  # those of the last search, as `tile.PASSES` has them

    @property
    def is_due(self) -> bool:
        """Whether it is time to give its shards prefixes."""
        return self.lacks_prefixes and self.count >= self.due_at

    def add(self, passes: Array, queries: int) -> None:
        self.passes = passes
        self.count += max(1, queries / _QUERIES_A_SEARCH)

    def describe(self) -> str | None:
        """How the last search went, for `explain`."""
        if self.passes is None or not self.passes.any():
            return None
        by_prefix, by_bytes, in_full = self.passes / self.passes.sum()
        shares = f"{by_prefix:.0%} by PCA prefixes, {by_bytes:.0%} in 8 bits and {in_full:.0%} in full"
        gave_up = ". The scan gave up, as its bounds ruled out too little" * bool(in_full > 0.5)
        return f"the last search took {shares}{gave_up}" + (f". {self.refusal}" if self.refusal else "")


class SearchHistory:
    """Finds them by any of a matrix's segments, so that they outlast changes to the others."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._known: dict[tuple[str | None, Hashable], SearchStats] = {}

    def find(self, side: PackedSide, form: str) -> SearchStats | None:
        view = form, side.side.item, side.side.transposed
        return next(filter(None, (self._known.get((id, view)) for id in side.ids)), None)

    def of(self, side: PackedSide) -> SearchStats:
        """The record of a side that is scanned. It is new if there was none."""
        searches = self.find(side, side.form) or SearchStats(side.form)
        self.keep(side, side.ids[:1], searches)
        return searches

    def keep(self, side: PackedSide, ids: Iterable[str | None], searches: SearchStats) -> None:
        with self._lock:
            for id in ids:
                self._known[id, (side.form, side.side.item, side.side.transposed)] = searches
            while len(self._known) > _MOST_MATRICES:
                del self._known[next(iter(self._known))]

    def inherit(self, parent: "SearchHistory") -> None:
        """In a forked child. It builds no prefixes for those matrices, or it would stop sharing them."""
        self._known = dict(parent._known)
        for searches in self._known.values():
            searches.due_at = math.inf

    def forget(self, content_id: str) -> None:
        with self._lock:
            for key in [key for key in self._known if key[0] == content_id]:
                del self._known[key]
