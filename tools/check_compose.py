"""Runs deploy/compose.yaml on a real container engine, through the life of a deployment.

It uses `docker compose`, or the command in $COMPOSE. Its project, image, volume and port are its own, and are
removed at the end, so a deployment on the same engine is left alone.
"""

import json
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilemul

ROOT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 180
DOCUMENTED_COMMAND = "docker compose -f deploy/compose.yaml"
# Nothing listens there, so whatever a container sends to its proxy fails.
DEAD_PROXY = {"http_proxy": "http://127.0.0.1:9", "no_proxy": ""}
# The engine takes its own `kill` for a wish, and restarts nothing. This is a crash.
CRASH = "import psutil; min(psutil.Process(1).children(), key=psutil.Process.create_time).kill()"


class Deployment:
    """One Compose project, with a stored matrix whose product is known."""

    def __init__(self, folder: Path) -> None:
        name, key = f"tilemul-check-{secrets.token_hex(4)}", secrets.token_hex(32)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        changes = {"image": name, "environment": DEAD_PROXY}
        override = folder / "override.yaml"
        # It uses no location, and an offline engine need then hold only the required packages.
        service = changes | {"build": {"args": {"EXTRAS": ""}}}
        override.write_text(json.dumps({"services": {"service": service, "worker": changes}}))
        files = ["-p", name, "-f", str(ROOT / "deploy/compose.yaml"), "-f", str(override)]
        self._command = f"{os.environ.get('COMPOSE', 'docker compose')} {shlex.join(files)}"
        self._folder = folder
        self._variables = os.environ | {
            "TILEMUL_API_KEY": key,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "HTTP_ADDRESS": address,
            "NODE_CPUS": "1",
            "NODE_SHM_SIZE": "256mb",  # So that the matrix needs the caches of all three nodes.
        }
        self.tm = tilemul.Client(f"http://{address}", api_key=key)
        # Small whole numbers, whose sums are exact in float32.
        generator = np.random.default_rng(0)
        self.x = generator.integers(-8, 8, (64, 1024)).astype(np.float32)
        self.weights = generator.integers(-8, 8, (1024, 56 * 1024)).astype(np.float32)
        self.product = self.x @ self.weights

    def compose(self, arguments: str, *, check: bool = True) -> str:
        command = f"{self._command} {arguments}"
        done = subprocess.run(
            command, shell=True, cwd=self._folder, env=self._variables, capture_output=True, text=True
        )
        if check and done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def nodes(self) -> set[str]:
        """Empty while the service is away."""
        try:
            return {worker.node for worker in self.tm.cluster().workers}
        except tilemul.Error:
            return set()

    def scale(self, workers: int) -> None:
        self.compose(f"up --wait --no-recreate --scale worker={workers}")
        self.check_product(nodes=1 + workers)

    def crash(self, container: str) -> None:
        self.compose(f"exec -T {container} python -c {shlex.quote(CRASH)}", check=False)  # It dies too.

    def check_product(self, nodes: int) -> None:
        wait_until(lambda: len(self.nodes()) == nodes, f"a cluster of {nodes} nodes")
        np.testing.assert_array_equal(self.tm.matmul(self.x, "weights", placement="workers"), self.product)


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited {PATIENCE_SECONDS} s in vain for {what}")
        time.sleep(0.5)


def up(site: Deployment) -> None:
    site.compose("up --build --wait --scale worker=2")
    site.tm.put(site.weights, name="weights")


def a_product_on_three_nodes(site: Deployment) -> None:
    site.check_product(nodes=3)
    job = site.tm.submit(site.x, "weights", placement="workers")
    np.testing.assert_array_equal(job.result(PATIENCE_SECONDS), site.product)
    lanes = {event["args"]["lane"] for event in job.trace()["traceEvents"] if event["name"] == "tile"}
    assert len({worker.node for worker in site.tm.cluster().workers if worker.name in lanes}) == 3, lanes


def scaling(site: Deployment) -> None:
    site.scale(workers=3)
    site.scale(workers=2)


def a_killed_worker(site: Deployment) -> None:
    before = site.nodes()
    site.crash("worker")
    np.testing.assert_array_equal(site.tm.matmul(site.x, "weights", placement="workers"), site.product)
    wait_until(lambda: bool(site.nodes() - before), "the worker's container to restart")
    site.check_product(nodes=3)


def a_killed_service(site: Deployment) -> None:
    before, job = site.nodes(), site.tm.submit(site.x, "weights", placement="workers")
    site.crash("service")
    wait_until(lambda: bool(site.nodes() - before), "the service's container to restart")
    np.testing.assert_array_equal(job.result(PATIENCE_SECONDS), site.product)
    site.check_product(nodes=3)


def down_and_up(site: Deployment) -> None:
    site.compose("down")
    site.scale(workers=2)


def backup_and_restore(site: Deployment) -> None:
    """Runs the very commands of the manual."""
    section = (ROOT / "docs/deployment.md").read_text().partition("\n## Backups\n")[2].partition("\n## ")[0]
    backup, restore = (
        [line.removeprefix(DOCUMENTED_COMMAND) for line in block.splitlines()]
        for block in re.findall(r"```text\n(.*?)```", section, re.DOTALL)
    )
    for arguments in backup:
        site.compose(arguments)
    wait_until(lambda: bool(site.nodes()), "the service to start again")
    site.tm.delete("weights")
    for arguments in restore:
        site.compose(arguments)
    site.check_product(nodes=3)


STEPS = [
    up,
    a_product_on_three_nodes,
    scaling,
    a_killed_worker,
    a_killed_service,
    down_and_up,
    backup_and_restore,
]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        site = Deployment(Path(folder))
        try:
            for step in STEPS:
                step(site)
                print(f"{step.__name__.replace('_', ' ')}: passed", flush=True)
        except BaseException:
            print(site.compose("logs --tail 30", check=False), file=sys.stderr)
            raise
        finally:
            site.tm.close()
            site.compose("down --volumes --rmi all", check=False)


if __name__ == "__main__":
    main()
