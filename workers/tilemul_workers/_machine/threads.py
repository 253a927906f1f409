"""Threads that start after the main thread has returned, and that Ctrl-C cannot wedge.

`ThreadPoolExecutor` offers neither: it refuses work once the interpreter begins to exit, and its locks are
taken in Python code, where an interrupt can leave them held.
"""

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tilemul._contract.float_mode import in_default_mode


def start_thread(name: str, work: Callable[[], object], *, daemon: bool = True) -> None:
    """Returns at once, or raises `MemoryError` if the system has no thread to give.

    `Thread.start` takes such locks too, so it is called from a bare thread, where no signal arrives.
    """
    work = in_default_mode(work)
    thread = threading.Thread(target=work, name=name, daemon=daemon)

    def start() -> None:
        try:
            thread.start()
        except RuntimeError:  # this one was the last
            work()

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError as error:
        raise MemoryError(str(error)) from None


def in_threads(threads: int, function: Callable[[Any], object], parts: Sequence[Any]) -> None:
    """Calls the function with each part, on up to so many threads, this one too. The first error is raised.

    It waits for the parts and not for the threads, so one that never starts does no harm.
    """
    waiting = iter(parts)
    errors: list[Exception] = []
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def work() -> None:
        for part in waiting:
            try:
                if not errors:
                    function(part)
            except Exception as error:
                errors.append(error)
            ended.put(None)

    with contextlib.suppress(MemoryError):
        for _ in range(min(threads, len(parts)) - 1):
            start_thread("tilemul-helper", work)
    work()
    for _ in parts:
        ended.get()
    if errors:
        del errors[1:]
        raise errors.pop()  # or its traceback would hold it in a cycle, with the parts
