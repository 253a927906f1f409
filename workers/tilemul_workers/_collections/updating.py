"""Gives some rows new metadata: as revisions if a part has few of them, and else in new labels."""

import contextlib
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilemul._contract.dtypes import Array
from tilemul._contract.wire.collection_requests import Edit
from tilemul_workers._collections import merge_policy, sealing
from tilemul_workers._collections.changes import Change
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.edits import edited
from tilemul_workers._collections.labels import Text
from tilemul_workers._collections.origin import Origin
from tilemul_workers._collections.paths import may_overlap
from tilemul_workers._collections.revisions import UNREVISED, Entries, Revisions
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._collections.tables import Statement, Tables


class Updater(NamedTuple):
    """One update of one collection. `undo` gives back what it took, unless it is committed."""

    context: Context
    tables: Tables
    origin: Origin
    edit: Edit
    undo: contextlib.ExitStack

    def applied(self, snapshot: Snapshot, positions: Array) -> Change:
        """The change that updates the rows at these rising positions."""
        parts, statements = dict[int, Part](), list[Statement]()
        for number, _, rows in snapshot.by_part(positions):
            parts[number], own = self._updated(snapshot.parts[number], rows)
            statements += own
        pairs = [(snapshot.parts[number], part) for number, part in parts.items()]
        return Change(snapshot.updated(parts), statements, len(positions), updated=pairs)

    def _updated(self, part: Part, rows: Array) -> tuple[Part, list[Statement]]:
        """The part after an update of these rising rows, and the statements that record it."""
        if (entries := self._entries(part, rows)) is None:
            return self._relabelled(part, rows)
        revisions, disk = part.revisions.with_entries(entries, self.edit.names), self.context.disk
        if (more_bytes := revisions.nbytes - part.revisions.nbytes) > 0:
            disk.take(more_bytes)
            self.undo.callback(disk.give_back, more_bytes)
        return part._replace(revisions=revisions), self.tables.revise(part.segment, entries)

    def _entries(self, part: Part, rows: Array) -> Entries | None:
        """The rows' revisions, or None if the part has no room for them."""
        room_bytes, entries = merge_policy.room_for_revisions(part), dict[int, tuple[Text, Text]]()
        for row, text in edited(part, rows, self.edit):
            [id] = part.segment.labels.ids.texts([row])
            entries[row] = id, text
            if (room_bytes := room_bytes - len(id) - len(text)) < 0:
                return None
        return entries

    def _relabelled(self, part: Part, rows: Array) -> tuple[Part, list[Statement]]:
        old, revised = part.segment, dict(part.revised_texts())
        for row in rows.tolist() if revised else ():
            revised.pop(row, None)

        def replaced() -> Iterator[tuple[int, Text]]:
            return heapq.merge(revised.items(), edited(part, rows, self.edit))

        segment = sealing.relabelled(self.context, self.origin, old, replaced)
        self.undo.callback(self.context.retire, segment)
        for content in old.files[1:]:
            content.check_again()  # or decay that shows in no `stat` would get a hash of its own
        text_field, names = self.origin.text_field, self.edit.names
        if text_field and not (
            part.revisions.touch(text_field) or any(may_overlap(text_field, x) for x in names)
        ):
            segment.known_words = old.known_words
        new = part._replace(segment=segment, revisions=UNREVISED)
        return new, self.tables.replace([old], [new])


def revised_since(merged: Sequence[Part], current: Sequence[Part]) -> Revisions:
    """The revisions that some parts have gained during their merge, for the segment that it made."""
    revisions, first_row = UNREVISED, 0
    for was, now in zip(merged, current, strict=True):
        if now.revisions is not was.revisions:
            new_rows = was.mask().cumsum() + (first_row - 1)
            entries = {
                int(new_rows[row]): entry
                for row, entry in now.revisions.entries().items()
                if entry[1] != was.revisions.text(row)
            }
            revisions = revisions.with_entries(entries, now.revisions.names)
        first_row += was.segment.rows - was.dead_rows
    return revisions
