"""The Compose file's own commands, variables and health checks, run on test hosts in place of containers."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
import yaml

import tilemul
from tests.hosts import can_isolate, network
from tests.object_store import needs_s3
from tests.servers import PATIENCE_SECONDS, clean_environment, wait_until

_DEPLOY = Path(__file__).parents[2] / "deploy"
_VARIABLES = {"TILEMUL_API_KEY": "a-key-for-tests", "RAY_AUTH_TOKEN": "a-token-for-tests"}
_PROGRAMS = {"python": [sys.executable], "tilemul": [sys.executable, "-m", "tilemul_service"]}
# What Docker does for a container: a name, the others' names, and its own shared memory.
_CONTAIN = (
    'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs -o "size=$3" shm /dev/shm && shift 3'
    " && ulimit -Sn 256"
)


def services():
    def value(match):
        return _VARIABLES[match[1]] if match[2] == "?" else match[3] or "''"

    text = re.sub(r"\$\{(\w+):([?-])([^}]*)\}", value, (_DEPLOY / "compose.yaml").read_text())
    return yaml.safe_load(text)["services"]


class Container:
    def __init__(self, name, service, host, folder):
        self._name, self._service, self._host, self._folder = name, service, host, folder
        self.process = self._start("tilemul", *service["command"])

    def is_healthy(self):
        return self._start(*self._service["healthcheck"]["test"][1:]).wait() == 0

    def close(self):
        self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    def _start(self, program, *arguments):
        shm_size = self._service["shm_size"].removesuffix("b")
        contain = ["unshare", "--mount", "--uts", "sh", "-c", f'{_CONTAIN} && exec "$@"', "-"]
        given = {name: value for name, value in self._service["environment"].items() if value is not None}
        variables = given | {"TILEMUL_DATA_DIR": str(self._folder / self._name)}
        variables |= {"http_proxy": "http://127.0.0.1:9", "no_proxy": ""}  # Nothing listens there.
        with self._host.entered():
            return subprocess.Popen(
                [*contain, self._name, self._folder / "hosts", shm_size, *_PROGRAMS[program], *arguments],
                env=clean_environment(variables),
            )


@pytest.mark.skipif(not can_isolate(), reason="needs the right to make network namespaces")
def test_the_compose_file_makes_a_working_cluster(tmp_path):
    roles = {"service": "service", "worker-1": "worker", "worker-2": "worker"}
    with network(4) as (*hosts, client_host), contextlib.ExitStack() as stack:
        names = "".join(f"{host.ip} {name}\n" for name, host in zip(roles, hosts, strict=True))
        (tmp_path / "hosts").write_text("127.0.0.1 localhost\n" + names)
        containers = [
            stack.enter_context(contextlib.closing(Container(name, services()[role], host, tmp_path)))
            for (name, role), host in zip(roles.items(), hosts, strict=True)
        ]
        stack.enter_context(client_host.entered())
        for container in containers:
            wait_until(container.is_healthy, PATIENCE_SECONDS)
            assert psutil.Process(container.process.pid).rlimit(psutil.RLIMIT_NOFILE)[0] > 256

        url = f"http://{hosts[0].ip}:8000"
        with tilemul.Client(url, api_key=_VARIABLES["TILEMUL_API_KEY"]) as tm:
            wait_until(lambda: len({worker.node for worker in tm.cluster().workers}) == 3)
            x = np.arange(512 * 512, dtype=np.float64).reshape(512, 512) % 7
            np.testing.assert_array_equal(tm.matmul(x, x, placement="workers"), x @ x)
        with tilemul.Client(url) as stranger, pytest.raises(tilemul.UnauthorizedError):
            stranger.cluster()
    assert [container.process.returncode for container in containers] == [0, 0, 0]


@needs_s3
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.skipif(not can_isolate(), reason="needs the right to make network namespaces")
def test_the_s3_profile_serves_a_bucket_to_those_who_have_its_key(tmp_path):
    s3, keys = (
        services()["s3"],
        {"AWS_ACCESS_KEY_ID": "tilemul", "AWS_SECRET_ACCESS_KEY": "a-secret-for-tests"},
    )
    command = [*s3["entrypoint"], s3["command"][0].replace("$$", "$")]
    check = ["sh", "-c", s3["healthcheck"]["test"][1].replace("$$", "$")]
    bare = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    with network(2) as (host, client), contextlib.ExitStack() as stack:
        with host.entered():
            assert subprocess.run(command, cwd=tmp_path, env=bare).returncode == 1
            server = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=bare | keys))
            stack.callback(server.kill)
            wait_until(
                lambda: subprocess.run(check, cwd=tmp_path, env=bare).returncode == 0, PATIENCE_SECONDS
            )
        code = "import tilemul; tilemul.matmul([[2.0]], [[3.0]], out='s3://data/y')"
        code += "; assert tilemul.matmul('s3://data/y', [1.0]) == 6"
        reach = {"AWS_ENDPOINT_URL": f"http://{host.ip}:8333"}
        with client.entered():
            socket.create_connection((host.ip, 8333)).close()
            subprocess.run([sys.executable, "-c", code], env=clean_environment(reach | keys), check=True)
            assert httpx.get(f"http://{host.ip}:8333/data/y/zarr.json", trust_env=False).status_code == 403


def test_only_the_http_port_is_published():
    by_default = [service for service in services().values() if "profiles" not in service]
    assert [port for service in by_default for port in service.get("ports", [])] == ["127.0.0.1:8000:8000"]


def test_every_container_is_confined():
    for service in services().values():
        assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
        assert "entrypoint" not in service or service["user"] != "root"


def test_no_container_asks_for_limits_that_its_host_may_not_allow():
    assert [path.name for path in _DEPLOY.glob("*.yaml") if "ulimits" in path.read_text()] == []


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("names", ["compose.yaml", "compose.yaml compose.head.yaml", "compose.worker.yaml"])
def test_compose_accepts_the_files(names):
    files = [argument for name in names.split() for argument in ("--file", _DEPLOY / name)]
    addresses = {"HEAD_IP": "127.0.0.1", "NODE_IP": "127.0.0.1"}
    subprocess.run(
        ["docker-compose", *files, "config", "--quiet"], env=os.environ | _VARIABLES | addresses, check=True
    )
