"""Threads that start after the main thread has returned, and that Ctrl-C cannot wedge.

`ThreadPoolExecutor` offers neither: it refuses work once the interpreter begins to exit, and its locks are
taken in Python code, where an interrupt can leave them held.
"""

import _thread
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tilemul._contract.float_mode import in_default_mode

_T = TypeVar("_T")

Task = Callable[[], None]
_Tasks = queue.SimpleQueue[tuple[Future[None], Task] | None]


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


def _settle(outcome: Future[_T], work: Callable[[], _T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)


def in_background(name: str, work: Callable[[], _T]) -> Future[_T]:
    """Starts the work on a thread of its own."""
    outcome: Future[_T] = Future()
    start_thread(name, functools.partial(_settle, outcome, work))
    return outcome


class Crew:
    """Up to so many threads, which take tasks in order until it is closed. One thread submits them.

    glibc keeps freed memory in a heap for each thread, so a few lasting ones hold less than many brief ones.
    """

    _started = 0

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._most = name, threads
        self._tasks = _Tasks()

    def submit(self, task: Task) -> Future[None]:
        """If Ctrl-C ends this call, the task has ended too, or will never begin."""
        if self._started < self._most:
            self._started += 1
            start_thread(self._name, functools.partial(self._work, self._tasks))
        outcome: Future[None] = Future()
        try:
            self._tasks.put((outcome, task))
        except BaseException:
            if not outcome.cancel():
                outcome.exception()
            raise
        return outcome

    def close(self) -> None:
        """Returns at once. The threads end after the tasks that are waiting."""
        for _ in range(self._started):
            self._tasks.put(None)

    __del__ = close  # Ctrl-C may come just as it would be closed

    @staticmethod
    def _work(tasks: _Tasks) -> None:
        while taken := tasks.get():
            _settle(*taken)
            del taken  # a task may hold a large block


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
