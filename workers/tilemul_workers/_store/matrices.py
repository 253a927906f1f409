"""The catalogue of stored matrices and their names.

Lookups use a copy in memory and never block. A change blocks: it goes to the database first, and to the copy
only once it is on the disk.
"""

import functools
import heapq
import json
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tilemul._contract.csr import Csr
from tilemul._contract.errors import ConflictError, NotFoundError
from tilemul._contract.kinds import AnyMatrix, stored_type, type_members
from tilemul._contract.names import check_name, check_storable, not_stored
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import Pruned
from tilemul_workers._machine.locks import Lock, RLock
from tilemul_workers._operands.operand import Operand
from tilemul_workers._store.contents import Content, Contents
from tilemul_workers._store.database import Database
from tilemul_workers._store.disk import Draft
from tilemul_workers._store.rows import Writer
from tilemul_workers._store.schema import MatrixRow, NameRow

_AFTER_ALL_NAMES = "~"

_Check = Callable[[str | None], None]
"""Is told which id a name stands for, if any, at the moment of a change. It may raise to prevent that."""


@dataclass
class Entry:
    """One content in the catalogue."""

    content: Content
    shape: tuple[int, ...]
    dtype: str  # a `stored_type`
    sparse: bool
    nbytes: int
    created: float = field(default_factory=time.time)
    kept: bool = False  # stored without a name, so it stays until its id is deleted
    names: set[str] = field(default_factory=set)
    records: dict[int, weakref.ref[MatrixRecord]] = field(default_factory=dict)  # the live ones, in memory

    @property
    def is_unused(self) -> bool:
        """True if only the catalogue holds it."""
        return self.content.holders == 1


def _note_use(id: str, used: float, rows: Writer) -> None:
    if (row := rows.get(MatrixRow, id)) and row.used < used:
        rows.put(row._replace(used=used))


class Matrices:
    """The catalogue of which contents are stored, and under which names."""

    def __init__(self, database: Database, contents: Contents) -> None:
        self.contents, self._database = contents, database
        self.changing = Lock()  # held for a whole change
        self._lock = RLock()  # held only while the copy is read or written
        self._entries: dict[str, Entry] = {}  # by id
        self._named: dict[str, Entry] = {}
        for id, shape, dtype, sparse, nbytes, created, used, kept in database.select(MatrixRow):
            content = self.contents.hold(id)
            content.used = used
            self._entries[id] = Entry(
                content, tuple(json.loads(shape)), dtype, bool(sparse), nbytes, created, bool(kept)
            )
        for name, id in database.select(NameRow):
            self._named[name] = self._entries[id]
            self._entries[id].names.add(name)
        # The entries whose last name has moved away, by id.
        self._in_grace = {id: x for id, x in self._entries.items() if not (x.names or x.kept)}

    def __len__(self) -> int:
        return len(self._entries)

    def hold(self, ref: str) -> Content:
        """Holds the content that a name or id stands for now."""
        with self._lock:
            return self.contents.hold(self._find(ref).content.id)

    def operand(self, ref: str) -> Operand:
        """The matrix that a name or id stands for now. It stays readable if it is deleted."""
        content = self._find(ref).content
        content.used = time.time()
        if operand := content.warm():
            return operand
        with self.hold(ref) as content:
            return content.load()

    def describe(self, ref: str) -> MatrixRecord:
        with self._lock:
            entry = self._find(ref)
            return self._describe(entry, ref if ref in entry.names else min(entry.names, default=None))

    def keep_for(self, record: MatrixRecord) -> None:
        """Keeps the content for as long as this record is alive, in a store that has no grace period."""

    def tidy(self, on_dropped: Callable[[object], None]) -> None:
        """Removes the content that only records kept. `on_dropped` hears when there may be more."""

    def name_of(self, ref: str | None, preferred: str) -> str | None:
        """The name to show for `ref`. For an id: `preferred` if that names it, or else its only name."""
        if ref is None or ":" not in ref:
            return ref
        with self._lock:
            names = self._entries[ref].names if ref in self._entries else set()
            return preferred if preferred in names else min(names) if len(names) == 1 else None

    def totals(self) -> tuple[int, int]:
        """Counts the items that `page` lists, and their bytes. Content with several names weighs once."""
        with self._lock:
            entries = self._entries.values()
            return sum(len(entry.names) or 1 for entry in entries), sum(entry.nbytes for entry in entries)

    def page(self, limit: int, after: str | None, search: str = "") -> tuple[list[MatrixRecord], str | None]:
        """Lists the names, then the contents without any. Also returns where the next page starts.

        `search` keeps the items whose name, or id for those without one, contains it in any case.
        """
        search = search.lower()
        with self._lock:
            entries = self._named | {
                _AFTER_ALL_NAMES + id: entry for id, entry in self._entries.items() if not entry.names
            }
            wanted = (key for key in entries if key > (after or "") and search in key.lower())
            keys = heapq.nsmallest(limit + 1, wanted)
            items = [
                self._describe(entries[key], key if key in self._named else None) for key in keys[:limit]
            ]
        return items, keys[limit - 1] if len(keys) > limit else None

    def put(
        self, data: AnyMatrix, name: str | None, draft: Draft | None = None, check: _Check | None = None
    ) -> MatrixRecord:
        """Takes a matrix over, or repairs its file. `draft` spares the copy, if `data` lies in one."""
        if name is not None:
            check_name(name)
        check_storable(data.shape)
        with self.contents.store(data, draft) as content:
            return self._list(
                Entry(content, data.shape, stored_type(data), isinstance(data, Csr), data.nbytes), name, check
            )

    def put_known(self, ref: str, name: str | None, check: _Check | None = None) -> MatrixRecord:
        """Names or keeps content that is stored already, as `put` would."""
        if name is not None:
            check_name(name)
        with self._lock:
            known = self._find(ref)
            content = self.contents.hold(known.content.id)
        with content:
            if not content.is_sound():
                raise NotFoundError(f"the file of {content.id} is damaged on the disk; store it again")
            return self._list(
                Entry(content, known.shape, known.dtype, known.sparse, known.nbytes), name, check
            )

    def delete(self, ref: str, check: _Check | None = None) -> None:
        with self.changing:
            entry = self._find(ref)
            if check:
                check(entry.content.id)
            if ref not in entry.names and entry.names:
                names = ", ".join(sorted(entry.names)[:20])
                raise ConflictError(f"{ref} is still named {names}; delete each name instead")
            if ref in entry.names and (len(entry.names) > 1 or entry.kept):
                self._database.write_removal(lambda rows: rows.delete(NameRow, "WHERE name = ?", ref))
                with self._lock:
                    self._named.pop(ref).names.remove(ref)
                    if not entry.names:
                        self._note_nameless(entry)
            else:
                self._unlist(entry)
        self.contents.space.settle()

    def expire(self, unused_since: float) -> None:
        """Ends the grace period of content whose last name moved away."""
        with self.changing:
            for entry in list(self._in_grace.values()):
                if entry.content.used <= unused_since and entry.is_unused:
                    self._unlist(entry)
                else:
                    self._database.write(functools.partial(_note_use, entry.content.id, entry.content.used))

    def prune(self) -> Pruned:
        """Ends every grace period now, except for content that is in use."""
        with self.changing:
            entries = self._prunable()
            pruned = Pruned(matrices=len(entries), bytes=self.prunable_bytes())
            for entry in entries:
                self._unlist(entry)
        self.contents.space.settle()
        return pruned

    def prunable_bytes(self) -> int:
        return sum(entry.content.nbytes for entry in self._prunable())

    def restart_in_child(self, forget: Callable[[str], None]) -> None:
        """Replaces the locks that the parent's other threads may have held at a fork."""
        self._lock = RLock()
        self.contents.restart_in_child(forget)

    def close(self) -> None:
        """Frees the memory of every matrix."""
        with self.changing, self._lock:
            self._in_grace.clear()
        self.contents.close()

    def _prunable(self) -> list[Entry]:
        with self._lock:
            return [entry for entry in self._in_grace.values() if entry.is_unused]

    def _describe(self, entry: Entry, name: str | None) -> MatrixRecord:
        return MatrixRecord(
            id=entry.content.id,
            name=name,
            names=sorted(entry.names),
            shape=entry.shape,
            **type_members(entry.dtype),
            sparse=entry.sparse,
            nbytes=entry.nbytes,
            created=datetime.fromtimestamp(entry.created, UTC),
        )

    def _find(self, ref: str) -> Entry:
        entry = self._named.get(ref) or self._entries.get(ref)
        if entry is None:
            raise not_stored(ref)
        return entry

    def _list(self, new: Entry, name: str | None, check: _Check | None) -> MatrixRecord:
        id, now = new.content.id, time.time()
        row = MatrixRow(id, json.dumps(new.shape), new.dtype, new.sparse, new.nbytes, new.created, now, False)

        def change(rows: Writer) -> None:
            known = rows.get(MatrixRow, id) or row
            rows.put(known._replace(kept=known.kept or not name))
            if name:
                rows.put(NameRow(name, id))
            if previous:
                _note_use(previous.content.id, now, rows)

        with self.changing:
            entry = self._entries.get(id, new)
            previous = self._named.get(name or "")
            if check:
                check(previous.content.id if previous else None)
            self._database.write(change)
            with self._lock:
                if entry is new:
                    self.contents.hold(id)
                    self._entries[id] = new
                if name is None:
                    entry.kept = True
                    if not entry.names:
                        self._note_nameless(entry)
                else:
                    self._move_name(name, entry, now)
                self._in_grace.pop(id, None)
                return self._describe(entry, name)

    def _move_name(self, name: str, entry: Entry, now: float) -> None:
        if previous := self._named.get(name):
            previous.names.remove(name)
            previous.content.used = now
            if not previous.names:
                self._note_nameless(previous)
        self._named[name] = entry
        entry.names.add(name)

    def _note_nameless(self, entry: Entry) -> None:
        if not entry.kept:
            self._in_grace[entry.content.id] = entry

    def _unlist(self, entry: Entry) -> None:
        def change(rows: Writer) -> None:
            for kind in (NameRow, MatrixRow):
                rows.delete(kind, "WHERE id = ?", entry.content.id)

        self._database.write_removal(change)
        with self._lock:
            del self._entries[entry.content.id]
            self._in_grace.pop(entry.content.id, None)
            for name in entry.names:
                del self._named[name]
        entry.content.release()
