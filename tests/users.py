"""Runs part of a test as a second user of the machine."""

import contextlib
import multiprocessing
import os

import pytest

_NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@contextlib.contextmanager
def as_another_user(function, *arguments, **keywords):
    """Gives the function's result, or the `OSError` that it raised. Its process lasts for the block."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
        try:
            theirs.send(function(*arguments, **keywords))
        except OSError as error:
            theirs.send(error)
        theirs.recv()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()
        ours.close()
