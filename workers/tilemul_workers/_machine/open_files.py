"""The process's limit of open files. Every connection and every mapped file takes one."""

import contextlib
import resource

_WANTED = 65_536


def raise_open_file_limit() -> None:
    """Raises the soft limit as far as the hard one allows, for this process and those that it starts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
    if 0 < soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
