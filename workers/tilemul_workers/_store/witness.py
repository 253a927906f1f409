"""A small file beside the database, which shows whether the database is behind the folder.

It is written after each commit, with that commit's number, and no write waits for it to reach the disk. So a
power cut can leave it behind the database, which does no harm, but only damage leaves it ahead.

It also names the files that are on their way into or out of the database. A start removes no others.
"""

import contextlib
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from tilemul_workers._machine.locks import Lock

NAME = "tilemul.witness"


class Testimony(NamedTuple):
    """What the witness says."""

    folder: str
    commits: int
    unlisted: list[str]  # files that the database does not list yet, or lists no longer

    def encode(self) -> bytes:
        text = json.dumps(self).encode()
        return b"%b %b\n" % (blake3(text).hexdigest().encode(), text)


def testimony_of(root: Path) -> Testimony | None:
    """Reads the witness. None if it is missing or damaged."""
    try:
        digest, _, text = (root / NAME).read_bytes().partition(b"\n")[0].partition(b" ")
    except FileNotFoundError:
        return None
    return Testimony(*json.loads(text)) if digest == blake3(text).hexdigest().encode() else None


class Witness:
    """Keeps the file of an open folder up to date. Paths are relative to the folder."""

    def __init__(self, root: Path, folder: str, commits: int) -> None:
        self._root, self._folder, self._commits = root, folder, commits
        self._unlisted: set[str] = set()
        self._lock = Lock()
        self._descriptor, self._nbytes = -1, 0

    def expect_unlisted(self, paths: Collection[str]) -> None:
        """Names files that are about to be published, or to lose their last row."""
        if paths:
            with self._lock:
                self._unlisted.update(paths)
                self._write()

    def committed(self, commits: int, listed: Collection[str] = ()) -> None:
        with self._lock:
            self._commits = commits
            self._unlisted.difference_update(listed)
            self._write()

    def removed(self, path: str) -> None:
        with self._lock:
            if path in self._unlisted:
                self._unlisted.remove(path)
                self._write()

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor = -1

    def _write(self) -> None:
        line = Testimony(self._folder, self._commits, sorted(self._unlisted)).encode()
        with contextlib.suppress(OSError):  # a full disk must not stop a delete
            if self._descriptor < 0:
                self._descriptor = os.open(self._root / NAME, os.O_WRONLY | os.O_CREAT, 0o666)
                self._nbytes = os.fstat(self._descriptor).st_size
            os.pwrite(self._descriptor, line, 0)
            if len(line) < self._nbytes:
                os.ftruncate(self._descriptor, len(line))
            self._nbytes = len(line)
