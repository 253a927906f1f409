"""Every use of a private name of Ray's. They are why the dependency is held to one minor release.

`start_node` starts the two processes of Ray that we need: the raylet, and on a head the control store.
`ray.init` and `ray start` also launch five Python helpers: dashboard, autoscaler, log monitor and two agents.
They take most of the start-up time and some 250 MiB, wake up all day, and one of them is what contacts cloud
metadata addresses. Ray has no public way to leave them out.
"""

import atexit
import logging
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import services, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_and_label_spec import ResourceAndLabelSpec
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from tilemul_service._ray.capacity import Capacity, is_tilemul_node
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.network import PORT_COUNT, Place

_log = logging.getLogger(__name__)

# The raylet insists on running a command for each agent, and ties it to its own life by a pipe.
_NO_AGENT = '/bin/sh -c "read line"'
_UNUSED_PORT = -1
_DISCONNECT_SECONDS = 3


class _BareNode(Node):
    """A Ray node without the helpers."""

    def __init__(self, parameters: RayParams, workers: int, *, head: bool) -> None:
        self._workers = workers
        # On a TPU machine, Ray's search for accelerators would go on to ask the cloud's metadata server.
        with mock.patch.object(ResourceAndLabelSpec, "_get_current_node_accelerator", return_value=(None, 0)):
            super().__init__(parameters, head=head, shutdown_at_exit=False)

    def start_api_server(self, **_: Any) -> None:
        pass

    def start_ray_processes(self) -> None:
        """Starts the raylet with our flags, and waits until the head knows it.

        Ray's own wait sleeps a second at a time, and does not notice the raylet's death.
        """
        head, start_process = self.get_gcs_client(), services.start_ray_process  # type: ignore[no-untyped-call]
        flags = [
            f"--dashboard_agent_command={_NO_AGENT}",
            f"--metrics-agent-port={_UNUSED_PORT}",
            f"--metrics_export_port={_UNUSED_PORT}",
            f"--dashboard_agent_listen_port={_UNUSED_PORT}",
            f"--maximum_startup_concurrency={self._workers}",
        ]
        # In a shared cluster, others' actors that ask for no CPU land here too, and may need this agent.
        nodes = head.get_all_node_info(timeout=30).values()
        if self.head or any(node.is_head_node and is_tilemul_node(node.labels) for node in nodes):
            flags += [f"--runtime_env_agent_command={_NO_AGENT}", f"--runtime_env_agent_port={_UNUSED_PORT}"]

        def start_with_flags(command: list[str], kind: str, **options: Any) -> Any:
            return start_process(command + flags if kind == "raylet" else command, kind, **options)

        with mock.patch.object(services, "start_ray_process", start_with_flags):
            super().start_ray_processes()  # type: ignore[no-untyped-call]
        raylet = self.all_processes["raylet"][0].process
        while not any(node_id.hex() == self.node_id for node_id in head.get_all_node_info(timeout=30)):
            if raylet.poll() is not None:
                log = Path(self._logs_dir, "raylet.err").read_text(errors="replace")
                raise RuntimeError(f"the raylet ended with status {raylet.returncode}. {log}")
            time.sleep(0.01)

    def check_version_info(self) -> None:
        try:
            super().check_version_info()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            raise StartError(f"every node needs the same Ray and Python. {error}") from None


class _JobWithoutPaths(JobConfig):
    """Keeps our current folder off each worker's path, where a `numpy.py` of the user's would be run."""

    def _serialize(self) -> Any:
        self._py_driver_sys_path = []
        return super()._serialize()


def connect(address: str, folder: Path) -> str:
    """Connects through the node in `folder`, and returns its id. Ray may not take the process over."""
    sys.excepthook = worker.normal_excepthook
    # Ray prints its notices of dead workers and nodes on standard output, in colour, whatever it is told.
    worker.print_to_stdstream = _log_notice  # type: ignore[assignment]
    job, on_terminate = _JobWithoutPaths(), signal.getsignal(signal.SIGTERM)
    try:
        ray.init(
            address, job_config=job, _temp_dir=str(folder), log_to_driver=False, logging_level=logging.ERROR
        )
    except (ConnectionError, RuntimeError) as error:
        raise StartError(f"could not connect to Ray at {address}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)
    return ray.get_runtime_context().get_node_id()


def disconnect() -> None:
    """Leaves Ray. With a dead or hung head that takes minutes, so it gets a thread that we can abandon."""
    atexit.unregister(ray.shutdown)
    goodbye = threading.Thread(target=ray.shutdown, name="tilemul-disconnect", daemon=True)
    goodbye.start()
    goodbye.join(_DISCONNECT_SECONDS)


def _log_notice(notice: dict[str, Any], **_: Any) -> None:
    _log.debug("Ray says: %s", " ".join(notice["lines"]))


def start_node(place: Place, capacity: Capacity, folder: str) -> tuple[str, dict[int, str]]:
    """Starts a node. Returns the head's address, and the names of its vital processes by their ids."""
    is_head = place.head_address is None
    parameters = RayParams(
        gcs_address=place.head_address,
        node_ip_address=place.node_ip,
        gcs_server_port=place.head_port if is_head else None,
        temp_dir=folder,
        num_cpus=0,  # Our actors need none, and other jobs of a shared cluster should not land here.
        num_gpus=0,
        memory=capacity.store_bytes,
        object_store_memory=capacity.store_bytes,
        labels=capacity.labels(),
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]
        _system_config={"automatic_object_spilling_enabled": False} if is_head else None,  # type: ignore[dict-item]
        **_ports(place.first_port),
    )
    try:
        node = _BareNode(parameters, capacity.workers, head=is_head)
    except AuthenticationError:
        raise StartError(f"the head at {place.head_address} refused this node's RAY_AUTH_TOKEN") from None
    return node.gcs_address, {infos[0].process.pid: name for name, infos in node.all_processes.items()}


def _ports(first: int | None) -> dict[str, Any]:
    if first is None:
        return {"min_worker_port": 0, "max_worker_port": 0}
    return {
        "node_manager_port": first,
        "object_manager_port": first + 1,
        "min_worker_port": first + 2,
        "max_worker_port": first + PORT_COUNT - 3,
        "runtime_env_agent_port": first + PORT_COUNT - 2,
    }
