"""Tells whether the workers of `multiprocessing` have inherited something, so that it need not be sent."""

import multiprocessing
import multiprocessing.context
import os
import time
import weakref
from multiprocessing.process import BaseProcess

_last_fork = 0.0
_forked_at: weakref.WeakKeyDictionary[BaseProcess, float] = weakref.WeakKeyDictionary()


def may_lack(made_at: float) -> bool:
    """True if a child that is alive or starting was not forked, or was forked before that time."""
    return multiprocessing.context.get_spawning_popen() is not None or any(
        not _is_forked(child) or _forked_at.get(child, _last_fork) <= made_at
        for child in multiprocessing.active_children()
    )


def all_have(made_at: float) -> bool:
    """True if there are children, and each has its own copy of what was made at that time."""
    return bool(multiprocessing.active_children()) and not may_lack(made_at)


def _is_forked(child: BaseProcess) -> bool:
    if isinstance(child, multiprocessing.Process):
        return multiprocessing.get_start_method(allow_none=True) == "fork"
    return isinstance(child, multiprocessing.context.ForkProcess)


def _note_fork() -> None:
    """A child is listed only after its fork, so its time is written down at the next one."""
    global _last_fork
    for child in multiprocessing.active_children():
        _forked_at.setdefault(child, _last_fork)
    _last_fork = time.time()


os.register_at_fork(before=_note_fork)
