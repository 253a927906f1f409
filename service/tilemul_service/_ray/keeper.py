"""The process that a Ray node runs under: `python -m` this module, as `node_process` does.

It reports the node's start on standard output, then waits until its lifeline closes or a process of Ray's
ends, which it reports too. It leaves nothing behind: no process, and so no shared memory, and no folder.
"""

import ctypes
import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil

from tilemul_service._ray.capacity import Capacity
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.network import Place
from tilemul_service._ray.node_process import kill_descendants

_PR_SET_CHILD_SUBREAPER = 36
_GOODBYE_SECONDS = 1.0


def main(order_json: str) -> NoReturn:
    order = json.loads(order_json)
    place, home = Place(**order["place"]), order["home"]
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if sys.platform == "linux":
        # Workers whose raylet was killed become our children, rather than slipping away to init.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def end_with_lifeline() -> None:
        os.read(sys.stdin.fileno(), 1)
        _end(place, home)

    signal.signal(signal.SIGTERM, lambda *_: _end(place, home))
    threading.Thread(target=end_with_lifeline, daemon=True).start()
    try:
        from tilemul_service._ray import internals

        address, vital = internals.start_node(place, Capacity(**order["capacity"]), order["folder"])
        print(json.dumps({"address": address}), file=reports)
        pid, status = os.wait()
        while pid not in vital:
            pid, status = os.wait()
        print(json.dumps({"ended": f"Ray's {vital[pid]} {_how_it_ended(status)}"}), file=reports)
    except Exception as error:
        kind = "refused" if isinstance(error, StartError) else "failed"
        print(json.dumps({kind: " ".join(str(error).split())[:500]}), file=reports)
    finally:
        _end(place, home)


def _how_it_ended(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGBUS:
        return "was killed by SIGBUS, as happens when /dev/shm is full"
    return f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"


def _end(place: Place, home: str) -> NoReturn:
    try:
        if place.head_address:
            _say_goodbye()
        while kill_descendants(psutil.Process()):
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            time.sleep(0.005)
        shutil.rmtree(home, ignore_errors=True)
    finally:
        os._exit(0)


def _say_goodbye() -> None:
    """Sends the raylet SIGTERM, so that it tells the head it leaves, and the cluster need not wait."""
    with suppress(psutil.Error):
        for child in psutil.Process().children():
            if child.name() == "raylet":
                child.terminate()
                child.wait(_GOODBYE_SECONDS)


if __name__ == "__main__":
    main(sys.argv[1])
