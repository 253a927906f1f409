"""The embedded library's stored matrices and their names, by the server's rules but in memory.

Content whose last name has moved away has no grace period here. It stays for as long as a handle holds it.
"""

import collections
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tilemul._contract.content_id import content_id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.names import check_name, check_storable, not_stored, still_named
from tilemul._contract.records import MatrixRecord
from tilemul_workers._operands.operand import Operand


@dataclass(eq=False)
class Entry:
    """One content. Nobody may change its data."""

    id: str
    operand: Operand | None  # None once it is deleted, so that a stale handle holds no memory
    record: MatrixRecord
    names: set[str] = field(default_factory=set)

    def describe(self, name: str | None) -> MatrixRecord:
        return self.record.model_copy(update={"name": name, "names": sorted(self.names)})


class Catalogue:
    """Finding takes no lock. Changes take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._by_id: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._named: dict[str, Entry] = {}
        self._kept: dict[str, Entry] = {}  # by id: stored without a name, so it stays until it is deleted
        self._gone: collections.deque[str] = collections.deque()

    def find(self, ref: str) -> Entry:
        entry = self._named.get(ref) or self._by_id.get(ref)
        if entry is None:
            raise not_stored(ref)
        return entry

    def operand(self, ref: str) -> Operand:
        operand = self.find(ref).operand
        if operand is None:
            raise not_stored(ref)
        return operand

    def listing(self) -> list[tuple[str | None, Entry]]:
        """Each name in order, and then each content that has none."""
        with self.lock:
            nameless = [(None, entry) for _, entry in sorted(self._by_id.items()) if not entry.names]
            return [*sorted(self._named.items()), *nameless]

    def put(self, data: Array | Csr, name: str | None) -> Entry:
        """Takes the data over."""
        check_storable(data.shape)
        id = content_id(data)
        record = MatrixRecord(
            id=id,
            name=None,
            names=[],
            shape=data.shape,
            dtype=data.dtype.name,
            sparse=isinstance(data, Csr),
            nbytes=data.nbytes,
            created=datetime.now(UTC),
        )
        entry = Entry(id, Operand(data, id), record)
        weakref.finalize(entry, self._gone.append, id).atexit = False
        return self.name(entry, name)

    def name(self, entry: Entry, name: str | None) -> Entry:
        """Lists the entry, or one with its id that is listed already. A name in use moves to it."""
        if name is not None:
            check_name(name)
        with self.lock:
            entry = self._by_id.setdefault(entry.id, entry)
            if name is None:
                self._kept[entry.id] = entry
                return entry
            if previous := self._named.get(name):
                previous.names.remove(name)
            self._named[name] = entry
            entry.names.add(name)
        return entry

    def delete(self, ref: str) -> None:
        with self.lock:
            entry = self.find(ref)
            if ref in entry.names:
                self._named.pop(ref).names.remove(ref)
                if entry.names or entry.id in self._kept:
                    return
            elif entry.names:
                raise still_named(ref, entry.names)
            self._kept.pop(entry.id, None)
            self._by_id.pop(entry.id).operand = None
            self._gone.append(entry.id)

    def clear(self) -> None:
        with self.lock:
            for entry in self._by_id.values():
                entry.operand = None
            for table in (self._by_id, self._named, self._kept):
                table.clear()

    def take_gone(self) -> Iterator[str]:
        """The ids that went since the last call. They wait, as a finalizer may not take the cache's lock."""
        with self.lock:
            gone = [self._gone.popleft() for _ in range(len(self._gone))]
        return (id for id in gone if id not in self._by_id)
