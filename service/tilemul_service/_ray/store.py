"""The object store of the service's own node, reached through one thread.

The store lives in the raylet, and a call to it has no time limit: while the raylet stalls, so does the
caller. Ray also tells the store when an array that lies there is freed, and holds the GIL while it waits for
its turn, which would stop the whole process. So one thread does all the writing and freeing, and the others
wait on futures.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import ray
from ray.exceptions import RayError

from tilemul._contract.dtypes import Array
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_service._ray.shared_memory import SharedMemoryFullError, require_room
from tilemul_workers import HugePages, Shard, WorkerLost

_Result = TypeVar("_Result")
_Chores = queue.SimpleQueue[Callable[[], object]]  # This kind of queue is safe in a finalizer.


class _Loan:
    """What NumPy makes an array of. When the last view goes, the store's thread frees the original."""

    def __init__(self, array: Array, chores: _Chores) -> None:
        self.__array_interface__ = array.__array_interface__
        self._original, self._chores = [array], chores

    def __del__(self) -> None:
        self._chores.put(self._original.clear)


class LocalStore:
    """Writes objects to this node's store. No method waits for it."""

    def __init__(self, node_id: str) -> None:
        self._node_id, self._pages = node_id, HugePages()
        self._chores: _Chores = queue.SimpleQueue()
        threading.Thread(target=self._run, name="tilemul-store", daemon=True).start()
        self.hold(np.zeros(INLINE_BYTES, np.uint8))  # which shows `_pages` where the store is mapped

    def put(self, value: object, nbytes: int) -> Future[Any]:
        """Ray's reference to a copy of the value, which takes about `nbytes`."""
        return self._write(lambda: ray.put(value), nbytes)

    def hold(self, array: Array) -> Future[Shard]:
        """A copy of the array, as a shard that this process can read too."""

        def write() -> Shard:
            if not self._pages.expect(array.nbytes):
                raise SharedMemoryFullError.of(array.nbytes)
            reference = ray.put((array,))
            view = self.lend(self._pages.view(ray.get(reference)[0]))
            return Shard(self._node_id, array.nbytes, view, reference)

        return self._write(write, array.nbytes)

    def lend(self, array: Array) -> Array:
        """A view of an array in the store, which any thread may drop at any time."""
        return np.asarray(_Loan(array, self._chores)).view(array.dtype)

    def _write(self, write: Callable[[], _Result], nbytes: int) -> Future[_Result]:
        future: Future[_Result] = Future()

        def chore() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                require_room(nbytes)
                future.set_result(write())
            except (RayError, OSError) as error:
                future.set_exception(WorkerLost(f"this node's store took no object ({type(error).__name__})"))
            except Exception as error:
                future.set_exception(error.with_traceback(None))  # whose frames would keep the value alive

        self._chores.put(chore)
        return future

    def _run(self) -> None:
        while True:
            self._chores.get()()
