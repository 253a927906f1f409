"""Queues products until the object store has room for their work in flight."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from tilemul_workers._running.run import POLL_SECONDS, Run


class Admission:
    """Large products enter in order, and leave a part of the room that only small ones may use."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._used = {True: 0, False: 0}  # by whether the products are large
        self._line: deque[object] = deque()

    @contextlib.contextmanager
    def admitted(self, nbytes: int, room_bytes: int, run: Run) -> Iterator[None]:
        large, ticket = nbytes > room_bytes // 16, object()

        def fits() -> bool:
            if not large:
                return not self._used[False] or sum(self._used.values()) + nbytes <= room_bytes
            return self._line[0] is ticket and (
                not self._used[True] or self._used[True] + nbytes <= room_bytes * 3 // 4
            )

        with self._changed:
            if large:
                self._line.append(ticket)
            try:
                while not self._changed.wait_for(fits, POLL_SECONDS):
                    run.check()
            finally:
                if large:
                    self._line.remove(ticket)
                    self._changed.notify_all()
            self._used[large] += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._used[large] -= nbytes
                self._changed.notify_all()
