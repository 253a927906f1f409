"""`file://` locations.

Under a storage root, each folder is opened from its parent, and no link is followed. So a link that appears
after any check still leads nowhere.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from tilemul._contract.errors import (
    Error,
    ForbiddenError,
    InvalidRequestError,
    ServerError,
    StorageFullError,
)
from tilemul._contract.files import sync, sync_descriptor
from tilemul._contract.locations import Location
from tilemul._contract.raw import Buffer
from tilemul_workers._storage.place import Entry, Place

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_ERRORS = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), ForbiddenError),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), StorageFullError),
    **dict.fromkeys((errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP), InvalidRequestError),
}


def kind_of(error: Exception) -> type[Error]:
    """The error to raise for one of the file system, or of a store."""
    return _ERRORS.get(getattr(error, "errno", None) or 0, ServerError)


def _make_folders(folder: Path) -> None:
    """Makes a folder and its missing parents, and waits until their names are on the disk."""
    if not folder.exists():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        with contextlib.suppress(PermissionError):  # of a parent that may be written, but not listed
            sync(folder.parent)


def _entry(status: os.stat_result) -> Entry:
    return Entry(status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}")


class FolderPlace(Place):
    """A folder or a file of this machine."""

    def __init__(self, location: Location, root: Location | None = None) -> None:
        super().__init__(location)
        self._is_confined = root is not None
        self._trusted = len((root or location).parts)  # so many leading parts may be links

    def entries(self) -> dict[str, Entry]:
        with (
            self._explained("list", ""),
            contextlib.suppress(FileNotFoundError),
            self._opened(self.location.parts, os.O_RDONLY | os.O_NONBLOCK) as own,
        ):
            status = os.fstat(own)
            return dict(self._walk(own, "")) if stat.S_ISDIR(status.st_mode) else {"": _entry(status)}
        return {}

    def _walk(self, folder: int, prefix: str) -> Iterator[tuple[str, Entry]]:
        for name in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=not self._is_confined)
                if stat.S_ISLNK(status.st_mode):
                    raise self._link_error()
                if not stat.S_ISDIR(status.st_mode):
                    yield prefix + name, _entry(status)
                    continue
                inner = self._open_in(folder, name, _FOLDER)
                try:
                    yield from self._walk(inner, f"{prefix}{name}/")
                finally:
                    os.close(inner)

    def get(self, key: str, part: slice = slice(None)) -> Buffer | None:
        with (
            self._explained("read", key),
            contextlib.suppress(FileNotFoundError),
            self._opened(self._parts(key), os.O_RDONLY | os.O_NONBLOCK) as descriptor,
        ):
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise InvalidRequestError(f"{self.name_of(key)} is not a regular file")
            start, stop, _ = part.indices(status.st_size)
            with open(descriptor, "rb", closefd=False) as file:
                file.seek(start)
                data = np.empty(max(stop - start, 0), np.uint8).data
                return data[: file.readinto(data)]
        return None

    def put(self, key: str, data: Buffer, *, replace: bool = True) -> bool:
        *parents, name = self._parts(key)
        draft = f"{name}.{os.urandom(8).hex()}.partial"
        with self._explained("write", key), self._opened(parents, _FOLDER, create=True) as folder:
            try:
                with open(
                    os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb"
                ) as file:
                    file.write(data)
                    file.flush()
                    sync_descriptor(file.fileno())
                (os.replace if replace else os.link)(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except FileExistsError:
                return False
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)
            sync_descriptor(folder)
        return True

    def delete(self, keys: Collection[str]) -> None:
        """Also removes the folders that this leaves empty, up to the location's own."""
        folders = set()
        for key in keys:
            *parents, name = parts = self._parts(key)
            folders |= {parts[:depth] for depth in range(len(self.location.parts), len(parts))}
            with (
                self._explained("delete", key),
                contextlib.suppress(FileNotFoundError),
                self._opened(parents, _FOLDER) as folder,
            ):
                os.unlink(name, dir_fd=folder)
        for parts in sorted(folders, key=len, reverse=True):
            if len(parts) > self._trusted or not self._is_confined:
                with contextlib.suppress(OSError), self._opened(parts[:-1], _FOLDER) as folder:
                    os.rmdir(parts[-1], dir_fd=folder)

    def _parts(self, key: str) -> tuple[str, ...]:
        return (*self.location.parts, *key.split("/")) if key else self.location.parts

    @contextlib.contextmanager
    def _opened(self, parts: Sequence[str], flags: int, *, create: bool = False) -> Iterator[int]:
        """The descriptor of a path. With `create`, missing folders are made, but never a storage root."""
        start, rest = "/" + "/".join(parts[: self._trusted]), parts[self._trusted :]
        if create and not self._is_confined:
            _make_folders(Path(start))
        descriptor = os.open(start, _FOLDER if rest else flags)
        try:
            for count, name in enumerate(rest, 1):
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, dir_fd=descriptor)
                        sync_descriptor(descriptor)
                parent = descriptor
                descriptor = self._open_in(parent, name, flags if count == len(rest) else _FOLDER)
                os.close(parent)
            yield descriptor
        finally:
            os.close(descriptor)

    def _open_in(self, folder: int, name: str, flags: int) -> int:
        try:
            return os.open(name, flags | os.O_NOFOLLOW * self._is_confined, dir_fd=folder)
        except OSError:
            if self._is_confined and stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                raise self._link_error() from None
            raise

    def _link_error(self) -> ForbiddenError:
        return ForbiddenError(f"{self.location} has a symbolic link in it, which a server never follows")

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise kind_of(error)(f"cannot {verb} {self.name_of(key)}: {error.strerror}") from None
