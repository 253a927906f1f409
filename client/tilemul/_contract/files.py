"""The user's own files: mapping one to be read, and writing one so that nobody ever sees half of it."""

import contextlib
import errno
import logging
import mmap
import os
import re
import shutil
import stat
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError

# A part of a table, as Spark, Dask, Polars and PyArrow name one. What begins with `_` or `.` is bookkeeping.
_PART = re.compile(
    r"([^_./][^/]*/)*(part[-.]\d[^/]*|[^_./][^/]*\.(parquet|pq|arrow|feather|ipc)(\.gz)?)", re.I
)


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
    """A file's bytes, which are read only as they are sent. A folder of parts gives a zip archive of them."""
    try:
        if os.path.isdir(path):
            with tempfile.TemporaryFile() as copy:
                with zipfile.ZipFile(copy, "w", strict_timestamps=False) as archive:
                    for name in parts_of(Path(path)):
                        archive.write(Path(path, name), name)
                copy.flush()
                return _mapped(copy, path)
        with open(path, "rb") as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return _mapped(file, path)
            with tempfile.TemporaryFile() as copy:  # a pipe has no length, and cannot be sent a second time
                shutil.copyfileobj(file, copy)
                copy.flush()
                return _mapped(copy, path)
    except OSError as error:
        raise BadFileError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None


def parts_of(folder: Path) -> list[str]:
    """The paths, within a folder, of the files that make one table."""
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]
    return parts_among(names, f"{str(folder)!r} is a folder that")


def parts_among(names: list[str], what: str) -> list[str]:
    """Of the paths in a folder or an archive, those of a table's parts, in the order of their numbers."""
    if any(re.search(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$", name) for name in names):
        raise BadFileError(
            f"{what} keeps old versions, as Delta Lake and Iceberg do; export the table to Parquet"
        )
    if not (parts := [name for name in names if _PART.fullmatch(name)]):
        raise BadFileError(
            f"{what} holds no Parquet or Arrow files; unpack it or look into it, and name the file"
        )
    return sorted(parts, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def _mapped(file: IO[bytes], path: str | os.PathLike[str]) -> FileBytes:
    if not os.fstat(file.fileno()).st_size:
        raise BadFileError(f"{os.fspath(path)!r} is empty")
    return FileBytes(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))


def report_notes(notes: Iterable[str]) -> None:
    """Tell the user what a reader skipped in a file."""
    for note in notes:
        logging.getLogger("tilemul").warning("%s", note)


def sync_descriptor(descriptor: int) -> None:
    """Waits until an open file or folder is on the disk. macOS's `fsync` stops at the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl  # the SDK also runs where there is no such module

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # a network share may lack it
                raise


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
