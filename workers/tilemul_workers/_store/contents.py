"""The files of stored matrices: named by content, checked before use, and removed with their last holder.

The catalogue holds each content that it lists, and so does every collection, request and job that uses it.
That is why a delete never breaks work that was accepted.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tilemul._contract.content_id import content_id
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import DamagedDataError
from tilemul._contract.wire import tensors
from tilemul_workers._operands.operand import Operand
from tilemul_workers._store.disk import Disk, Draft
from tilemul_workers._store.verified import VerifiedFile

TENSOR = "matrix"
_TRUST_SECONDS = 0.002  # requests that come together share one `stat`, which would drop the GIL for each
_MOST_MAPPED = 256  # each mapping takes a file descriptor


def _matrix_in(file: tensors.TensorFile) -> Array | Csr:
    """Views of the file. Nothing about them is checked: the hash will vouch for it all."""
    if TENSOR in file.entries:
        return file.array(TENSOR)
    data, indices, indptr, shape = (
        file.array(f"{TENSOR}.{part}") for part in ("data", "indices", "indptr", "shape")
    )
    rows, columns = shape.tolist()
    return Csr(data, indices, indptr, (rows, columns))


class Content:
    """One file. Whoever got it from `Contents.hold` calls `release` once."""

    def __init__(self, contents: "Contents", id: str) -> None:
        self.id = id
        self.path = contents.folder / f"{id.replace(':', '-')}.safetensors"
        self.holders = 0
        self.used = 0.0
        self.operand: Operand | None = None
        self.file_lock = threading.Lock()
        self._contents = contents
        self._file = VerifiedFile(self.path, id, lambda file: content_id(_matrix_in(file)))
        self._trusted_until = 0.0

    def warm(self) -> Operand | None:
        """The matrix, if it is mapped and its file is as it was when it passed. Never blocks."""
        return self.operand if time.monotonic() < self._trusted_until else self._if_unchanged()

    def load(self) -> Operand:
        """The matrix, hashed first unless this file has passed before."""
        with self.file_lock:
            operand = self._if_unchanged() or self._map()
        self._contents.unmap_stalest()
        return operand

    def is_unchanged(self) -> bool:
        """Whether its file is as it was when it last passed."""
        return self._file.is_unchanged()

    def is_sound(self) -> bool:
        try:
            self.load()
        except DamagedDataError:
            return False
        return True

    def write(self, draft: Draft) -> None:
        """Makes the draft, which must hold this very content, its file."""
        draft.flush()
        with self.file_lock:
            self.operand = None
            self._file.publish(draft)

    def release(self) -> None:
        self._contents.release(self)

    def _if_unchanged(self) -> Operand | None:
        operand = self.operand
        if operand is None or not self._file.is_unchanged():
            return None
        self._trusted_until = time.monotonic() + _TRUST_SECONDS
        return operand

    def _map(self) -> Operand:
        self.operand = None
        try:
            file = self._file.open(f"the file of {self.id}", "store it again")
        except DamagedDataError:
            self._contents.forget(self.id)  # shards may have been packed while the damage happened
            raise
        self.operand = operand = Operand(_matrix_in(file), self.id)
        return operand


class Contents:
    """Every file that is held, by id."""

    def __init__(self, folder: Path, disk: Disk, forget: Callable[[str], None]) -> None:
        """`forget` drops whatever was derived from a content."""
        self.folder = folder
        self.forget = forget
        self._disk = disk
        self._lock = threading.Lock()
        self._by_id: dict[str, Content] = {}

    def hold(self, id: str) -> Content:
        """`id` must be a real one, never a user's text: it becomes a file's name."""
        with self._lock:
            content = self._by_id.get(id) or self._by_id.setdefault(id, Content(self, id))
            content.holders += 1
        content.used = time.time()
        return content

    def store(self, data: Array | Csr, draft: Draft | None = None) -> Content:
        """Holds the content, and writes its file unless a sound one is there. `draft` may hold it already."""
        content = self.hold(content_id(data))
        try:
            with content.file_lock:  # waits for a removal that is under way
                exists = content.path.exists()
            if not (exists and content.is_sound()):
                with contextlib.ExitStack() as stack:
                    content.write(
                        draft or stack.enter_context(self._disk.draft_of(tensors.encode({TENSOR: data})))
                    )
        except BaseException:
            content.release()
            raise
        return content

    def release(self, content: Content) -> None:
        with self._lock:
            content.holders -= 1
            if not content.holders:
                self._disk.janitor.submit(self._remove, content)

    def unmap_stalest(self) -> None:
        with self._lock:
            mapped = [content for content in self._by_id.values() if content.operand is not None]
        for content in sorted(mapped, key=lambda content: -content.used)[_MOST_MAPPED:]:
            content.operand = None

    def remove_strays(self) -> None:
        """Removes what a crash left behind. Call it once the catalogue and the jobs hold their contents."""
        held = {content.path.name for content in self._by_id.values()}
        for name in set(os.listdir(self.folder)) - held:
            self._disk.remove(self.folder / name)

    def _remove(self, content: Content) -> None:
        # An upload may hold it again at any moment, but looks at the file only under this lock.
        with content.file_lock:
            with self._lock:
                if content.holders or self._by_id.get(content.id) is not content:
                    return
            content.operand = None
            self._disk.remove(content.path)
            self.forget(content.id)
            with self._lock:
                if not content.holders:
                    del self._by_id[content.id]
