"""Real servers in child processes, for tests."""

import contextlib
import importlib.util
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

PATIENCE_SECONDS = 180
TILEMUL = (sys.executable, "-m", "tilemul_service")
TILEMUL_WITHOUT_RAY = (sys.executable, "-P", str(Path(__file__).with_name("local_server.py")))


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen
    log: Path  # everything that it wrote to stdout and stderr
    data_dir: Path


class Clock:
    """Moves the time of a `local_server` that was started with `environment`.

    Its event loop and `datetime.now` keep the real time.
    """

    def __init__(self, path):
        self._ahead = np.memmap(path, np.float64, "w+", shape=1)
        self.environment = {"TEST_CLOCK": str(path)}

    def skip(self, seconds):
        self._ahead[0] += seconds


def serve_command(*flags, program=TILEMUL):
    return [*program, "serve", "--port", "0", *map(str, flags)]


def clean_environment(extra=None):
    """This process's environment without the developer's own settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TILEMUL_")}
    return kept | (extra or {})


@contextlib.contextmanager
def running_server(*flags, data_dir=None, env=None, program=TILEMUL):
    """Starts `tilemul serve` on a free port and waits until it answers. It ends when the test run does."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray has no build for this Python")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data_dir = Path(data_dir or scratch / "data")
        log = scratch / "server.log"
        ready, ready_for_child = os.pipe()
        lifeline_for_child, lifeline = os.pipe()
        stack.callback(os.close, ready)
        stack.callback(os.close, lifeline)
        pipes = ("--ready-fd", ready_for_child, "--lifeline-fd", lifeline_for_child)
        with log.open("wb") as output:
            process = subprocess.Popen(
                serve_command("--data-dir", data_dir, *pipes, *flags, program=program),
                env=clean_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(ready_for_child, lifeline_for_child),
            )
        stack.callback(_stop, process)
        os.close(ready_for_child)
        os.close(lifeline_for_child)
        answered, _, _ = select.select([ready], [], [], PATIENCE_SECONDS)
        line = os.read(ready, 4096).decode().strip() if answered else "no answer"
        if not line.startswith("http"):
            raise RuntimeError(f"the server did not start: {line}\n{log.read_text()}")
        yield Server(line, process, log, data_dir)


def local_server(*flags, **options):
    """The same server over the library's backend, for tests that are not about Ray."""
    return running_server(*flags, **options, program=TILEMUL_WITHOUT_RAY)


def _stop(process):
    process.send_signal(signal.SIGINT)
    try:
        process.wait(PATIENCE_SECONDS)
    finally:
        process.kill()


def wait_until(condition, seconds=60):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
