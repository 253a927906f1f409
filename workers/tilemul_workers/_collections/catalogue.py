"""The collections by name. Lookups never block, and changes do."""

import contextlib
import time

from tilemul._contract.collections import CollectionRecord, CollectionSettings
from tilemul._contract.errors import ConflictError
from tilemul._contract.names import check_name
from tilemul_workers._collections.collection import StoredCollection, no_such_collection
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.upkeep import Upkeep
from tilemul_workers._collections.words import check_language
from tilemul_workers._machine.locks import Lock
from tilemul_workers._running.scheduler import Scheduler
from tilemul_workers._store.rows import Writer
from tilemul_workers._store.schema import CollectionRow


def settings_of(row: CollectionRow) -> CollectionSettings:
    values = {name: getattr(row, name) for name in CollectionSettings.model_fields}
    return CollectionSettings.model_validate(values | {"dim": row.dim or None})


def _conflict(name: str, own: CollectionSettings) -> ConflictError:
    text = f", text_field {own.text_field!r}, language {own.language}" if own.text_field else ""
    return ConflictError(
        f"the collection {name!r} exists with dim {own.dim}{text}, metric {own.metric} and "
        f"dtype {own.dtype}; drop it, or choose another name"
    )


class Collections:
    """Every collection, with the threads that search and merge them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._changing = Lock()
        self._named: dict[str, StoredCollection] = {}
        for row in context.database.select(CollectionRow):
            self._named[row.name] = StoredCollection(context, row.number, row.name, settings_of(row))
        self.upkeep = Upkeep(context, self.all)

    def __len__(self) -> int:
        return len(self._named)

    def __getitem__(self, name: str) -> StoredCollection:
        if (collection := self._named.get(name)) is None:
            raise no_such_collection(name)
        return collection

    def all(self) -> list[StoredCollection]:
        return list(self._named.values())

    def page(self, limit: int, after: str | None) -> tuple[list[CollectionRecord], str | None]:
        """Lists some collections in the order of their names, and says where the next page starts. Blocks."""
        later = sorted((each for each in self.all() if each.name > (after or "")), key=lambda each: each.name)
        return [each.describe() for each in later[:limit]], later[limit - 1].name if later[limit:] else None

    def create(
        self, name: str, settings: CollectionSettings, key: str = "", *, may_change: bool = True
    ) -> tuple[StoredCollection, bool]:
        """Creates or opens a collection. Also says whether this request, known by `key`, made it.

        One that exists must have these settings. But it keeps a text field that they lack, and with
        `may_change` it gains one that it lacks.
        """
        check_name(name)
        if settings.language is not None:
            check_language(settings.language)
        text = settings.text_field, settings.language
        with self._changing:
            if known := self._named.get(name):
                own = known.settings
                if (own.dim, own.metric, own.dtype) != (settings.dim, settings.metric, settings.dtype):
                    raise _conflict(name, own)
                if settings.text_field and own.text_field and (own.text_field, own.language) != text:
                    raise _conflict(name, own)
                if settings.text_field and not own.text_field and may_change:
                    known.add_text_field(*text)
                return known, known.creation_key == key

            def add(rows: Writer) -> int:
                values = name, settings.dim or 0, settings.metric, settings.dtype, time.time(), *text
                rows.put(CollectionRow(rows.number, *values))
                return rows.number

            number = self.context.database.write(add)
            self._named[name] = collection = StoredCollection(self.context, number, name, settings)
            collection.creation_key = key or None
            return collection, True

    def drop(self, name: str) -> None:
        with self._changing:
            self[name].drop()
            del self._named[name]
        self.context.reap()
        self.context.disk.settle()

    def pause(self, locks: contextlib.ExitStack) -> None:
        """Holds off every change, for a fork, until `locks` is closed."""
        locks.enter_context(self._changing)
        for collection in self.all():
            collection.pause(locks)

    def restart_in_child(self, scheduler: Scheduler) -> None:
        """Replaces the threads and locks that a forked child cannot use."""
        self.context.restart_in_child(scheduler)
        self.upkeep = Upkeep(self.context, self.all)
        for collection in self.all():
            collection.restart_in_child()

    def stop_upkeep(self) -> None:
        self.context.stopped.set()
        self.upkeep.close()

    def close(self) -> None:
        self.stop_upkeep()
        for collection in self.all():
            with collection.searches.batcher.turn:  # the search in hand ends, and later ones are refused
                pass
        self._named = {}
