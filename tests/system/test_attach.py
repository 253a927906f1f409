"""`serve --ray-address` against a cluster that `ray start` made, as KubeRay does."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import tilemul
from tests.clusters import SMALL_CACHE, Faults, spread_product
from tests.hosts import can_isolate, family, named, network
from tests.servers import PATIENCE_SECONDS, running_server, wait_until
from tilemul_service._ray import environment
from tilemul_service._ray.network import Place

pytestmark = pytest.mark.skipif(not can_isolate(), reason="a plain Ray listens on every interface")

# Another job of that cluster. Ray spreads actors that ask for no CPU over all nodes; this puts one on each.
_OTHER_JOB = """
import os, ray, sys
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On
ray.init(sys.argv[1], _node_ip_address=sys.argv[1].partition(":")[0], _temp_dir=os.environ["HOME"])
@ray.remote(num_cpus=0, runtime_env={"env_vars": {"GREETING": "hello"}})
class Actor:
    def greet(self):
        return os.environ["GREETING"]
actors = [Actor.options(scheduling_strategy=On(node["NodeID"], soft=False)).remote() for node in ray.nodes()]
assert ray.get([actor.greet.remote() for actor in actors]) == ["hello", "hello"]
"""


@contextlib.contextmanager
def plain_head(host, variables):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, host.entered():
        # Our precautions against stray requests, but none of our tuning, whose names are in lower case.
        safe = environment.for_node(Place(host.ip), os.environ | variables, Path(folder), threads=1)
        head = subprocess.Popen(
            [
                *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"),
                *("--node-ip-address", host.ip, "--port", "6379", "--temp-dir", folder),
                *("--num-cpus", "1", "--num-gpus", "0", "--object-store-memory", str(1 << 30)),
                *("--include-dashboard", "false", "--disable-usage-stats"),
            ],
            env={name: value for name, value in safe.items() if name.isupper()},
            stdout=subprocess.DEVNULL,
        )
        try:
            yield head
        finally:
            for process in family(head):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def test_the_service_joins_a_plain_cluster_uses_its_cpus_and_exits_when_it_goes(tmp_path):
    faults = Faults(tmp_path)
    variables = {"RAY_AUTH_TOKEN": secrets.token_hex(16)} | faults.environment
    with (
        network(2) as (theirs, ours),
        plain_head(theirs, variables) as head,
        ours.entered(),
        running_server("--ray-address", f"{theirs.ip}:6379", *SMALL_CACHE, env=variables) as server,
        tilemul.Client(server.url) as tm,
    ):
        wait_until(lambda: len({worker.node for worker in tm.cluster().workers}) == 2)
        x, stored, product = spread_product(tm)
        assert faults.arrived() & {process.pid for process in family(head)}
        assert tm.matmul(x, stored).tobytes() == product.tobytes()

        with theirs.entered():
            command = [sys.executable, "-c", _OTHER_JOB, f"{theirs.ip}:6379"]
            subprocess.run(
                command, env=named(head, "raylet").parent().environ(), check=True, timeout=PATIENCE_SECONDS
            )

        named(head, "gcs_server").kill()
        assert server.process.wait(PATIENCE_SECONDS) != 0
