"""Starts the two processes of Ray that we need: the raylet, and on a head the control store.

`ray.init` and `ray start` also launch five Python helpers: dashboard, autoscaler, log monitor and two agents.
They take most of the start-up time and some 250 MiB, wake up all day, and one of them is what contacts cloud
metadata addresses. Ray has no public way to leave them out, so this module, and no other, leans on its
internals. That is why the dependency is held to one minor release.
"""

import time
from pathlib import Path
from typing import Any
from unittest import mock

from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import AuthenticationError

from tilemul_service._ray.capacity import Capacity
from tilemul_service._ray.errors import StartError
from tilemul_service._ray.network import PORT_COUNT, Place

# The raylet insists on running a command for each agent, and ties it to its own life by a pipe.
_NO_AGENT = '/bin/sh -c "read line"'
_UNUSED_PORT = -1


class _BareNode(Node):
    def start_api_server(self, **_: Any) -> None:
        pass

    def start_ray_processes(self) -> None:
        """Ray's own wait for the raylet sleeps a second at a time, and does not notice its death."""
        super().start_ray_processes()  # type: ignore[no-untyped-call]
        raylet, head = self.all_processes["raylet"][0].process, self.get_gcs_client()  # type: ignore[no-untyped-call]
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


def start(place: Place, capacity: Capacity, folder: str) -> tuple[str, set[int]]:
    """The head's address, and the ids of the processes that the node cannot live without."""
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
    raylet_flags = [
        f"--dashboard_agent_command={_NO_AGENT}",
        f"--runtime_env_agent_command={_NO_AGENT}",
        f"--metrics-agent-port={_UNUSED_PORT}",
        f"--metrics_export_port={_UNUSED_PORT}",
        f"--dashboard_agent_listen_port={_UNUSED_PORT}",
        f"--runtime_env_agent_port={_UNUSED_PORT}",
        f"--maximum_startup_concurrency={capacity.workers}",
    ]
    start_process = services.start_ray_process

    def start_with_flags(command: list[str], kind: str, **options: Any) -> Any:
        return start_process(command + raylet_flags if kind == "raylet" else command, kind, **options)

    try:
        with mock.patch.object(services, "start_ray_process", start_with_flags):
            node = _BareNode(parameters, head=is_head, shutdown_at_exit=False)
    except AuthenticationError:
        raise StartError(f"the head at {place.head_address} refused this node's RAY_AUTH_TOKEN") from None
    return node.gcs_address, {info.process.pid for infos in node.all_processes.values() for info in infos}


def _ports(first: int | None) -> dict[str, Any]:
    if first is None:
        return {"min_worker_port": 0, "max_worker_port": 0}
    return {
        "node_manager_port": first,
        "object_manager_port": first + 1,
        "min_worker_port": first + 2,
        "max_worker_port": first + PORT_COUNT - 2,
    }
