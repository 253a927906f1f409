"""Writing a file so that nobody ever sees half of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tilemul._contract.errors import InvalidRequestError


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
