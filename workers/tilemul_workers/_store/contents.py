"""Stored arrays, named by their content, and removed with their last holder.

The catalogue holds each content that it lists, and so does every collection, request and job that uses it.
That is why a delete never breaks work that was accepted. These classes keep the arrays in memory, and their
subclasses in `content_files.py` keep them in a data folder.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np

from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import DTYPES, Array, DType
from tilemul._contract.errors import DamagedDataError, NotFoundError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.names import not_stored
from tilemul._contract.raw import Shape
from tilemul_workers._machine.locks import RLock
from tilemul_workers._operands.mapping import passing_chunks
from tilemul_workers._operands.operand import Operand
from tilemul_workers._store.disk import Draft
from tilemul_workers._store.space import Space


def id_of(data: AnyMatrix) -> str:
    """A content's id. A vector of bytes may be a segment's labels, which hashing leaves on the disk."""
    is_bytes = isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype == np.uint8
    return content_id(data, passing_chunks) if is_bytes else content_id(data)


class Content(contextlib.AbstractContextManager["Content"]):
    """One stored array. Whoever got it from `Contents.hold` calls `release` once, or uses `with`."""

    def __init__(self, contents: "Contents", id: str) -> None:
        self.id = id
        self.holders = 0
        self.used = 0.0
        self.operand: Operand | None = None
        self.lock = RLock()  # held while its file is mapped, written or removed
        self._contents = contents

    @property
    def nbytes(self) -> int:
        """The bytes that the content takes in its store."""
        operand = self.operand
        return 0 if operand is None else operand.data.nbytes

    def warm(self) -> Operand | None:
        """Returns the matrix without blocking, or None if it must be loaded."""
        return self.operand

    def load(self) -> Operand:
        if (operand := self.operand) is None:
            raise not_stored(self.id)
        return operand

    def is_unchanged(self) -> bool:
        """True if the content is as it was when it was last checked."""
        return True

    def check_again(self) -> None:
        """Raises `DamagedDataError` unless the content matches its id now, whenever it was last checked."""

    def is_sound(self) -> bool:
        """True if `load` succeeds."""
        try:
            self.load()
        except (DamagedDataError, NotFoundError):
            return False
        return True

    def fill(self, data: AnyMatrix, draft: Draft | None, *, overdraw: bool) -> None:
        """Takes over the data that the id stands for, unless it is here already."""
        with self.lock:
            self.operand = self.operand or Operand(data, self.id)

    def erase(self) -> None:
        self.operand = None

    def release(self) -> None:
        self._contents.release(self)

    def __exit__(self, *_: object) -> None:
        self.release()


class Contents:
    """Every content that is held, by id."""

    def __init__(self, space: Space, forget: Callable[[str], None]) -> None:
        """Starts empty. `forget` drops whatever was derived from a content."""
        self.space, self.forget = space, forget
        self._lock = RLock()
        self._by_id: dict[str, Content] = {}

    def hold(self, id: str) -> Content:
        """Adds a holder. `id` must be a real one, never a user's text: it may become a file's name."""
        with self._lock:
            content = self._by_id.get(id) or self._by_id.setdefault(id, self._new(id))
            content.holders += 1
        content.used = time.time()
        return content

    def owned(self, values: Array) -> Array:
        """A caller's array in a form that `store` may keep: here, a read-only copy."""
        copy = np.array(values, DTYPES[values.dtype.name], order="C")
        copy.flags.writeable = False
        return copy

    @contextlib.contextmanager
    def drafted(self, shape: Shape, dtype: DType, *, overdraw: bool) -> Iterator[tuple[Array, Draft | None]]:
        """An array to fill and `store` without a copy, and the draft of its file if it will have one."""
        yield np.empty(shape, dtype), None

    def store(self, data: AnyMatrix, draft: Draft | None = None, *, overdraw: bool = False) -> Content:
        """Takes the data over, and holds it. `draft` may have it already. `overdraw` passes the quota."""
        content = self.hold(id_of(data))
        try:
            content.fill(data, draft, overdraw=overdraw)
        except BaseException:
            content.release()
            raise
        return content

    def release(self, content: Content) -> None:
        with self._lock:
            content.holders -= 1
            if content.holders:
                return
        self._remove(content)

    def restart_in_child(self, forget: Callable[[str], None]) -> None:
        """Replaces the locks that the parent's other threads may have held at a fork."""
        self.forget, self._lock = forget, RLock()
        self.space.restart_in_child()
        for content in self._by_id.values():
            content.lock = RLock()

    def close(self) -> None:
        """Frees the memory of every content."""
        with self._lock:
            for content in self._by_id.values():
                content.operand = None

    def _new(self, id: str) -> Content:
        return Content(self, id)

    def _remove(self, content: Content) -> None:
        # `store` may hold it again at any moment, but looks at its data only under this lock.
        with content.lock:
            with self._lock:
                if content.holders or self._by_id.get(content.id) is not content:
                    return
            content.erase()
            self.forget(content.id)
            with self._lock:
                if not content.holders:
                    del self._by_id[content.id]
