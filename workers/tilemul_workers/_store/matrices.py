"""The catalogue of stored matrices and their names.

Lookups use a copy in memory and never block. A change blocks: it goes to the database first, and to the copy
only once it is on the disk.
"""

import heapq
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import NotFoundError
from tilemul._contract.names import check_name, check_storable, not_stored, still_named
from tilemul._contract.records import Matrix
from tilemul._contract.reports import Pruned
from tilemul_workers._store.contents import Content, Contents
from tilemul_workers._store.disk import Draft
from tilemul_workers._store.folder import Folder

_AFTER_ALL_NAMES = "~"


@dataclass
class _Entry:
    """One content in the catalogue."""

    content: Content
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    nbytes: int
    created: float
    kept: bool = False  # stored without a name, so it stays until its id is deleted
    names: set[str] = field(default_factory=set)

    def describe(self, ref: str | None) -> Matrix:
        return Matrix(
            id=self.content.id,
            name=ref if ref in self.names else min(self.names, default=None),
            names=sorted(self.names),
            shape=self.shape,
            dtype=self.dtype,
            sparse=self.sparse,
            nbytes=self.nbytes,
            created=datetime.fromtimestamp(self.created, UTC),
        )


class Matrices:
    """Which contents are stored, and under which names."""

    def __init__(self, folder: Folder, forget: Callable[[str], None]) -> None:
        self.contents = Contents(folder.matrices, folder.disk, forget)
        self._database, self._disk = folder.database, folder.disk
        self._changing = threading.Lock()  # held for a whole change
        self._lock = threading.Lock()  # held only while the copy is read or written
        self._entries: dict[str, _Entry] = {}  # by id
        self._named: dict[str, _Entry] = {}
        rows = self._database.query(
            "SELECT id, shape, dtype, sparse, nbytes, created, kept, used FROM matrices"
        )
        for id, shape, dtype, sparse, nbytes, created, kept, used in rows:
            content = self.contents.hold(id)
            content.used = used
            self._entries[id] = _Entry(
                content, tuple(json.loads(shape)), dtype, bool(sparse), nbytes, created, bool(kept)
            )
        for name, id in self._database.query("SELECT name, id FROM names"):
            self._named[name] = self._entries[id]
            self._entries[id].names.add(name)
        self._disk.prunable_bytes = lambda: self._file_bytes(self._prunable())

    def __len__(self) -> int:
        return len(self._entries)

    def hold(self, ref: str) -> Content:
        """The content that a name or id stands for now."""
        with self._lock:
            return self.contents.hold(self._find(ref).content.id)

    def is_warm(self, ref: str, id: str) -> bool:
        """Whether a name or id stands for this content, which is mapped and sound. It counts as a use."""
        with self._lock:
            content = self._find(ref).content
        content.used = time.time()
        return content.id == id and content.warm() is not None

    def describe(self, ref: str) -> Matrix:
        with self._lock:
            return self._find(ref).describe(ref)

    def name_of(self, ref: str | None, preferred: str) -> str | None:
        """A name as it is. For an id, `preferred` if that names its content, or else its only name."""
        if ref is None or ":" not in ref:
            return ref
        with self._lock:
            names = self._entries[ref].names if ref in self._entries else set()
            return preferred if preferred in names else min(names) if len(names) == 1 else None

    def totals(self) -> tuple[int, int]:
        """How many items `page` lists, and their bytes. Content with several names counts its bytes once."""
        with self._lock:
            entries = self._entries.values()
            return sum(len(entry.names) or 1 for entry in entries), sum(entry.nbytes for entry in entries)

    def page(self, limit: int, after: str | None, search: str = "") -> tuple[list[Matrix], str | None]:
        """One item for each name, then one for each content without any; and where the next page starts.

        `search` keeps the items whose name, or id for those without one, contains it in any case.
        """
        search = search.lower()
        with self._lock:
            entries = self._named | {
                _AFTER_ALL_NAMES + id: entry for id, entry in self._entries.items() if not entry.names
            }
            wanted = (key for key in entries if key > (after or "") and search in key.lower())
            keys = heapq.nsmallest(limit + 1, wanted)
            items = [entries[key].describe(key) for key in keys[:limit]]
        return items, keys[limit - 1] if len(keys) > limit else None

    def put(self, data: Array | Csr, name: str | None, draft: Draft | None = None) -> Matrix:
        """Stores a matrix, or repairs its file. `draft` spares the copy, where `data` is mapped from one."""
        if name is not None:
            check_name(name)
        check_storable(data.shape)
        content, sparse = self.contents.store(data, draft), isinstance(data, Csr)
        try:
            return self._list(
                _Entry(content, data.shape, data.dtype.name, sparse, data.nbytes, time.time()), name
            )
        finally:
            content.release()

    def put_known(self, ref: str, name: str | None) -> Matrix:
        """As `put`, for content that is stored already."""
        if name is not None:
            check_name(name)
        with self._lock:
            known = self._find(ref)
            content = self.contents.hold(known.content.id)
        try:
            if not content.is_sound():
                raise NotFoundError(
                    f"the file of {content.id} is damaged on the server's disk; upload it again"
                )
            return self._list(
                _Entry(content, known.shape, known.dtype, known.sparse, known.nbytes, time.time()), name
            )
        finally:
            content.release()

    def delete(self, ref: str) -> None:
        with self._changing:
            entry = self._find(ref)
            if ref not in entry.names and entry.names:
                raise still_named(ref, entry.names)
            if ref in entry.names and (len(entry.names) > 1 or entry.kept):
                self._database.write_removal(("DELETE FROM names WHERE name = ?", (ref,)))
                with self._lock:
                    self._named.pop(ref).names.remove(ref)
            else:
                self._unlist(entry)
        self._disk.settle()

    def expire(self, unused_since: float) -> None:
        """Ends the grace period of content whose last name moved away."""
        with self._changing:
            for entry in [entry for entry in self._entries.values() if not (entry.names or entry.kept)]:
                if entry.content.used <= unused_since and entry.content.holders == 1:
                    self._unlist(entry)
                else:
                    with self._database.transaction() as sql:
                        sql.execute(
                            "UPDATE matrices SET used = ?1 WHERE id = ?2 AND used < ?1",
                            (entry.content.used, entry.content.id),
                        )

    def prune(self) -> Pruned:
        """Ends every grace period now, except for content that is in use."""
        with self._changing:
            entries = self._prunable()
            pruned = Pruned(matrices=len(entries), bytes=self._file_bytes(entries))
            for entry in entries:
                self._unlist(entry)
        self._disk.settle()
        return pruned

    def _prunable(self) -> list[_Entry]:
        with self._lock:
            in_grace = (entry for entry in self._entries.values() if not (entry.names or entry.kept))
            return [entry for entry in in_grace if entry.content.holders == 1]

    def _file_bytes(self, entries: list[_Entry]) -> int:
        return sum(self._disk.bytes_of(entry.content.path) for entry in entries)

    def _find(self, ref: str) -> _Entry:
        entry = self._named.get(ref) or self._entries.get(ref)
        if entry is None:
            raise not_stored(ref)
        return entry

    def _list(self, new: _Entry, name: str | None) -> Matrix:
        id, now = new.content.id, time.time()
        with self._changing:
            entry = self._entries.get(id, new)
            previous = self._named.get(name or "")
            with self._database.transaction() as sql:
                sql.execute(
                    "INSERT INTO matrices VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
                    "ON CONFLICT (id) DO UPDATE SET kept = kept OR excluded.kept",
                    (
                        id,
                        json.dumps(new.shape),
                        new.dtype,
                        new.sparse,
                        new.nbytes,
                        new.created,
                        now,
                        not name,
                    ),
                )
                if name:
                    sql.execute("INSERT OR REPLACE INTO names VALUES (?, ?)", (name, id))
                if previous:
                    sql.execute("UPDATE matrices SET used = ? WHERE id = ?", (now, previous.content.id))
            with self._lock:
                if entry is new:
                    self.contents.hold(id)
                    self._entries[id] = new
                if name is None:
                    entry.kept = True
                    return entry.describe(None).model_copy(update={"name": None})
                if previous:
                    previous.names.remove(name)
                    previous.content.used = now
                self._named[name] = entry
                entry.names.add(name)
                return entry.describe(name)

    def _unlist(self, entry: _Entry) -> None:
        self._database.write_removal(
            ("DELETE FROM names WHERE id = ?", (entry.content.id,)),
            ("DELETE FROM matrices WHERE id = ?", (entry.content.id,)),
        )
        with self._lock:
            del self._entries[entry.content.id]
            for name in entry.names:
                del self._named[name]
        entry.content.release()
