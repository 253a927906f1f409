"""The background thread that reads collections after a start, and seals, merges and packs them."""

import logging
import threading
import time
import traceback
from collections.abc import Callable

from tilemul._contract.errors import Error, NotFoundError, StorageFullError
from tilemul_workers._collections.collection import StoredCollection
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.merge_policy import QUIET_DEAD_SHARE, to_free, to_purge
from tilemul_workers._log import log
from tilemul_workers._machine import heap
from tilemul_workers._machine.locks import Lock

_TICK_SECONDS = 0.1
_QUIET_SECONDS = 0.5  # packing waits for such a pause in the writes, so that it does not slow a load
_RETRY_SECONDS = 10


class Upkeep:
    """The thread that gives each collection that has changed one merge at a time, in turn."""

    def __init__(self, context: Context, collections: Callable[[], list[StoredCollection]]) -> None:
        self._context, self._collections = context, collections
        self._has_caught_up = False
        self._starting = Lock()
        self._thread: threading.Thread | None = None

    def start(self, *, warm: bool = True) -> None:
        """Starts the thread, unless it runs already. With `warm`, it first reads every collection."""
        with self._starting:
            if self._thread is None and not self._context.stopped.is_set():
                self._thread = threading.Thread(None, self._run, "tilemul-upkeep", [warm], daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Waits for the merge in hand. The context must be stopped."""
        with self._starting:
            if self._thread is not None:
                self._thread.join()

    def _run(self, warm: bool) -> None:
        for collection in self._collections() if warm else ():
            self._attempt(collection, self._warm)
        is_busy = False
        while not self._context.stopped.wait(0 if is_busy else _TICK_SECONDS):
            if self._has_caught_up:  # a tick ago, so a search that shared the packing has let go too
                self._has_caught_up = False
                heap.trim()
            is_busy = False
            for collection in self._collections():
                if collection.changed is not None and collection.changed <= time.monotonic():
                    is_busy |= self._attempt(collection, self._step)
            self._context.reap()

    def _warm(self, collection: StoredCollection) -> bool:
        collection.prepare(may_evict=False)
        return False

    def _step(self, collection: StoredCollection) -> bool:
        """Does a collection's next piece of upkeep. Returns True if that was a merge."""
        changed = collection.changed or 0
        try:
            if collection.merger.merge():
                return True
        except StorageFullError:
            if collection.merger.merge(to_free):
                return True
            raise
        if time.monotonic() - changed > _QUIET_SECONDS:
            if collection.is_searched and collection.merger.merge(
                lambda now: to_purge(now, QUIET_DEAD_SHARE)
            ):
                return True
            collection.caught_up(changed)
            self._has_caught_up = True
        return False

    def _attempt(self, collection: StoredCollection, work: Callable[[StoredCollection], bool]) -> bool:
        try:
            self._context.check_running()
            return work(collection)
        except NotFoundError:
            pass  # it was dropped meanwhile
        except Exception as error:
            collection.changed = time.monotonic() + _RETRY_SECONDS
            cause = str(error) if isinstance(error, Error | OSError) else traceback.format_exc()
            if not self._context.stopped.is_set():
                log(logging.WARNING, "could not merge or pack", collection=collection.name, error=cause)
        return False
