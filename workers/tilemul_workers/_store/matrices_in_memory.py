"""The catalogue without a data folder, where handles take the place of the grace period."""

import functools
import weakref
from collections.abc import Callable

from tilemul._contract.records import MatrixRecord
from tilemul_workers._store.matrices import Entry, Matrices


class MatricesInMemory(Matrices):
    """Keeps content whose last name has moved away for as long as a record of it is alive."""

    def keep_for(self, record: MatrixRecord) -> None:
        if entry := self._entries.get(record.id):
            entry.records[id(record)] = weakref.ref(record, functools.partial(entry.records.pop, id(record)))

    def tidy(self, on_dropped: Callable[[object], None]) -> None:
        with self.changing:
            live = [ref() for entry in self._in_grace.values() for ref in entry.records.copy().values()]
            self._watchers = [weakref.ref(record, on_dropped) for record in live if record is not None]
            del live
            for entry in self._prunable():
                self._unlist(entry)

    def _describe(self, entry: Entry, name: str | None) -> MatrixRecord:
        self.keep_for(record := super()._describe(entry, name))
        return record
