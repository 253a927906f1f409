"""The thread that removes files, since freeing a large one takes too long for a request."""

import logging
import queue
import threading
from collections.abc import Callable

from tilemul_workers._log import log


class Janitor:
    """Runs tasks in order. Unlike a `ThreadPoolExecutor`, it works after the main thread has returned."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="tilemul-janitor", daemon=True)
        self._is_open = True
        self._closing = threading.Lock()
        self._thread.start()

    def submit(self, task: Callable[[], object]) -> None:
        """Never blocks. After `close` the task is dropped, and the next start removes its file."""
        self._tasks.put(task)

    def wait(self) -> None:
        """Waits for the tasks that were submitted so far."""
        done = threading.Event()
        with self._closing:
            if not self._is_open:
                return
            self.submit(done.set)
        done.wait()

    def close(self) -> None:
        with self._closing:
            self._is_open = False
            self._tasks.put(None)
        self._thread.join()

    def abandon(self) -> None:
        """Closes it in a forked child, which has no such thread, and must remove nothing."""
        self._is_open, self._closing = False, threading.Lock()

    def _run(self) -> None:
        for task in iter(self._tasks.get, None):
            try:
                task()
            except Exception as error:
                log(logging.WARNING, "could not remove a file", error=str(error))
            del task  # or it would keep its data alive until the next one
