"""The library in a user's process: on the local backend, and safe across Ctrl-C, `fork` and exit."""

import atexit
import contextlib
import dataclasses
import functools
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tilemul._contract.errors import ConflictError, Error, InvalidRequestError
from tilemul._contract.kinds import AnyMatrix
from tilemul_workers._collections.finding import Found, Query, find
from tilemul_workers._engine.device_errors import DeviceError
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.native import LOAD_FAILURE
from tilemul_workers._library import Library
from tilemul_workers._machine.cores import usable_cores, usable_memory_bytes
from tilemul_workers._machine.heap import hint_at_reuse, trim
from tilemul_workers._machine.locks import Lock
from tilemul_workers._machine.task_thread import TaskThread
from tilemul_workers._operands.operand import Operand
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._running.scheduler import Scheduler
from tilemul_workers._store.disk import full_disk_explained
from tilemul_workers._store.folder import Folder, open_folder

if TYPE_CHECKING:
    from tilemul_workers._cuda.engine import GpuEngine

_T = TypeVar("_T")

MAX_RESULT_BYTES = 64 << 30
_FLIGHT_BYTES = 1 << 30
_CACHE_SHARE_OF_MEMORY = 0.4
_GRACE_SECONDS = 24 * 3600  # as a server's default

_open: "weakref.WeakSet[EmbeddedLibrary]" = weakref.WeakSet()
_forking = Lock()
_paused = threading.local()


class EmbeddedLibrary(Library):
    """A `Library` that owns its backend and its data folder. Every change goes through `write`."""

    def __init__(
        self,
        threads: int | None,
        cache_bytes: int | None,
        gpus: int,
        gpu_cache_bytes: int | None,
        data_dir: Path | None,
        memory_bytes: int | None = None,
    ) -> None:
        if LOAD_FAILURE:
            logging.getLogger("tilemul").warning("%s", LOAD_FAILURE)
        hint_at_reuse()
        self._threads, self._memory_bytes = threads or usable_cores(), memory_bytes
        default_bytes = int(usable_memory_bytes() * _CACHE_SHARE_OF_MEMORY)
        self._cache_bytes = default_bytes if cache_bytes is None else cache_bytes
        with contextlib.ExitStack() as stack:
            folder = None if data_dir is None else _enter_folder(stack, data_dir)
            self._backend = self._new_backend(_open_gpus(gpus, gpu_cache_bytes) if gpus else ())
            super().__init__(self._backend, self._threads, folder, MAX_RESULT_BYTES, None, memory_bytes)
            if folder is not None:
                for id in folder.job_operands():  # the next server will finish those jobs
                    self.matrices.contents.hold(id)
            self._close_folder = stack.pop_all().close
        self._writer = TaskThread("tilemul-writer")
        _open.add(self)

    @property
    def engine(self) -> Engine:
        """What runs its products on the CPU. A forked child has a new one."""
        return self._backend.engine

    def write(self, change: Callable[[], _T]) -> _T:
        """Makes a change to the store, which Ctrl-C cannot cut in half."""

        def run() -> _T:
            self.database.check_usable()
            result = change()
            self._tidy()
            if len(self.collections):
                self.collections.upkeep.start(warm=False)
            return result

        return self._uninterrupted(run)

    def store(self, change: Callable[[], _T]) -> _T:
        """A `write` that may move a name, and so also removes the content whose grace period is over."""

        def run() -> _T:
            self._expire()
            return change()

        return self.write(run)

    def tidy(self) -> None:
        """Removes now what only a handle kept in memory. The writer would do so in a moment."""
        self._uninterrupted(self._tidy)

    def clear_cache(self) -> None:
        self._uninterrupted(self.scheduler.clear_cache)

    def search(self, name: str, query: Query) -> Found:
        return self.collections[name].searches.search(query)

    def nested(self) -> "EmbeddedLibrary":
        """The library for one call that has interrupted another on the same thread."""
        return _Nested(self)

    def close(self) -> None:
        try:
            self._uninterrupted(self._close)
        finally:
            self._writer.close()

    def trim_heap(self) -> None:
        """Returns the process's freed memory to the system."""
        trim()

    def private_operand(self, data: AnyMatrix) -> Operand:
        """An operand that is cached as a stored one is, for as long as `data` lives. That must not change."""
        id = f"private:{os.urandom(16).hex()}"
        weakref.finalize(
            data, self._writer.submit, functools.partial(self.scheduler.forget, id)
        ).atexit = False
        return Operand(data, id)

    def close_soon(self) -> None:
        """Closes it on the writer's thread, for a finalizer."""
        self._writer.submit(self.close)

    def _uninterrupted(self, work: Callable[[], _T]) -> _T:
        """Hands the main thread's work to the writer. Other threads do their own, and share commits."""
        is_main = threading.get_ident() == threading.main_thread().ident
        return self._writer.call(work) if is_main else work()

    def _tidy(self) -> None:
        self.matrices.tidy(self._writer.callback(self._tidy))

    def _close(self) -> None:
        _open.discard(self)
        self._expire()
        try:
            super().close()
            self._backend.close()
        finally:
            self._close_folder()

    def _expire(self) -> None:
        with contextlib.suppress(Error):  # a full disk, or a forked child
            self.matrices.expire(time.time() - _GRACE_SECONDS)

    def _new_backend(self, gpus: Sequence["GpuEngine"] = ()) -> LocalBackend:
        return LocalBackend(self._threads, self._cache_bytes, self._memory_bytes or _FLIGHT_BYTES, gpus)

    def pause_for_fork(self, locks: contextlib.ExitStack) -> None:
        """Waits for the changes in hand, and holds off others, so that the child inherits a whole state."""
        self.collections.pause(locks)
        locks.enter_context(self.matrices.changing)
        locks.enter_context(self.database.lock)

    def restart_in_child(self) -> None:
        """Replaces the threads and locks that a forked child cannot use. It keeps what was packed.

        CUDA does not work in such a child, so the CPU serves there.
        """
        self._writer = TaskThread("tilemul-writer")
        parent, self._backend = self.scheduler, self._new_backend()
        self.scheduler = Scheduler(
            self._backend, self._threads, parent.cache.unlocked_copy(), self._memory_bytes
        )
        self.scheduler.searches.inherit(parent.searches)
        self.matrices.restart_in_child(self.scheduler.forget)
        self.collections.restart_in_child(self.scheduler)


class _Nested(EmbeddedLibrary):
    """Serves a signal handler or a finalizer, beneath which a call may be holding any lock.

    Products get a scheduler of their own, over the shards that are ready. The locks that reading takes are
    reentrant. A write could only wait for ever, or change what the other call is in the middle of.
    """

    def __init__(self, outer: EmbeddedLibrary) -> None:
        vars(self).update(vars(outer))
        self.scheduler = Scheduler(
            self._new_backend(), self._threads, outer.scheduler.cache.unlocked_copy(), self._memory_bytes
        )

    def tidy(self) -> None:
        pass

    def search(self, name: str, query: Query) -> Found:
        collection = self.collections[name]
        context = dataclasses.replace(collection.context, scheduler=self.scheduler)
        return find(context, collection.snapshot(), collection.settings, [query], context.check_running)[0]

    def _uninterrupted(self, work: Callable[[], _T]) -> _T:
        raise ConflictError(
            "a signal handler or finalizer that interrupts a call of this client cannot write; "
            "raise an exception or set a flag there, and write afterwards"
        )


def _enter_folder(stack: contextlib.ExitStack, path: Path) -> Folder:
    try:
        with full_disk_explained():
            return stack.enter_context(open_folder(path))
    except (OSError, ValueError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"cannot use {str(path)!r} as a data folder: {reason}") from None


def _open_gpus(count: int, cache_bytes: int | None) -> list["GpuEngine"]:
    """Opens the usable GPUs among the first `count`, and logs why each of the others is refused."""
    from tilemul_workers._cuda.start import open_gpu

    gpus = []
    for index in range(count):
        try:
            gpus.append(open_gpu(index, cache_bytes))
        except DeviceError as error:
            logging.getLogger("tilemul").warning("GPU %d is not used: %s", index, error)
    return gpus


def _before_fork() -> None:
    _paused.locks = locks = contextlib.ExitStack()
    locks.enter_context(_forking)
    for library in list(_open):
        library.pause_for_fork(locks)


def _after_fork_in_parent() -> None:
    _paused.locks.close()


def _after_fork_in_child() -> None:
    _paused.locks.close()
    for library in _open:
        library.restart_in_child()


def _stop_upkeep() -> None:
    """Ends the merges before the interpreter does. Later exit handlers can still use their clients."""
    for library in list(_open):
        library.collections.stop_upkeep()
        library.collections.context.stopped.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
atexit.register(_stop_upkeep)
