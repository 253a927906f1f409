"""The metadata that updates have given some of a segment's rows, in place of what its labels say.

The database has a row for each. In memory they lie in a few runs, each at most half as large as the one
before, so an update copies and indexes little. Once they grow too large, the labels are written again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from tilemul_workers._collections.labels import Labels, Lines, Text
from tilemul_workers._collections.paths import may_overlap
from tilemul_workers._collections.segment import IdIndex, LabelledRows, hashes_of
from tilemul_workers._machine.cached import cached_property

_LEAST_RUN_BYTES = 1024
_MOST_NAMES = 256

Entries: TypeAlias = Mapping[int, tuple[Text, Text]]
"""Rows of a segment, each with its id and its metadata as JSON."""


class Revision(LabelledRows):
    """A run of revised rows. Its labels' offsets are the rows' numbers in their segment."""

    def __init__(self, entries: Entries) -> None:
        rows = sorted(entries)
        ids, metadata = (Lines.of([entries[row][at] for row in rows]) for at in (0, 1))
        super().__init__(labels=Labels(np.array(rows, np.int32), ids, metadata))
        self.places = dict(zip(rows, range(len(rows)), strict=True))

    def id_index(self) -> IdIndex:
        return self._index

    @cached_property
    def _index(self) -> IdIndex:
        return IdIndex.of(hashes_of(self.labels.ids.between(0, self.rows)))

    def entries(self) -> dict[int, tuple[Text, Text]]:
        ids, metadata = (lines.texts(range(self.rows)) for lines in (self.labels.ids, self.labels.metadata))
        return dict(zip(self.places, zip(ids, metadata, strict=True), strict=True))


@dataclass(frozen=True, eq=False)
class Revisions:
    """A segment's revised rows, in immutable runs, the oldest first. A row's last revision counts."""

    runs: tuple[Revision, ...] = ()
    names: frozenset[str] | None = frozenset()  # of the fields that were changed; None if that is not known
    nbytes: int = 0  # in the database
    known_groups: dict[str, IdIndex] = field(default_factory=dict)  # of the whole part; see `groups.py`

    def text(self, row: int) -> Text | None:
        """A row's metadata, if it has been revised."""
        for run in reversed(self.runs):
            if (place := run.places.get(row)) is not None:
                return run.labels.metadata.texts([place])[0]
        return None

    def entries(self) -> dict[int, tuple[Text, Text]]:
        return {row: entry for run in self.runs for row, entry in run.entries().items()}

    def touch(self, name: str) -> bool:
        """True if a revision may have changed this field, so that an index of the labels is out of date."""
        return self.names is None or any(may_overlap(name, each) for each in self.names)

    def with_entries(self, entries: Entries, names: frozenset[str] | None) -> "Revisions":
        """Adds revisions that change these fields."""
        if not entries:
            return self
        nbytes, runs, joined, run_bytes = self.nbytes, list(self.runs), dict(entries), 0
        for row, (id, text) in entries.items():
            before = self.text(row)
            nbytes += len(text) + (len(id) if before is None else -len(before))
            run_bytes += len(text) + len(id)
        while runs and runs[-1].labels.nbytes <= max(_LEAST_RUN_BYTES, 2 * run_bytes):
            run_bytes += runs[-1].labels.nbytes
            joined = runs.pop().entries() | joined
        names = None if names is None or self.names is None else names | self.names
        return Revisions(
            (*runs, Revision(joined)), names if len(names or ()) <= _MOST_NAMES else None, nbytes
        )


UNREVISED = Revisions()
