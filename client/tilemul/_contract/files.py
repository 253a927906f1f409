"""The user's own files: mapping one to be read, and writing one so that nobody ever sees half of it."""

import contextlib
import logging
import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError


@dataclass(frozen=True, eq=False)
class FileBytes:
    """An operand as its file, in any format that the service reads."""

    data: Array  # a vector of uint8


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. After a failure, what was there stays."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InvalidRequestError(f"cannot write {str(path)!r}: it is not a regular file")
    partial = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        file = partial.open("xb")
    except OSError as error:
        raise InvalidRequestError(f"cannot write {str(path)!r}: {error.strerror}") from None
    try:
        with file:
            with contextlib.suppress(OSError):  # a private file stays private
                partial.chmod(target.stat().st_mode)
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def map_file(path: str | os.PathLike[str]) -> FileBytes:
    """A file's bytes, which are read only as they are sent."""
    try:
        with open(path, "rb") as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return _mapped(file, path)
            with tempfile.TemporaryFile() as copy:  # a pipe has no length, and cannot be sent a second time
                shutil.copyfileobj(file, copy)
                copy.flush()
                return _mapped(copy, path)
    except OSError as error:
        raise BadFileError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None


def _mapped(file: IO[bytes], path: str | os.PathLike[str]) -> FileBytes:
    if not os.fstat(file.fileno()).st_size:
        raise BadFileError(f"{os.fspath(path)!r} is empty")
    return FileBytes(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))


def report_notes(notes: Iterable[str]) -> None:
    """Tell the user what a reader skipped in a file."""
    for note in notes:
        logging.getLogger("tilemul").warning("%s", note)
