"""Keeps a data folder to one server, and tells other processes where that server answers."""

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from tilemul._contract.errors import ConflictError

_NAME = "tilemul.lock"
_PATIENCE_SECONDS = 0.5  # `serving_url` holds the lock for a moment


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(root: Path) -> Iterator[Callable[[str], None]]:
    """Gives the function that posts the URL. The kernel drops the lock however the process ends."""
    with (root / _NAME).open("ab", buffering=0) as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(file, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise ConflictError(f"another server is using {root}; stop it, or choose another --data-dir")
            time.sleep(0.02)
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
