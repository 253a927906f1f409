"""Threads that start after the main thread has returned, and that Ctrl-C cannot wedge.

`ThreadPoolExecutor` offers neither: it refuses work once the interpreter begins to exit, and its locks are
taken in Python code, where an interrupt can leave them held.
"""

import _thread
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tilemul._contract.float_mode import in_default_mode


def start_thread(name: str, work: Callable[[], object], *, daemon: bool = True) -> None:
    """Returns at once. `Thread.start` takes such locks too, so it is called where no signal arrives."""
    _thread.start_new_thread(
        threading.Thread(target=in_default_mode(work), name=name, daemon=daemon).start, ()
    )


def in_threads(threads: int, function: Callable[[Any], object], parts: Sequence[Any]) -> None:
    """Calls the function with each part, on up to so many threads, this one too. Errors are raised."""
    waiting, helpers = iter(parts), min(threads, len(parts)) - 1
    ended: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            for part in waiting:
                function(part)
        except Exception as error:
            ended.put(error)
        else:
            ended.put(None)

    for _ in range(helpers):
        start_thread("tilemul-helper", work)
    work()
    if error := next(filter(None, [ended.get() for _ in range(max(helpers, 0) + 1)]), None):
        raise error
