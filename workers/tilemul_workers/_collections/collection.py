"""One collection's rows: its current snapshot, and the commits that replace it.

Every change goes to the database first, in one transaction, and is published only once it is on the disk.
All of it blocks.
"""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from tilemul._contract.collections import CollectionRecord, CollectionSettings, Id
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import DamagedDataError, Error, NotFoundError, StorageFullError
from tilemul._contract.json_text import to_json
from tilemul._contract.wire.collection_requests import Edit
from tilemul_workers._collections import merge_policy, packing
from tilemul_workers._collections.changes import Change, new_segment, with_rows, without_rows
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import EVERY_ROW, Filter
from tilemul_workers._collections.footprint import Footprint
from tilemul_workers._collections.labels import Lines
from tilemul_workers._collections.listings import Listings
from tilemul_workers._collections.merger import Merger
from tilemul_workers._collections.origin import Origin
from tilemul_workers._collections.repeats import Repeats
from tilemul_workers._collections.searches import Searches
from tilemul_workers._collections.segment import IdIndex, Segment, hashes_of
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._collections.tables import Tables
from tilemul_workers._collections.updating import Updater
from tilemul_workers._machine.locks import RLock
from tilemul_workers._operands.mapping import checked_after

_TRUST_SECONDS = 0.05  # for so long after a look at the files, writes and searches do not look again
_PACKED_AT_ONCE_BYTES = 1 << 20  # a search packs so little without delay

_Write = Callable[[Snapshot, contextlib.ExitStack], Change]
"""Applies a write to a snapshot. The stack gives back what the write took, unless it is committed."""


def no_such_collection(name: str) -> NotFoundError:
    return NotFoundError(f"no collection is named {name[:140]!r}; create it first, or list the collections")


class StoredCollection:
    """A collection in the store. It holds its files from the start, and reads them on first use."""

    def __init__(self, context: Context, number: int, name: str, settings: CollectionSettings) -> None:
        self.context, self.name, self.settings = context, name, settings
        self.changed: float | None = None  # the time of the last change, until upkeep has caught up
        self.is_searched = False  # since the last large upsert; then merged segments are packed in advance
        self.creation_key: str | None = None  # the Idempotency-Key that made it, until a restart
        self.repeats = Repeats()
        self._tables = Tables(context.database, number)
        self.origin = Origin(number, name, settings.metric, settings.text_field, settings.language)
        self._footprint = Footprint(context, number, self._tables)
        self._snapshot: Snapshot | None = None
        self._trusted_until = 0.0
        self._next_serial = 0
        self._dropped = False
        self._waiting: deque[tuple[_Write, Future[int]]] = deque()
        self.writing = RLock()  # held for a whole change
        self.merger, self.searches, self.listings = Merger(self), Searches(self), Listings()

    def describe(self) -> CollectionRecord:
        """Describes the collection without reading a file, so it serves a damaged one too."""
        snapshot, footprint = self._snapshot, self._footprint
        segments = len(footprint.files) + bool(footprint.tail_bytes)
        return CollectionRecord(
            name=self.name,
            **self.settings.model_dump(),
            rows=self._tables.live_rows() if snapshot is None else snapshot.live_rows,
            bytes=footprint.nbytes,
            segments=segments if snapshot is None else len(snapshot.parts),
        )

    def snapshot(self, *, trusting: bool = False) -> Snapshot:
        """The current snapshot, once its files are checked. With `trusting`, a recent check is enough."""
        known = self._snapshot
        if (snapshot := self.warm_snapshot(trusting=trusting)) is None:
            with self.writing:
                snapshot = (self._snapshot if known is None else None) or self._read()
            self._trusted_until = time.monotonic() + _TRUST_SECONDS
        return snapshot

    @contextlib.contextmanager
    def reading(self, *, trusting: bool = False) -> Iterator[Snapshot]:
        """Yields the current snapshot, and raises if its files are damaged before the block ends."""
        snapshot = self.snapshot(trusting=trusting)
        try:
            with checked_after(snapshot.mappings):
                yield snapshot
        except DamagedDataError:
            self._trusted_until = 0.0
            raise self._damaged() from None

    def count(self, where: Filter) -> int:
        with self.reading() as snapshot:
            return snapshot.count(where)

    def _damaged(self) -> DamagedDataError:
        return DamagedDataError(
            f"the collection {self.name!r} is damaged on the disk, and `tilemul check` says where; "
            "restore that file, save the other rows with `tilemul check --repair`, or drop it"
        )

    def warm_snapshot(self, *, trusting: bool) -> Snapshot | None:
        """Returns the snapshot without blocking, or None if it must be read from the disk."""
        snapshot = self._snapshot
        if snapshot is None or (trusting and time.monotonic() < self._trusted_until):
            return snapshot
        if not all(x.is_unchanged() for part in snapshot.parts for x in part.segment.files):
            return None
        self._trusted_until = time.monotonic() + _TRUST_SECONDS
        return snapshot

    def _read(self) -> Snapshot:
        if self._dropped:
            raise no_such_collection(self.name)
        self._publish(None)
        try:
            snapshot = self._tables.read(DTYPES[self.settings.dtype], self._footprint.files)
        except DamagedDataError:
            raise self._damaged() from None
        self._next_serial = max([self._next_serial, *(part.segment.last + 1 for part in snapshot.parts)])
        self._publish(snapshot := snapshot.centred() if self._is_centred else snapshot)
        return snapshot

    @property
    def _is_centred(self) -> bool:
        return self.settings.metric == "euclidean" and self.settings.dim is not None

    def _publish(self, snapshot: Snapshot | None) -> None:
        """Replaces the snapshot, and retires the unsealed segments that it lacks."""
        before, self._snapshot = self._snapshot, snapshot
        kept = {part.segment for part in snapshot.parts if not part.segment.files} if snapshot else set()
        for segment, *_ in before.parts if before else ():
            if not segment.files and segment not in kept:
                self.context.retire(segment)
        self.changed = time.monotonic()

    def add_text_field(self, field: str | None, language: str | None) -> None:
        """Gives a collection that has no text field one. Its rows are indexed from their metadata."""
        with self.writing:
            self._tables.commit([self._tables.set_text_field(field, language)], adds=True)
            self.settings = self.settings.model_copy(update={"text_field": field, "language": language})
            self.origin = self.origin._replace(text_field=field, language=language)
            self.changed = time.monotonic()

    def upsert(self, ids: Sequence[Id], vectors: Array, metadata: Sequence[bytes]) -> None:
        """Adds or replaces rows. The ids are distinct, and the vectors and metadata checked already."""
        if merge_policy.is_behind(self.snapshot(trusting=True)):
            self.merger.catch_up()
        if not ids:
            return
        lines, index = Lines.of(map(to_json, ids)), IdIndex.of(hashes_of(ids))

        def add() -> int:
            with contextlib.ExitStack() as undo:
                origin = self.origin._replace(serial=self._next_serial)
                segment = new_segment(self.context, origin, vectors, lines, metadata, index, undo)
                if segment.files:
                    self.is_searched = False
                self._write(lambda snapshot, _: self._with_rows(snapshot, ids, segment))
                undo.pop_all()
            return len(ids)

        self._with_room(add)

    def _with_room(self, write: Callable[[], int]) -> int:
        """Tries a write again on a full disk, after the dead rows have gone."""
        try:
            return write()
        except StorageFullError:
            self.merger.purge()
            return write()

    def _with_rows(self, snapshot: Snapshot, ids: Sequence[Id], rows: Segment) -> Change:
        segment = dataclasses.replace(rows, first=self._next_serial)
        self._next_serial = segment.last + 1
        change = with_rows(self._tables, snapshot, ids, segment, self.merger.segments)
        if self._is_centred and snapshot.centre is None:
            return change._replace(snapshot=change.snapshot.centred())
        return change

    def delete(self, ids: Sequence[Id] | None, where: Filter) -> int:
        """Deletes the rows that match, among `ids` if they are given, and says how many there were."""
        self._index_for(where)
        return self._write(
            lambda snapshot, _: without_rows(self._tables, snapshot, snapshot.chosen(ids, where))
        )

    def update(self, ids: Sequence[Id] | None, where: Filter, edit: Edit) -> int:
        """Changes the metadata of the rows that `delete` would take, and says how many there were."""

        def updated(snapshot: Snapshot, undo: contextlib.ExitStack) -> Change:
            updater = Updater(self.context, self._tables, self.origin, edit, undo)
            return updater.applied(snapshot, snapshot.chosen(ids, where))

        self._index_for(where)
        return self._with_room(lambda: self._write(updated))

    def _index_for(self, where: Filter) -> None:
        """Builds the columns that a write needs before it takes the lock."""
        if where != EVERY_ROW:
            with self.reading(trusting=True) as snapshot:
                snapshot.allowed(where)

    def _write(self, write: _Write) -> int:
        """Commits a write. Whoever has the lock commits all that wait, so they share one sync."""
        outcome: Future[int] = Future()
        self._waiting.append((write, outcome))
        with self.writing:
            if not outcome.done():
                self._commit([self._waiting.popleft() for _ in range(len(self._waiting))])
        return outcome.result()

    def _commit(self, batch: list[tuple[_Write, Future[int]]]) -> None:
        try:
            changes = []
            with contextlib.ExitStack() as undo:
                with self.reading(trusting=True) as snapshot:
                    for write, _ in batch:
                        changes.append(write(snapshot, undo))
                        snapshot = changes[-1].snapshot
                statements = [each for change in changes for each in change.statements]
                self._tables.commit(statements, adds=any(x.added or x.updated for x in changes))
                undo.pop_all()
        except Exception as error:
            if len(batch) == 1:
                return batch[0][1].set_exception(error)
            for each in batch:  # each error finds its own write, and a delete passes on a full disk
                self._commit([each])
            return None
        for change in changes:
            if change.added:
                self._footprint.replace_segments([], [change.added])
            for before, after in change.updated:
                self._footprint.replace([before], [after])
        if all(change.only_revises for change in changes):
            self._snapshot = snapshot  # upkeep has nothing to merge or pack
        else:
            self._publish(snapshot)
        self.context.count(writes=len(batch), commits=1)
        for (_, outcome), change in zip(batch, changes, strict=True):
            outcome.set_result(change.rows)
        return None

    def commit_merge(
        self, now: Snapshot, run: range, parts: Sequence[Part], undo: contextlib.ExitStack
    ) -> None:
        """Puts merged parts in place of a run of the current snapshot. The caller holds `writing`."""
        old = now.parts[run.start : run.stop]
        self._tables.commit(self._tables.replace([part.segment for part in old], parts), adds=False)
        undo.pop_all()
        self._footprint.replace(old, parts)
        self._publish(now.replaced(run, *parts))

    def caught_up(self, changed: float) -> None:
        """Notes that upkeep has merged all that had changed by then, and packs a large collection."""
        with self.writing:
            if self.changed == changed:
                self.changed = None
        if self.describe().bytes > _PACKED_AT_ONCE_BYTES:
            self.prepare(may_evict=True)

    def prepare(self, *, may_evict: bool) -> None:
        """Builds the indexes and packs the shards that a search will need."""
        if self._is_centred:
            with self.writing:
                if (centred := self.snapshot().centred()) is not self._snapshot:
                    self._publish(centred)
                    for segment, *_ in centred.parts:
                        self.context.scheduler.forget(segment.cache_id)
        snapshot = self.snapshot()
        packing.pack(self.context, self.origin, snapshot, may_evict=may_evict)
        packing.build_indexes(self.context, self.settings, snapshot)

    def pause(self, locks: contextlib.ExitStack) -> None:
        """Holds off writes and merges for a fork, and reads the rows, which a child could not."""
        locks.enter_context(self.merger.lock)
        locks.enter_context(self.writing)
        if self._snapshot is None:
            with contextlib.suppress(Error):
                self.snapshot()

    def restart_in_child(self) -> None:
        """Forgets what the parent's other threads were doing at a fork."""
        self._waiting.clear()
        self.searches, self.listings = Searches(self), Listings()
        for part in self._snapshot.parts if self._snapshot else ():
            for rows in (part.segment, *part.revisions.runs):
                rows.restart_in_child()

    def drop(self) -> None:
        """Removes the collection. Searches that have begun finish."""
        with self.merger.lock, self.writing:
            if self._dropped:
                raise no_such_collection(self.name)
            self._tables.commit(self._tables.drop(), adds=False)
            self._dropped = True
            self._footprint.release(self._snapshot.parts if self._snapshot else ())
            self._publish(None)
