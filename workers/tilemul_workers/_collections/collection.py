"""One collection's rows: its current snapshot, and the writes and merges that replace it.

Every change goes to the database first, in one transaction, and is published only once it is on the disk.
All of it blocks.
"""

import contextlib
import dataclasses
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from tilemul._contract.collections import CollectionRecord, CollectionSettings, Id
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import DamagedDataError, Error, NotFoundError, StorageFullError
from tilemul._contract.json_text import to_json
from tilemul._contract.wire.collection_requests import Edit
from tilemul_workers._collections import keywords, merge_policy, products, sealing
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import EVERY_ROW, Filter
from tilemul_workers._collections.labels import Labels, Lines
from tilemul_workers._collections.listings import Listings
from tilemul_workers._collections.origin import Origin
from tilemul_workers._collections.repeats import Repeats
from tilemul_workers._collections.searches import Searches
from tilemul_workers._collections.segment import IdIndex, Segment, hashes_of
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._collections.tables import Statement, Tables
from tilemul_workers._collections.updating import Updater, revised_since
from tilemul_workers._log import log
from tilemul_workers._machine.locks import Lock, RLock
from tilemul_workers._operands.mapping import check_mappings, checked_after

_TRUST_SECONDS = 0.05  # for so long after a look at the files, writes and searches do not look again
_PACKED_AT_ONCE_BYTES = 1 << 20  # a search packs so little without delay
_PACKED_BYTES_A_BYTE = 1.5  # at most, with the 8-bit copy


class _Change(NamedTuple):
    """A write, applied to a snapshot."""

    snapshot: Snapshot
    statements: list[Statement]
    rows: int
    added: Segment | None = None
    updated: Sequence[tuple[Part, Part]] = ()  # before and after

    @property
    def only_revises(self) -> bool:
        return bool(self.updated) and all(before.segment is after.segment for before, after in self.updated)


_Write = Callable[[Snapshot, contextlib.ExitStack], _Change]
"""The stack gives back what the write has taken, unless it is committed."""


def no_such_collection(name: str) -> NotFoundError:
    return NotFoundError(f"no collection is named {name[:140]!r}; create it first, or list the collections")


class StoredCollection:
    """A collection in the store. It holds its files from the start, and reads them on first use."""

    def __init__(self, context: Context, number: int, name: str, settings: CollectionSettings) -> None:
        self.context, self.name, self.settings = context, name, settings
        self.changed: float | None = None  # when, if upkeep has not caught up with it since
        self.is_searched = False  # since the last large upsert; then merged segments are packed in advance
        self.creation_key: str | None = None  # the Idempotency-Key that made it, until a restart
        self.repeats = Repeats()
        self._tables = Tables(context.database, number)
        self._origin = Origin(number, name, settings.metric, settings.text_field, settings.language)
        self._files = {
            first: tuple(map(context.contents.hold, ids)) for first, *ids in self._tables.content_ids()
        }
        self._tail_bytes, self._revised_bytes = self._tables.held_bytes()
        context.disk.count_existing(self._tail_bytes + self._revised_bytes)
        self._keep_room()
        self._snapshot: Snapshot | None = None
        self._trusted_until = 0.0
        self._next_serial = 0
        self._dropped = False
        self._waiting: deque[tuple[_Write, Future[int]]] = deque()
        self._writing = RLock()  # held for a whole change
        self._merging = Lock()  # held for a whole merge, and taken first
        self._in_merge: Sequence[Segment] = ()
        self.searches, self.listings = Searches(self), Listings()

    def describe(self) -> CollectionRecord:
        """Describes the collection without reading a file, so it serves a damaged one too."""
        snapshot, files = self._snapshot, self._files
        file_bytes = sum(content.nbytes for own in files.values() for content in own)
        return CollectionRecord(
            name=self.name,
            **self.settings.model_dump(),
            rows=self._tables.live_rows() if snapshot is None else snapshot.live_rows,
            bytes=file_bytes + self._tail_bytes + self._revised_bytes,
            segments=len(files) + bool(self._tail_bytes) if snapshot is None else len(snapshot.parts),
        )

    def snapshot(self, *, trusting: bool = False) -> Snapshot:
        """The rows now, with their files checked. `trusting` lets a recent check stand."""
        known = self._snapshot
        if (snapshot := self.warm_snapshot(trusting=trusting)) is None:
            with self._writing:
                snapshot = (self._snapshot if known is None else None) or self._read()
            self._trusted_until = time.monotonic() + _TRUST_SECONDS
        return snapshot

    @contextlib.contextmanager
    def reading(self, *, trusting: bool = False) -> Iterator[Snapshot]:
        """The rows now, for a block that reads them. It fails if their files are damaged meanwhile."""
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
            snapshot = self._tables.read(DTYPES[self.settings.dtype], self._files)
        except DamagedDataError:
            raise self._damaged() from None
        self._next_serial = max([self._next_serial, *(part.segment.last + 1 for part in snapshot.parts)])
        self._publish(snapshot := self._centred(snapshot))
        return snapshot

    def _centred(self, snapshot: Snapshot) -> Snapshot:
        return snapshot.centred() if self._is_centred else snapshot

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
        with self._writing:
            self._tables.commit([self._tables.set_text_field(field, language)], adds=True)
            self.settings = self.settings.model_copy(update={"text_field": field, "language": language})
            self._origin = self._origin._replace(text_field=field, language=language)
            self.changed = time.monotonic()

    def upsert(self, ids: Sequence[Id], vectors: Array, metadata: Sequence[bytes]) -> None:
        """The ids are distinct, the vectors of the collection's type, and the metadata JSON objects."""
        if merge_policy.is_behind(self.snapshot(trusting=True)):
            self._catch_up()
        if not ids:
            return
        lines, index = Lines.of(map(to_json, ids)), IdIndex.of(hashes_of(ids))
        self._with_room(lambda: self._add(ids, vectors, lines, metadata, index))

    def _with_room(self, write: Callable[[], int]) -> int:
        """Tries a write again on a full disk, after the dead rows have gone."""
        try:
            return write()
        except StorageFullError:
            self._purge()
            return write()

    def _add(
        self, ids: Sequence[Id], vectors: Array, id_lines: Lines, metadata: Sequence[bytes], index: IdIndex
    ) -> int:
        contents, label_bytes = (
            self.context.contents,
            9 * len(ids) + len(id_lines.text) + sum(map(len, metadata)),
        )
        with contextlib.ExitStack() as undo:
            if vectors.nbytes + label_bytes > merge_policy.MOST_UNSEALED_BYTES:
                self.context.reap()
                self.context.disk.settle()
                origin, stream = (
                    self._origin._replace(serial=self._next_serial),
                    sealing.LabelStream.of(id_lines, metadata),
                )
                segment = sealing.sealed(
                    self.context, origin, contents.store(contents.owned(vectors)), stream, index
                )
                self.is_searched = False
                for content in segment.files:
                    undo.callback(content.release)
            else:
                labels = Labels(np.arange(len(ids)), id_lines, Lines.of(metadata))
                segment = Segment(0, vectors.copy(), index, labels=labels)
                self.context.disk.take(segment.nbytes)
                undo.callback(self.context.disk.give_back, segment.nbytes)
            self._write(lambda snapshot, _: self._with_rows(snapshot, ids, segment))
            undo.pop_all()
        return len(ids)

    def _with_rows(self, snapshot: Snapshot, ids: Sequence[Id], rows: Segment) -> _Change:
        segment = dataclasses.replace(rows, first=self._next_serial)
        self._next_serial = segment.last + 1
        found = snapshot.find(ids, segment.index)
        snapshot, statements, *_ = self._without_rows(snapshot, found[found >= 0])
        count, part = len(snapshot.parts), Part(segment)
        last, run = snapshot.parts[-1] if count else None, range(count, count)
        if last and not segment.files and merge_policy.can_grow(last) and last.segment not in self._in_merge:
            joined, run = Segment.joined([last.segment, segment]), range(count - 1, count)
            part = Part.of(joined, np.append(last.mask(), part.mask())) if last.dead_rows else Part(joined)
            part = part._replace(revisions=dataclasses.replace(last.revisions, known_groups={}))
        snapshot = snapshot.replaced(run, part)
        snapshot = self._centred(snapshot) if snapshot.centre is None else snapshot
        return _Change(snapshot, [*statements, self._tables.add(segment)], len(ids), segment)

    def _without_rows(self, snapshot: Snapshot, positions: Array) -> _Change:
        if not len(positions):
            return _Change(snapshot, [], 0)
        statements = self._tables.mark_dead(snapshot.serials(positions))
        return _Change(snapshot.without(positions), statements, len(positions))

    def delete(self, ids: Sequence[Id] | None, where: Filter) -> int:
        """Deletes the rows that match, among `ids` if they are given, and says how many there were."""
        self._index_for(where)
        return self._write(lambda snapshot, _: self._without_rows(snapshot, snapshot.chosen(ids, where)))

    def update(self, ids: Sequence[Id] | None, where: Filter, edit: Edit) -> int:
        """Changes the metadata of the rows that `delete` would take, and says how many there were."""

        def updated(snapshot: Snapshot, undo: contextlib.ExitStack) -> _Change:
            updater = Updater(self.context, self._tables, self._origin, edit, undo)
            positions, parts, statements = snapshot.chosen(ids, where), dict[int, Part](), list[Statement]()
            for number, _, rows in snapshot.by_part(positions):
                parts[number], own = updater.updated(snapshot.parts[number], rows)
                statements += own
            pairs = [(snapshot.parts[number], part) for number, part in parts.items()]
            return _Change(snapshot.updated(parts), statements, len(positions), updated=pairs)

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
        with self._writing:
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
            self._count_stored([change.added] if change.added else [], [])
            for before, after in change.updated:
                self._count_updated(before, after)
        if all(change.only_revises for change in changes):
            self._snapshot = snapshot  # upkeep has nothing to merge or pack
        else:
            self._publish(snapshot)
        self.context.count(writes=len(batch), commits=1)
        for (_, outcome), change in zip(batch, changes, strict=True):
            outcome.set_result(change.rows)
        return None

    def _count_updated(self, before: Part, after: Part) -> None:
        more_bytes = after.revisions.nbytes - before.revisions.nbytes  # the update has taken those
        self._revised_bytes += more_bytes
        self.context.disk.give_back(max(0, -more_bytes))
        if after.segment is not before.segment:
            self._count_stored([after.segment], [before.segment])
            if before.segment.files:
                self.context.retire(before.segment)

    def _count_stored(self, added: Sequence[Segment], removed: Sequence[Segment]) -> None:
        """Notes what the database lists now."""
        freed_bytes = sum(segment.nbytes for segment in removed if not segment.files)
        self._tail_bytes += sum(segment.nbytes for segment in added if not segment.files) - freed_bytes
        self.context.disk.give_back(freed_bytes)
        if removed or any(segment.files for segment in added):
            gone = {segment.first for segment in removed}
            kept = {first: files for first, files in self._files.items() if first not in gone}
            self._files = kept | {segment.first: segment.files for segment in added if segment.files}
            self._keep_room()

    def _keep_room(self) -> None:
        """Has the disk leave room to write the largest segment again without its dead rows."""
        largest = max((sum(content.nbytes for content in own) for own in self._files.values()), default=0)
        self.context.disk.keep_free(self._origin.collection, int(largest * (1 - merge_policy.DEAD_SHARE)))

    def merge(self, choose: Callable[[Snapshot], range | None] = merge_policy.next_merge) -> bool:
        """Writes the chosen segments again as one, without dead rows. False if none was chosen.

        Writes go on meanwhile. The rows that they kill or update are dead or revised in the new segment.
        """
        with self._merging:
            if not choose(self.snapshot(trusting=True)):
                return False
            with self._writing:
                before = self.snapshot()
                if not (run := choose(before)):
                    return False
                self._in_merge = [before.parts[at].segment for at in run]
            try:
                with self.reading(trusting=True):
                    self._merge(before, run)
            finally:
                self._in_merge = ()
        self.context.count(merges=1)
        return True

    def _merge(self, before: Snapshot, run: range) -> None:
        old, segments = Snapshot(before.parts[run.start : run.stop]), self._in_merge
        with contextlib.ExitStack() as undo:
            new = [sealing.merged(self.context, self._origin, old)] if old.live_rows else []
            for segment in new:
                undo.callback(self.context.retire, segment)
                keywords.carry_over(old, segment, self.settings)
                check_mappings(old.mappings)
                for content in (content for source in segments for content in source.files):
                    content.check_again()  # or decay that shows in no `stat` would get a hash of its own
                if self.is_searched:
                    self._pack(before.replaced(run, Part(segment)))
            with self._writing:
                now = self.snapshot(trusting=True)
                if [part.segment for part in now.parts[run.start : run.stop]] != segments:
                    return  # it was read from the disk again, or an update has written new labels
                current = now.parts[run.start : run.stop]
                live = np.concatenate(
                    [x.mask()[was.mask()] for was, x in zip(old.parts, current, strict=True)]
                )
                parts = [Part.of(segment, live, revised_since(old.parts, current)) for segment in new]
                self._tables.commit(self._tables.replace(segments, parts), adds=False)
                undo.pop_all()
                self._count_stored(new, segments)
                freed_bytes = sum(x.revisions.nbytes for x in current) - sum(
                    x.revisions.nbytes for x in parts
                )
                self._revised_bytes -= freed_bytes
                self.context.disk.give_back(freed_bytes)
                self._publish(now.replaced(run, *parts))
        for segment in segments:
            if segment.files:
                self.context.retire(segment)

    def _catch_up(self) -> None:
        """A writer that outruns the background merges does them itself."""
        with contextlib.suppress(StorageFullError):
            while self.merge(
                lambda now: merge_policy.next_merge(now) if merge_policy.is_behind(now) else None
            ):
                self.context.reap()
                self.context.disk.settle()

    def _purge(self) -> None:
        """Gives back the room of the dead rows now, as far as the disk allows."""
        with contextlib.suppress(StorageFullError):
            for _ in range(len(self.snapshot().parts)):
                if not self.merge(merge_policy.to_free):
                    break
                self.context.reap()

    def caught_up(self, changed: float) -> None:
        """Notes that upkeep has merged all that had changed by then, and packs a large collection."""
        with self._writing:
            if self.changed == changed:
                self.changed = None
        if self.describe().bytes > _PACKED_AT_ONCE_BYTES:
            self.prepare(may_evict=True)

    def prepare(self, *, may_evict: bool) -> None:
        """Builds the indexes and packs the shards that a search will need."""
        if self._is_centred:
            with self._writing:
                if (centred := self.snapshot().centred()) is not self._snapshot:
                    self._publish(centred)
                    for segment, *_ in centred.parts:
                        self.context.scheduler.forget(segment.cache_id)
        snapshot = self.snapshot()
        self._pack(snapshot, may_evict=may_evict)
        for part in snapshot.parts:
            self.context.check_running()
            part.segment.columns()
            if self.settings.text_field is not None:
                keywords.shards_of(part, self.settings)

    def _pack(self, snapshot: Snapshot, *, may_evict: bool = True) -> None:
        cache = self.context.scheduler.cache_info()
        room_bytes = cache.budget_bytes - (0 if may_evict else cache.bytes)
        if (
            self.settings.dim
            and snapshot.parts
            and snapshot.matrix.nbytes * _PACKED_BYTES_A_BYTE <= room_bytes
        ):
            try:
                query, options = (
                    snapshot.parts[0].segment.vectors[:1].copy(),
                    {"metric": self.settings.metric, "top_k": 10},
                )
                products.best(self.context, snapshot, query, options, None, self.context.check_running)
            except Error as error:  # the first search will do it instead
                log(logging.DEBUG, "could not pack a collection", collection=self.name, error=str(error))

    def pause(self, locks: contextlib.ExitStack) -> None:
        """Holds off writes and merges for a fork, and reads the rows, which a child could not."""
        locks.enter_context(self._merging)
        locks.enter_context(self._writing)
        if self._snapshot is None:
            with contextlib.suppress(Error):
                self.snapshot()

    def restart_in_child(self) -> None:
        """Forgets what the parent's other threads were doing at a fork."""
        self._waiting.clear()
        self.searches, self.listings = Searches(self), Listings()
        for part in self._snapshot.parts if self._snapshot else ():
            for rows in (part.segment, *part.revisions.runs):
                rows.parsing = RLock()

    def drop(self) -> None:
        """Searches that have begun finish."""
        with self._merging, self._writing:
            if self._dropped:
                raise no_such_collection(self.name)
            self._tables.commit(self._tables.drop(), adds=False)
            self._dropped, files, self._files = True, self._files, {}
            self.context.disk.give_back(self._tail_bytes + self._revised_bytes)
            self._keep_room()
            for segment, *_ in self._snapshot.parts if self._snapshot else ():
                if files.pop(segment.first, None):
                    self.context.retire(segment)
            self._publish(None)
            for own in files.values():
                for content in own:
                    content.release()
