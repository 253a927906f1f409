"""Notices that a finished file was damaged, without reading it on every use.

A file is hashed once in a process, and again whenever its `FileState` differs from the one that passed.
"""

import os
from pathlib import Path
from typing import TypeAlias

from blake3 import blake3

from tilemul._contract.errors import DamagedDataError
from tilemul._contract.wire import tensors
from tilemul._contract.wire.raw import Buffer
from tilemul_service._store.disk import Draft, map_file

FileState: TypeAlias = tuple[int, int, int, int]


def state_of(path: Path | str) -> FileState | None:
    """None if the file is gone. The kernel answers from memory for a file that is mapped."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def digest_of(buffer: Buffer) -> str:
    return blake3(memoryview(buffer)).hexdigest()


class SealedFile:
    """An immutable safetensors file whose digest the database keeps."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path = path
        self.digest = digest
        self._sound_state: FileState | None = None

    @classmethod
    def publish(cls, draft: Draft, path: Path) -> "SealedFile":
        sealed = cls(path, digest_of(draft.mapping()))
        draft.publish(path)
        sealed._sound_state = state_of(path)
        return sealed

    def open(self, what: str) -> tensors.TensorFile:
        state = state_of(self.path)
        try:
            mapping = map_file(self.path)
        except (FileNotFoundError, ValueError):  # the second is for an empty file
            mapping = None
        if mapping is None or (state != self._sound_state and digest_of(mapping) != self.digest):
            raise DamagedDataError(f"{what} is damaged on the server's disk; submit the job again")
        self._sound_state = state
        return tensors.decode(mapping)
