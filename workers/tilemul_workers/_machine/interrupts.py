"""Runs work out of reach of Ctrl-C, which Python raises on the main thread alone.

`Thread.start` takes locks, which an interrupt could leave held and a finalizer may not wait for. So a bare
thread from `_thread`, which needs none, starts the real one.
"""

import _thread
import threading
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def in_background(work: Callable[[], object]) -> None:
    """Starts the work on a thread of its own. It takes no lock, so a finalizer may call it."""
    _thread.start_new_thread(threading.Thread(target=work, name="tilemul-tidy", daemon=True).start, ())


def uninterrupted(work: Callable[[], _T]) -> _T:
    """Does all of the work or none of it. Ctrl-C is raised after it, and a second Ctrl-C at once."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[_T] = []
    errors: list[BaseException] = []
    running, finished, is_wanted = threading.Lock(), threading.Lock(), True

    def run() -> None:
        with running:
            try:
                if is_wanted:
                    results.append(work())
            except BaseException as error:
                errors.append(error)
        finished.release()

    def start() -> None:
        try:
            thread.start()
        except RuntimeError as error:  # the system has no thread to spare
            errors.append(error)
            finished.release()

    thread = threading.Thread(target=run, name="tilemul-write", daemon=True)
    finished.acquire()
    try:
        try:
            _thread.start_new_thread(start, ())
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            return work()
        finished.acquire()
    finally:
        is_wanted = False
        with running:
            pass
    if errors:
        raise errors.pop()
    thread.join()
    return results.pop()
