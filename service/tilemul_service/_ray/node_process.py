"""This machine's Ray node, seen from the process that wants it.

The node runs under a keeper, a child process whose standard input is its lifeline. When that closes, because
we stop it or because we die in any way, the keeper ends every process of the node and removes its folder.
"""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from tilemul_service._ray import environment
from tilemul_service._ray.capacity import Capacity
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.network import Place

_START_SECONDS = 90
_STOP_SECONDS = 8
# Ray's sockets lie some 65 characters below its folder, and a socket's path may have 103 on macOS.
_MAX_PARENT_LENGTH = 16


class NodeFailedError(StartError):
    """The node did not come up, for a reason that may pass."""


class NodeProcess:
    """A handle on the keeper, and so on the node."""

    def __init__(self, place: Place, capacity: Capacity) -> None:
        """Returns at once, so that the caller can import Ray while the node starts."""
        parent = tempfile.gettempdir()
        parent = parent if len(parent) <= _MAX_PARENT_LENGTH else "/tmp"
        self._home = Path(tempfile.mkdtemp(prefix="tilemul-", dir=parent))
        # Ray opens the folder that it is given to every user, sockets and all. The one above keeps them out.
        self.folder = self._home / "ray"
        folders = {"home": str(self._home), "folder": str(self.folder)}
        order = {"place": asdict(place), "capacity": asdict(capacity), **folders}
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "tilemul_service._ray.keeper", json.dumps(order)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment.for_node(place, os.environ, self._home, capacity.threads),
            start_new_session=True,  # Ctrl-C is for our own process, which stops the node in order.
        )

    def wait_until_up(self) -> str:
        """Waits for the node to start, and returns the address of the cluster's head."""
        assert self._keeper.stdout
        if not select.select([self._keeper.stdout], [], [], _START_SECONDS)[0]:
            raise NodeFailedError(f"Ray did not start within {_START_SECONDS} s")
        match json.loads(self._keeper.stdout.readline() or "{}"):
            case {"address": str(address)}:
                return address
            case {"refused": str(reason)}:
                raise StartError(reason)
            case report:
                raise NodeFailedError(f"Ray did not start: {report.get('failed', 'its process ended')}")

    def is_running(self) -> bool:
        return self._keeper.poll() is None

    def wait_until_down(self) -> str:
        """Waits for the node to end, and returns why it did."""
        assert self._keeper.stdout
        report: dict[str, str] = json.loads(self._keeper.stdout.read() or "{}")
        return report.get("ended", "the process that Ray ran under has ended")

    def stop(self) -> None:
        assert self._keeper.stdin
        assert self._keeper.stdout
        self._keeper.stdin.close()
        try:
            self._keeper.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            kill_descendants(psutil.Process(self._keeper.pid))
            self._keeper.kill()
            self._keeper.wait()
        self._keeper.stdout.close()
        shutil.rmtree(self._home, ignore_errors=True)


def kill_descendants(ancestor: psutil.Process) -> list[psutil.Process]:
    descendants = ancestor.children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()
    return descendants
