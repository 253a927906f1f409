"""A real service with real worker nodes, each on a test host of its own, for faults to be aimed at."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import psutil

import tilemul
from tests.hosts import family, network
from tests.servers import PATIENCE_SECONDS, clean_environment, running_server, wait_until

SMALL_CACHE = ("--workers", 1, "--threads", 1, "--cache-bytes", "64MiB")
_FAULTS = Path(__file__).parent / "faults"


class Faults:
    """Steers the workers that were started with `environment`: see faults/sitecustomize.py."""

    FATAL_DEPTH = 1237
    GATED_DEPTH = 1024

    def __init__(self, folder):
        self._folder = folder
        self.environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_FAULTS), os.getenv("PYTHONPATH")])),
            "FAULTS_FOLDER": str(folder),
            "FAULTS_FATAL_DEPTH": str(self.FATAL_DEPTH),
            "FAULTS_GATED_DEPTH": str(self.GATED_DEPTH),
        }

    @contextlib.contextmanager
    def gate(self):
        """Tiles of the gated depth wait, inside their workers, until this ends."""
        for mark in self._folder.glob("*.arrived"):
            mark.unlink()
        (self._folder / "gate").touch()
        try:
            yield
        finally:
            (self._folder / "gate").unlink()

    def arrived(self):
        """The processes that began a tile of the gated depth since the gate last closed."""
        return {int(mark.stem) for mark in self._folder.glob("*.arrived")}


class Deployment:
    """Host 0 runs the service, and the others a `tilemul worker` each."""

    def __init__(self, hosts, folder, node_flags, service_flags, env):
        self.hosts, self.folder = hosts, folder
        self.token = secrets.token_hex(16)
        self.env = {"RAY_AUTH_TOKEN": self.token} | env
        self.ray_port, self.http_port = _free_ports(2)
        self.ray_address = f"{hosts[0].ip}:{self.ray_port}"
        self._node_flags, self._service_flags = ("--ray-port", self.ray_port, *node_flags), service_flags
        self.tm = tilemul.Client(f"http://127.0.0.1:{self.http_port}")
        self.server = None
        self.workers = {}
        self._service = contextlib.ExitStack()

    def start_service(self):
        self._service.close()
        flags = ("--head", "--node-ip", self.hosts[0].ip, "--port", self.http_port, *self._service_flags)
        server = running_server(*self._node_flags, *flags, data_dir=self.folder / "data", env=self.env)
        self.server = self._service.enter_context(server)

    def start_worker(self, number):
        command = [sys.executable, "-m", "tilemul_service", "worker", "--ray-address", self.ray_address]
        with self.hosts[number].entered(), self.log(number).open("ab") as log:
            self.workers[number] = subprocess.Popen(
                [*command, *map(str, self._node_flags)],
                env=clean_environment(self.env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill_node(self, number):
        """As a power cut would, but for the keeper, which then finds its lifeline closed and tidies up."""
        worker = self.workers.pop(number)
        supervisor, *others = family(worker)
        for process in [*others[1:], supervisor]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        worker.wait()

    def log(self, number):
        return self.folder / f"worker-{number}.log"

    def node_ids(self):
        return {worker.node for worker in self.tm.cluster().workers}

    def wait_for_nodes(self, count):
        wait_until(lambda: len(self.node_ids()) == count, PATIENCE_SECONDS)

    def pids(self, number):
        """Of the worker processes on one host."""
        own = {process.pid for process in family(self.workers[number] if number else self.server.process)}
        return [worker.pid for worker in self.tm.cluster().workers if worker.pid in own]

    def processes(self):
        return [process for root in (self.server.process, *self.workers.values()) for process in family(root)]

    def close(self):
        self.tm.close()
        for worker in self.workers.values():
            worker.terminate()
        for worker in self.workers.values():
            worker.wait(PATIENCE_SECONDS)
        self._service.close()


@contextlib.contextmanager
def running_cluster(nodes, *node_flags, service_flags=(), env=None):
    """Starts the workers before their head, as an orchestrator well may, and waits until all have joined.

    For as long as it runs, the calling thread lives on the service's host.
    """
    with network(nodes) as hosts, hosts[0].entered(), tempfile.TemporaryDirectory() as folder:
        deployment = Deployment(hosts, Path(folder), node_flags, service_flags, env or {})
        with contextlib.closing(deployment):
            for number in range(1, nodes):
                deployment.start_worker(number)
            deployment.start_service()
            deployment.wait_for_nodes(nodes)
            yield deployment


def spread_product(tm, rows=8):
    """Operands of the gated depth, and their product. The stored one overflows two nodes' `SMALL_CACHE`."""
    generator = np.random.default_rng(5)
    x = generator.standard_normal((rows, Faults.GATED_DEPTH), np.float32)
    weights = generator.standard_normal((Faults.GATED_DEPTH, 36 * 1024), np.float32)
    stored = tm.put(weights, name="spread")
    product = tm.matmul(x, stored, placement="workers")
    np.testing.assert_allclose(product, x @ weights, atol=1e-3)
    return x, stored, product


def metric(url, name):
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return float(next(line for line in lines if line.startswith(f"{name} ")).split()[1])


def _free_ports(count):
    """Below the range of outgoing connections, so that none can take them while the service restarts."""
    ports = []
    while len(ports) < count:
        port = 20_000 + 100 * secrets.randbelow(120)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports += [port] * (port not in ports)
    return ports
