"""Contents in a data folder: a file each, which is checked against its id before use, and then mapped."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import DamagedDataError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.raw import Shape
from tilemul._contract.wire import tensors
from tilemul_workers._operands.operand import Operand
from tilemul_workers._store.contents import Content, Contents, id_of
from tilemul_workers._store.disk import Disk, Draft
from tilemul_workers._store.schema import content_path
from tilemul_workers._store.verified import VerifiedFile

TENSOR = "matrix"
_TRUST_SECONDS = 0.002  # requests that come together share one `stat`, which would drop the GIL for each
_MOST_MAPPED = 256  # each mapping takes a file descriptor


def matrix_in(file: tensors.TensorFile) -> AnyMatrix:
    """The matrix as views of the file. Sparse indices are not checked: the hash will vouch for them."""
    if f"{TENSOR}.indptr" not in file.entries:
        return file.matrix(TENSOR)
    data, indices, indptr, shape = (
        file.array(f"{TENSOR}.{part}") for part in ("data", "indices", "indptr", "shape")
    )
    rows, columns = shape.tolist()
    return Csr(data, indices, indptr, (rows, columns))


def content_file(root: Path, id: str) -> VerifiedFile:
    return VerifiedFile(root / content_path(id), id, lambda file: id_of(matrix_in(file)))


class FileContent(Content):
    """A content and its file. It has an `operand` while that is mapped."""

    _contents: "FileContents"

    def __init__(self, contents: "FileContents", id: str) -> None:
        super().__init__(contents, id)
        self._file = content_file(contents.space.root, id)
        self.path = self._file.path
        self._trusted_until = 0.0

    @property
    def nbytes(self) -> int:
        return self._contents.space.bytes_of(self.path)

    def warm(self) -> Operand | None:
        return self.operand if time.monotonic() < self._trusted_until else self._if_unchanged()

    def load(self) -> Operand:
        """Maps the matrix. Its hash is checked first, unless this file has passed before."""
        with self.lock:
            operand = self._if_unchanged() or self._map()
        self._contents.unmap_stalest()
        return operand

    def is_unchanged(self) -> bool:
        # A forked child keeps reading its mapping when the parent removes the file.
        return self._contents.is_inherited or self._file.is_unchanged()

    def check_again(self) -> None:
        if not content_file(self._contents.space.root, self.id).is_sound():
            self._file.fail(f"the file of {self.id} is damaged on the disk; store it again")

    def fill(self, data: AnyMatrix, draft: Draft | None, *, overdraw: bool) -> None:
        """Writes the file, unless a sound one is there. A `draft` must hold this very content."""
        with self.lock:  # waits for a removal that is under way
            exists = self.path.exists()
        if exists and self.is_sound():
            return
        with contextlib.ExitStack() as stack:
            if draft is None:
                body = tensors.encode({TENSOR: data})
                draft = stack.enter_context(self._contents.space.draft_of(body, overdraw=overdraw))
            draft.flush()
            with self.lock:
                self.operand = None
                self._file.publish(draft)

    def erase(self) -> None:
        super().erase()
        self._contents.space.remove(self.path)

    def _if_unchanged(self) -> Operand | None:
        operand = self.operand
        if operand is None or not self.is_unchanged():
            return None
        self._trusted_until = time.monotonic() + _TRUST_SECONDS
        return operand

    def _map(self) -> Operand:
        self.operand = None
        try:
            file, mapping = self._file.open(f"the file of {self.id}", "store it again")
        except DamagedDataError:
            self._contents.forget(self.id)  # shards may have been packed while the damage happened
            raise
        self.operand = operand = Operand(matrix_in(file), self.id, mappings=[mapping])
        return operand


class FileContents(Contents):
    """Every file that is held, by id."""

    space: Disk

    def __init__(self, disk: Disk, forget: Callable[[str], None]) -> None:
        super().__init__(disk, forget)
        self.is_inherited = False  # by a forked child, which only reads

    def owned(self, values: Array) -> Array:
        """The array itself, since its file will be the copy."""
        return values

    @contextlib.contextmanager
    def drafted(self, shape: Shape, dtype: DType, *, overdraw: bool) -> Iterator[tuple[Array, Draft | None]]:
        draft, arrays = self.space.draft_arrays({TENSOR: (shape, dtype)}, overdraw=overdraw)
        with draft:
            yield arrays[TENSOR], draft

    def unmap_stalest(self) -> None:
        with self._lock:
            mapped = [content for content in self._by_id.values() if content.operand is not None]
        for content in sorted(mapped, key=lambda content: -content.used)[_MOST_MAPPED:]:
            content.operand = None

    def restart_in_child(self, forget: Callable[[str], None]) -> None:
        super().restart_in_child(forget)
        self.is_inherited = True

    def _new(self, id: str) -> Content:
        return FileContent(self, id)

    def _remove(self, content: Content) -> None:
        self.space.janitor.submit(functools.partial(super()._remove, content))
