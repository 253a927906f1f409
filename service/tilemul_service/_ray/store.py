"""The object store of the service's own node, reached through one thread.

The store lives in the raylet, and a call to it has no time limit: while the raylet stalls, so does the
caller. Ray also tells the store when an array that lies there is freed, and holds the GIL while it waits for
its turn, which would stop the whole process. So one thread does all the writing and freeing, and the others
wait on futures.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import ray
from ray.exceptions import RayError

from tilemul._contract.dtypes import Array
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_service._ray.shared_memory import SharedMemoryFullError, require_room
from tilemul_workers import HugePages, Shard, TaskThread, WorkerLost

_Result = TypeVar("_Result")


class _Loan:
    """An array interface to a stored array. When its last view goes, the store's thread frees that."""

    def __init__(self, array: Array, chores: TaskThread) -> None:
        self.__array_interface__ = array.__array_interface__
        self._original, self._chores = [array], chores

    def __del__(self) -> None:
        self._chores.submit(self._original.clear)


class LocalStore:
    """Writes objects to this node's store. No method waits for it."""

    def __init__(self, node_id: str) -> None:
        self._node_id, self._pages = node_id, HugePages()
        self._chores = TaskThread("tilemul-store")
        self.hold(np.zeros(INLINE_BYTES, np.uint8))  # which shows `_pages` where the store is mapped

    def put(self, value: object, nbytes: int) -> Future[Any]:
        """Stores a copy of a value of about `nbytes`. The future gives Ray's reference."""
        return self._write(lambda: ray.put(value), nbytes)

    def hold(self, array: Array) -> Future[Shard]:
        """Stores a copy of the array, as a shard that this process can read too."""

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

        self._chores.submit(chore)
        return future
