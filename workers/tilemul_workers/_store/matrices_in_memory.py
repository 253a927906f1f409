"""The catalogue without a data folder, where handles take the place of the grace period."""

import functools
import weakref
from collections.abc import Callable

from tilemul._contract.records import MatrixRecord
from tilemul_workers._store.contents import Contents
from tilemul_workers._store.database import Database
from tilemul_workers._store.matrices import Entry, Matrices


class MatricesInMemory(Matrices):
    """Keeps content that has no name for as long as a record of it is alive."""

    def __init__(self, database: Database, contents: Contents) -> None:
        super().__init__(database, contents)
        self._watchers: dict[str, tuple[weakref.ref[MatrixRecord], ...]] = {}  # on one record of each id
        self._due: dict[str, object] = {}  # its keys are the ids that `tidy` has yet to look at

    def keep_for(self, record: MatrixRecord) -> None:
        if entry := self._entries.get(record.id):
            entry.records[id(record)] = weakref.ref(record, functools.partial(entry.records.pop, id(record)))

    def tidy(self, on_dropped: Callable[[object], None]) -> None:
        with self.changing:
            while self._due:
                self._watchers.pop(id := self._due.popitem()[0], None)
                if (entry := self._entries.get(id)) is None or entry.names:
                    continue
                if live := next(filter(None, (ref() for ref in entry.records.copy().values())), None):
                    # Both callbacks are C alone, so neither can swallow Ctrl-C.
                    note = functools.partial(self._due.__setitem__, id)
                    self._watchers[id] = weakref.ref(live, on_dropped), weakref.ref(live, note)
                else:
                    self._unlist(entry)

    def _note_nameless(self, entry: Entry) -> None:
        self._due[entry.content.id] = None

    def _describe(self, entry: Entry, name: str | None) -> MatrixRecord:
        self.keep_for(record := super()._describe(entry, name))
        return record
