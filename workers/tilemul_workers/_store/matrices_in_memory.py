"""The catalogue without a data folder, where handles take the place of the grace period."""

import weakref

from tilemul._contract.records import MatrixRecord
from tilemul_workers._machine.interrupts import in_background
from tilemul_workers._store.matrices import Entry, Matrices


class MatricesInMemory(Matrices):
    """Keeps content whose last name has moved away for as long as a record of it is alive."""

    def keep_for(self, record: MatrixRecord) -> None:
        if entry := self._entries.get(record.id):
            entry.records.add(id(record))
            weakref.finalize(record, self._drop_record, entry, id(record)).atexit = False

    def tidy(self) -> None:
        with self.changing:
            for entry in self._prunable():
                self._unlist(entry)

    def _describe(self, entry: Entry, name: str | None) -> MatrixRecord:
        self.keep_for(record := super()._describe(entry, name))
        return record

    def _drop_record(self, entry: Entry, number: int) -> None:
        entry.records.discard(number)
        if not entry.records and entry.content.id in self._in_grace:
            in_background(self.tidy)  # the collector may call this under any lock
