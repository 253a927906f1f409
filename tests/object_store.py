"""A real S3 server for tests: SeaweedFS, on loopback or on a test host, with one bucket called `data`."""

import contextlib
import json
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.servers import PATIENCE_SECONDS, wait_until

needs_s3 = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed` on the PATH")

_PARTS = ("master", "volume", "filer", "s3")


def _free_ports(ip, count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((ip, 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running_s3(ip="127.0.0.1", host=contextlib.nullcontext):
    """Gives the variables that lead to it. `host` enters the network namespace that has the address."""
    key, secret = "test" + secrets.token_hex(8), secrets.token_hex(16)
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": key, "secretKey": secret}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        with host():
            names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
            ports = dict(zip(names, _free_ports(ip, len(names)), strict=True))
            flags = ports | {
                "dir": folder,
                "ip": ip,
                "master.peers": "none",
                "master.telemetry": "false",
                "master.volumeSizeLimitMB": 1024,
                "volume.max": 64,
                "volume.minFreeSpace": "100MiB",
                "filer.localSocket": f"{folder}/filer.sock",
                "s3": "true",
                "s3.config": f"{folder}/s3.json",
                "s3.localSocket": f"{folder}/s3.sock",
                "s3.port.iceberg": 0,
            }
            log = stack.enter_context(Path(folder, "log").open("wb"))
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            endpoint, filer = (f"http://{ip}:{ports[name]}" for name in ("s3.port", "filer.port"))

            def is_up():
                assert process.poll() is None, Path(folder, "log").read_text()
                with (
                    contextlib.suppress(httpx.TransportError),
                    httpx.Client(trust_env=False, verify=False) as http,
                ):
                    http.get(endpoint)
                    return http.put(f"{filer}/buckets/data/.probe", content=b"up").is_success

            wait_until(is_up, PATIENCE_SECONDS)
        yield {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
