"""Writes neighbouring segments again as one, without their dead rows. `merge_policy` chooses them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilemul._contract.errors import StorageFullError
from tilemul_workers._collections import keywords, merge_policy, packing, sealing
from tilemul_workers._collections.segment import Segment
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._collections.updating import revised_since
from tilemul_workers._machine.locks import Lock
from tilemul_workers._operands.mapping import check_mappings

if TYPE_CHECKING:
    from tilemul_workers._collections.collection import StoredCollection


class Merger:
    """Runs one collection's merges, one at a time. Writes go on meanwhile."""

    def __init__(self, collection: "StoredCollection") -> None:
        self._collection, self._context = collection, collection.context
        self.lock = Lock()  # held for a whole merge, and taken before the collection's
        self.segments: Sequence[Segment] = ()  # those of the merge in hand, which must not grow

    def merge(self, choose: Callable[[Snapshot], range | None] = merge_policy.next_merge) -> bool:
        """Merges the chosen segments. False if none was chosen.

        The rows that writes kill or update meanwhile are dead or revised in the new segment.
        """
        collection = self._collection
        with self.lock:
            if not choose(collection.snapshot(trusting=True)):
                return False
            with collection.writing:
                before = collection.snapshot()
                if not (run := choose(before)):
                    return False
                self.segments = [before.parts[at].segment for at in run]
            try:
                with collection.reading(trusting=True):
                    self._merge(before, run)
            finally:
                self.segments = ()
        return True

    def _merge(self, before: Snapshot, run: range) -> None:
        collection, context = self._collection, self._context
        old = Snapshot(before.parts[run.start : run.stop])
        with contextlib.ExitStack() as undo:
            new = [sealing.merged(context, collection.origin, old)] if old.live_rows else []
            for segment in new:
                undo.callback(context.retire, segment)
                keywords.carry_over(old, segment, collection.settings)
                check_mappings(old.mappings)
                for content in (content for source in self.segments for content in source.files):
                    content.check_again()  # or decay that shows in no `stat` would get a hash of its own
                if collection.is_searched:
                    packing.pack(context, collection.origin, before.replaced(run, Part(segment)))
            with collection.writing:
                now = collection.snapshot(trusting=True)
                current = now.parts[run.start : run.stop]
                if [part.segment for part in current] != self.segments:
                    return  # it was read from the disk again, or an update has written new labels
                live = np.concatenate(
                    [x.mask()[was.mask()] for was, x in zip(old.parts, current, strict=True)]
                )
                parts = [Part.of(segment, live, revised_since(old.parts, current)) for segment in new]
                collection.commit_merge(now, run, parts, undo)
        context.count(merges=1)

    def catch_up(self) -> None:
        """Merges until upserts need not wait, for a writer that outruns the background thread."""
        with contextlib.suppress(StorageFullError):
            while self.merge(
                lambda now: merge_policy.next_merge(now) if merge_policy.is_behind(now) else None
            ):
                self._context.reap()
                self._context.disk.settle()

    def purge(self) -> None:
        """Gives back the room of the dead rows now, as far as the disk allows."""
        with contextlib.suppress(StorageFullError):
            for _ in range(len(self._collection.snapshot().parts)):
                if not self.merge(merge_policy.to_free):
                    break
                self._context.reap()
