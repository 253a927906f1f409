"""The `tilemul` command, with the library's `LocalBackend` where `serve` would start Ray.

All else is the real server. `tests.servers.local_server` runs this file.
"""

import os
import threading
import time

import numpy as np

from tilemul._contract.reports import ClusterInfo, WorkerInfo
from tilemul_service._cli import main
from tilemul_service._ray import cluster
from tilemul_workers._engine.native import families
from tilemul_workers._running.local_backend import LocalBackend

_THREADS = 2
_CACHE_BYTES = _FLIGHT_BYTES = 1 << 30


class LocalCluster(LocalBackend):
    """Adds what the service asks of a cluster beyond the backend's own methods."""

    failed = threading.Event()

    @classmethod
    def start(cls, settings, meanwhile):
        return cls(settings.threads or _THREADS, settings.cache_bytes or _CACHE_BYTES, _FLIGHT_BYTES)

    def info(self):
        [node] = self.nodes()
        worker = WorkerInfo(
            name="worker", node=node.id, pid=os.getpid(), threads=node.threads, kernels=families()
        )
        return ClusterInfo(workers=[worker])

    def trouble(self):
        return None


def follow_clock(path):
    """Puts Python's clocks ahead by the seconds in this file, which `tests.servers.Clock` writes."""
    ahead, wall, monotonic = np.memmap(path, np.float64, "r").data, time.time, time.monotonic
    time.time, time.monotonic = lambda: wall() + ahead[0], lambda: monotonic() + ahead[0]


if __name__ == "__main__":
    if "TEST_CLOCK" in os.environ:
        follow_clock(os.environ["TEST_CLOCK"])
    cluster.Cluster = LocalCluster
    main()
