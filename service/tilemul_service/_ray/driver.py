"""This process's own connection to Ray, made without letting Ray take the process over."""

import atexit
import signal
import threading
from pathlib import Path

import ray

from tilemul_service._ray import internals
from tilemul_service._ray.errors import StartError

_DISCONNECT_SECONDS = 3


def connect(address: str, folder: Path) -> str:
    """Connect through the node that lives in `folder`, and give its id."""
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        internals.init(address, folder)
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
