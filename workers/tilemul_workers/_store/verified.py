"""Notices damage: a file is hashed once in a process, and again whenever its inode, size or times change."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from blake3 import blake3

from tilemul._contract.errors import DamagedDataError, Error
from tilemul._contract.wire import tensors
from tilemul_workers._log import log
from tilemul_workers._operands.mapping import FileMapping
from tilemul_workers._store.disk import Draft


def digest_of_bytes(file: tensors.TensorFile) -> str:
    return blake3(memoryview(file.buffer)).hexdigest()


@dataclass
class VerifiedFile:
    """A safetensors file that never changes, and the digest that it must have."""

    path: Path
    digest: str
    digest_of: Callable[[tensors.TensorFile], str] = digest_of_bytes
    _sound_stamp: tuple[int, ...] | None = None

    def publish(self, draft: Draft) -> None:
        """Makes the draft, which must have this digest, the file."""
        draft.publish(self.path)
        self._sound_stamp = self._stamp()

    def is_unchanged(self) -> bool:
        """True if the file is as it was when it passed. If it is mapped, the kernel answers from memory."""
        return self._stamp() == self._sound_stamp

    def is_sound(self) -> bool:
        return self._open_if_sound("") is not None

    def open(self, what: str, advice: str) -> tuple[tensors.TensorFile, FileMapping]:
        """Maps the file. If it is damaged or missing, the error calls it `what`, and gives the `advice`."""
        message = f"{what} is damaged on the disk; {advice}"
        return self._open_if_sound(message) or self.fail(message)

    def _open_if_sound(self, message: str) -> tuple[tensors.TensorFile, FileMapping] | None:
        stamp = self._stamp()
        with contextlib.suppress(Error, FileNotFoundError, TypeError, ValueError):
            with self.path.open("rb") as opened:
                file = tensors.decode(mapping := FileMapping.of(opened, lambda: self.fail(message)))
            if stamp == self._sound_stamp or self.digest_of(file) == self.digest:
                self._sound_stamp = stamp
                return file, mapping
        return None

    def fail(self, message: str) -> NoReturn:
        """Reports damage. The file is hashed again before its next use."""
        self._sound_stamp = None
        log(logging.ERROR, "a stored file is damaged", path=str(self.path))
        raise DamagedDataError(message)

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
