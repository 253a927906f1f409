"""Queues products until the object store has room for their work in flight."""

import time

from tilemul_workers._machine.locks import Lock
from tilemul_workers._running.run import Run

_POLL_SECONDS = 0.01


class Admission:
    """Large products enter in order, and leave a part of the room that only small ones may use."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._large: dict[object, int] = {}  # bytes by owner, in order of arrival: 0 while it waits
        self._small: dict[object, int] = {}

    def enter(self, owner: object, nbytes: int, room_bytes: int, run: Run) -> None:
        """Waits for room. However it ends, `leave` must follow."""
        while not self._try(owner, nbytes, room_bytes):
            run.check()
            time.sleep(_POLL_SECONDS)

    def _try(self, owner: object, nbytes: int, room_bytes: int) -> bool:
        with self._lock:
            large, small = sum(self._large.values()), sum(self._small.values())
            if nbytes <= room_bytes // 16:
                if fits := not small or large + small + nbytes <= room_bytes:
                    self._small[owner] = nbytes
                return fits
            self._large.setdefault(owner, 0)
            is_next = next(other for other, taken in self._large.items() if not taken) is owner
            if fits := is_next and (not large or large + nbytes <= room_bytes * 3 // 4):
                self._large[owner] = nbytes
            return fits

    def leave(self, owner: object) -> None:
        """It may be repeated."""
        with self._lock:
            self._large.pop(owner, None)
            self._small.pop(owner, None)
