"""Keeps a data folder to one process, and tells the others where its server answers."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tilemul._contract.errors import ConflictError

_NAME = "tilemul.lock"
_PATIENCE_SECONDS = 0.5  # `serving_url` holds the lock for a moment, and so does a client that is closing

_lock_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _in_use(root: Path) -> ConflictError:
    if url := serving_url(root):
        return ConflictError(
            f"another server is using {root}; connect to it at {url}, stop it, or choose another folder"
        )
    return ConflictError(
        f"another client or server is using {root}; close it, or choose another folder. "
        "To share a folder among processes, use a server: `tilemul serve --data-dir FOLDER`"
    )


def _take(root: Path, file: IO[bytes], kind: int) -> None:
    _lock_files.add(file)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _try_lock(file, kind):
        if time.monotonic() > deadline:
            raise _in_use(root)
        time.sleep(0.02)


@contextlib.contextmanager
def locked_to_read(root: Path) -> Iterator[None]:
    """Keeps writers out of a folder, and changes nothing in it. A folder that is in use is refused."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            _take(root, stack.enter_context((root / _NAME).open("rb")), fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def locked(root: Path) -> Iterator[Callable[[str], None]]:
    """Locks a folder, and yields a function to post the URL. The lock goes however the process ends."""
    with (root / _NAME).open("ab", buffering=0) as file:
        _take(root, file, fcntl.LOCK_EX)
        file.truncate(0)

        def post_url(url: str) -> None:
            with contextlib.suppress(OSError):  # a full disk must not keep the server from starting
                file.write(url.encode())

        yield post_url


def serving_url(root: Path) -> str | None:
    """The URL of the server that is using this folder now, if one is."""
    try:
        with (root / _NAME).open("rb") as file:
            return None if _try_lock(file, fcntl.LOCK_SH) else file.read().decode(errors="replace") or None
    except OSError:
        return None


def _close_inherited() -> None:
    """Keeps a forked child from holding the lock once its parent has let go."""
    for file in _lock_files:
        file.close()


os.register_at_fork(after_in_child=_close_inherited)
