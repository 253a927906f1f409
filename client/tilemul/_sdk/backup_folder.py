"""Unpacks a backup's archive into a folder as it arrives. The folder opens only once it is whole."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilemul._contract.errors import (
    ConflictError,
    DamagedDataError,
    Error,
    InvalidRequestError,
    StorageFullError,
)
from tilemul._contract.files import sync
from tilemul._contract.raw import Buffer
from tilemul._contract.wire import archive
from tilemul._http.transport import PIECE_BYTES
from tilemul._sdk.operands import FilePath

_PARTIAL_DATABASE = f"{archive.DATABASE}.partial"


class BackupFolder:
    """A sink for the archive. It removes only what it has made."""

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        self._window = memoryview(bytearray(PIECE_BYTES))
        self._made: list[Path] = []
        self._file: BinaryIO | None = None
        self._name, self._header = "", b""
        self._left = self._padding = 0  # bytes of the member in hand

    def restart(self, nbytes: int | None = None) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # closing writes out what a full disk refused before
                self._file.close()
        while self._made:  # the witness goes last
            path = self._made.pop()
            path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
        self._file, self._name, self._header = None, "", b""
        self.position = self._left = self._padding = 0

    def window(self) -> memoryview:
        return self._window

    def advance(self, nbytes: int) -> None:
        self.write(self._window[:nbytes])

    def write(self, piece: Buffer) -> None:
        rest = memoryview(piece)
        self.position += len(rest)
        while rest:
            if self._file:
                self._left -= (count := self._file.write(rest[: self._left]))
            elif self._padding:
                self._padding -= (count := min(self._padding, len(rest)))
            else:
                self._header += rest[: (count := archive.BLOCK_BYTES - len(self._header))]
            rest = rest[count:]
            if len(self._header) == archive.BLOCK_BYTES:
                self._begin_member()
            if self._file and not self._left:
                self._end_member(self._file)

    def _begin_member(self) -> None:
        header, self._header = self._header, b""
        if not any(header):
            return
        self._name, self._left = archive.name_and_size(header)
        self._padding = -self._left % archive.BLOCK_BYTES
        path = self.path / (_PARTIAL_DATABASE if self._name == archive.DATABASE else self._name)
        if not path.parent.exists():
            path.parent.mkdir(0o700)
            self._made.append(path.parent)
        self._file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        self._made.append(path)

    def _end_member(self, file: BinaryIO) -> None:
        file.close()
        self._file = None
        if self._name == archive.FAILURE:
            raise DamagedDataError(self._made[-1].read_text(errors="replace"))

    @property
    def is_whole(self) -> bool:
        return not self._file and self._name == archive.DATABASE

    def finish(self) -> None:
        """Syncs the files, and only then gives the database its name."""
        assert self.is_whole
        for path in (*self._made, self.path):
            sync(path)
        self._made.append(self.path / archive.DATABASE)
        (self.path / _PARTIAL_DATABASE).replace(self._made[-1])
        sync(self.path)
        with contextlib.suppress(PermissionError):  # of a parent that may be entered, but not listed
            sync(self.path.absolute().parent)


@contextlib.contextmanager
def backup_folder(given: FilePath) -> Iterator[BackupFolder]:
    """Opens a new or empty folder. If the block fails, the folder is as it was."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InvalidRequestError(f"a backup needs the path of a folder, not {repr(given)[:60]}")
    folder, is_new = BackupFolder(path := Path(given).expanduser()), False
    try:
        try:
            with contextlib.suppress(FileExistsError):
                path.mkdir(0o700, parents=True)
                is_new = True
            if any(path.iterdir()):
                raise ConflictError(f"{str(path)!r} is not empty; a backup goes into a new or empty folder")
            yield folder
        except BaseException:
            with contextlib.suppress(OSError):
                folder.restart()
                if is_new:
                    path.rmdir()
            raise
    except OSError as error:
        if isinstance(error, Error):
            raise
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        kind = StorageFullError if is_full else InvalidRequestError
        raise kind(f"cannot write a backup to {str(path)!r}: {error.strerror or error}") from None
