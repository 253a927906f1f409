"""This process's own connection to Ray, made without letting Ray take the process over."""

import atexit
import logging
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray._private import worker as ray_worker
from ray.exceptions import RayError

from tilemul._contract.dtypes import Array
from tilemul_service._ray.environment import INLINE_BYTES
from tilemul_service._ray.errors import StartError
from tilemul_workers._machine.huge_pages import HugePages
from tilemul_workers._running.backend import Shard, WorkerLost

_log = logging.getLogger(__name__)

_DISCONNECT_SECONDS = 3


def connect(address: str, folder: Path) -> str:
    """Connect through the node that lives in `folder`, and give its id."""
    sys.excepthook = ray_worker.normal_excepthook
    # Ray prints its notices of dead workers and nodes on standard output, in colour, whatever it is told.
    ray_worker.print_to_stdstream = _log_notice  # type: ignore[assignment]
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, _temp_dir=str(folder), log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        raise StartError(f"could not connect to Ray at {address}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)
    return ray.get_runtime_context().get_node_id()


def disconnect() -> None:
    """Ray's goodbye to a dead or hung head can take minutes, so it gets a thread that we can leave behind."""
    atexit.unregister(ray.shutdown)
    goodbye = threading.Thread(target=ray.shutdown, name="tilemul-disconnect", daemon=True)
    goodbye.start()
    goodbye.join(_DISCONNECT_SECONDS)


class LocalStore:
    """The object store of the node that this process is connected through."""

    def __init__(self, node_id: str) -> None:
        self._node_id, self._pages = node_id, HugePages()
        self.hold(np.zeros(INLINE_BYTES, np.uint8))  # which shows where the store is mapped

    def hold(self, array: Array) -> Shard:
        self._pages.expect(array.nbytes)
        try:
            reference = ray.put((array,))
            return Shard(self._node_id, array.nbytes, self._pages.view(ray.get(reference)[0]), reference)
        except (RayError, OSError) as error:
            raise WorkerLost(f"this node's object store took no shard ({type(error).__name__})") from error


def _log_notice(notice: dict[str, Any], **_: Any) -> None:
    _log.debug("Ray says: %s", " ".join(notice["lines"]))
