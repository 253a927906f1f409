"""Locks that Ctrl-C cannot leave held by a `with` statement.

Python 3.14 looks for signals after a built-in `__enter__` has returned, and before the block begins. Other
versions do not, and get their own locks.
"""

import operator
import sys
import threading
from typing import TYPE_CHECKING, Any


class _Exit(property):
    """Gives `with` the built-in `__exit__`, before which no signal is handled. `ExitStack` calls this one."""

    def __call__(self, lock: "_Guarded", *_: object) -> None:
        lock.release()


class _Guarded:
    """A lock whose `__enter__` acquires it in a loop's step, after which Python does not look for signals."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._acquiring = lock, iter(lock.acquire, None)
        self.acquire, self.release, self.locked = lock.acquire, lock.release, lock.locked

    def __enter__(self) -> None:
        for _ in self._acquiring:
            return

    __exit__ = _Exit(operator.attrgetter("_lock.__exit__"))


if TYPE_CHECKING or sys.version_info[:2] != (3, 14):
    from threading import Lock as Lock, RLock as RLock
else:

    def Lock():
        return _Guarded(threading.Lock())

    def RLock():
        return _Guarded(threading.RLock())
