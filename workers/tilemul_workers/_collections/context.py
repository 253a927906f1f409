"""What all collections share: the store, the scheduler, and the counts that `/metrics` shows."""

import queue
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field

from tilemul._contract.errors import UnavailableError
from tilemul_workers._collections.segment import Segment
from tilemul_workers._machine.locks import RLock
from tilemul_workers._running.scheduler import Scheduler
from tilemul_workers._store.contents import Content, Contents
from tilemul_workers._store.database import Database
from tilemul_workers._store.space import Space

COUNTS = {
    "writes": "Upserts, updates and deletes in collections.",
    "commits": "The transactions that those shared.",
    "searches": "Searches of collections.",
    "passes": "The products that searches shared.",
    "merges": "Times that segments were sealed, merged or cleared of dead rows.",
}


@dataclass(eq=False)
class Context:
    """The parts of the library that collections use."""

    database: Database
    disk: Space
    contents: Contents
    scheduler: Scheduler
    max_result_bytes: int
    deadline_seconds: float | None = None
    counts: Counter[str] = field(default_factory=Counter)
    stopped: threading.Event = field(default_factory=threading.Event)
    _counting: RLock = field(default_factory=RLock)
    _unused: queue.SimpleQueue[tuple[str, tuple[Content, ...]]] = field(default_factory=queue.SimpleQueue)

    def restart_in_child(self, scheduler: Scheduler) -> None:
        self.scheduler, self.stopped, self._counting = scheduler, threading.Event(), RLock()

    def count(self, **counts: int) -> None:
        with self._counting:
            self.counts.update(counts)

    def check_running(self) -> None:
        if self.stopped.is_set():
            raise UnavailableError("the server is stopping; try again when it is back", retry_after=1)

    def retire(self, segment: Segment) -> None:
        """Has `reap` release a segment's files and shards, once no snapshot refers to it."""
        # The collector may call this under any lock, so it only makes a note.
        weakref.finalize(segment, self._unused.put, (segment.cache_id, segment.files)).atexit = False

    def reap(self) -> None:
        """Lets go of the retired segments that nothing reads any more."""
        while not self._unused.empty():
            try:
                cache_id, files = self._unused.get_nowait()
            except queue.Empty:
                return
            for content in files:
                content.release()
            if not files:
                self.scheduler.forget(cache_id)
