"""A thread that runs tasks in order, out of reach of Ctrl-C, which Python raises on the main thread alone.

Unlike a `ThreadPoolExecutor`, it works after the main thread has returned, and its callers take no lock in
Python code, where an interrupt could leave it held.
"""

import functools
import logging
import queue
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from tilemul._contract.float_mode import in_default_mode
from tilemul_workers._log import log
from tilemul_workers._machine.locks import Lock

_T = TypeVar("_T")


class TaskThread:
    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._is_open, self._closing = True, Lock()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> None:
        """Queues a task. It takes no lock, so a finalizer may call it. After `close`, the task is dropped."""
        self._tasks.put(task)

    def callback(self, task: Callable[[], object]) -> Callable[[object], None]:
        """A weak reference's callback that submits the task. It is C alone, so it cannot swallow Ctrl-C."""
        return functools.partial(self._tasks.put, task)  # the reference goes to `block`, which is ignored

    def call(self, work: Callable[[], _T]) -> _T:
        """Does all of the work or none of it. Ctrl-C is raised after it, and a second Ctrl-C at once.

        After `close`, or once Python has stopped its threads to exit, the calling thread does the work.
        """
        results: list[_T] = []
        errors: list[BaseException] = []
        running, finished, is_wanted = Lock(), Lock(), True

        def run() -> None:
            with running:
                try:
                    if is_wanted:
                        results.append(work())
                except BaseException as error:
                    errors.append(error)
            finished.release()

        finished.acquire()
        try:
            with self._closing:
                if is_queued := self._is_open and not sys.is_finalizing():
                    self._tasks.put(run)
            if not is_queued:
                run()
            finished.acquire()
        finally:
            is_wanted = False
            with running:
                pass
        if errors:
            raise errors.pop()
        return results.pop()

    def close(self) -> None:
        """Ends the thread after the tasks submitted so far, and waits for that unless it is the caller."""
        with self._closing:
            self._is_open = False
            self._tasks.put(None)
        if threading.get_ident() != self._thread.ident and not sys.is_finalizing():
            self._thread.join()

    def abandon(self) -> None:
        """Closes it in a forked child, which has no such thread. Its tasks are the parent's."""
        self._is_open, self._closing = False, Lock()

    @in_default_mode
    def _run(self) -> None:
        for task in iter(self._tasks.get, None):
            try:
                task()
            except Exception as error:
                log(logging.WARNING, "a background task failed", thread=self._thread.name, error=str(error))
            del task  # or it would keep its data alive until the next one
