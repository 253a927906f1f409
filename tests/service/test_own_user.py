"""Without a key, a server answers only the user that it runs as."""

import asyncio
import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest

import tilemul
from tests.servers import local_server
from tests.users import as_another_user, needs_root
from tests.wire import connect, problem, put, whole_numbers
from tilemul_service._http import peers

CHECKS = [peers._search_processes, *([peers._ask_kernel] if sys.platform == "linux" else [])]
# Where the server listens, and how the client spells that.
ADDRESSES = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]


def family_of(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listening_on(host):
    try:
        return socket.create_server((host, 0), family=family_of(host))
    except OSError:
        pytest.skip(f"this machine has no {host}")


def call(url, method, path, **request):
    return httpx.request(method, url + path, trust_env=False, verify=False, **request)


@needs_root
def test_another_user_gets_only_health(server):
    with connect(server) as http:
        put(http, "mine", whole_numbers(2, 2))
        for route in (
            "GET /v1/matrices/mine/data",
            "DELETE /v1/matrices/mine",
            "POST /v1/matmul",
            "GET /metrics",
        ):
            with as_another_user(call, server.url, *route.split()) as reply:
                assert "only the user who started it" in problem(reply, 403, "forbidden")
        with as_another_user(call, server.url, "GET", "/readyz") as reply:
            assert reply.status_code == 200
        assert http.delete("/v1/matrices/mine").status_code == 204


@needs_root
def test_a_key_serves_any_user():
    with (
        local_server("--api-key", "shared") as server,
        as_another_user(
            call, server.url, "GET", "/v1/cache", headers={"Authorization": "Bearer shared"}
        ) as reply,
    ):
        assert reply.status_code == 200


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("host", "spelt"), ADDRESSES)
@pytest.mark.parametrize("is_own", [True, pytest.param(False, marks=needs_root)])
def test_a_connection_is_known_by_its_user(check, host, spelt, is_own):
    held = []

    def hold_a_connection(port):
        held.append(socket.create_connection((spelt, port)))

    listening_on("::1" if ":" in spelt else host).close()
    with listening_on(host) as listening, contextlib.ExitStack() as stack:
        if is_own:
            hold_a_connection(listening.getsockname()[1])
            stack.enter_context(held[0])
        else:
            stack.enter_context(as_another_user(hold_a_connection, listening.getsockname()[1]))
        assert asyncio.run(check(stack.enter_context(listening.accept()[0]))) is is_own


@needs_root
@pytest.mark.parametrize("check", CHECKS)
def test_a_connection_that_another_user_has_closed_does_not_pass_for_roots(check):
    def send_and_close(address):
        with socket.create_connection(address) as client:
            client.sendall(b"a request")

    with (
        listening_on("127.0.0.1") as listening,
        as_another_user(send_and_close, listening.getsockname()),
        listening.accept()[0] as connection,
    ):
        assert os.geteuid() == 0
        assert not asyncio.run(check(connection))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_kernel_is_asked_where_it_can_be(host):
    with listening_on(host) as listening:
        assert peers.peer_check_for(listening) is CHECKS[-1]


@needs_root
def test_another_user_cannot_read_a_data_folder_that_was_open_to_all():
    def readable_bytes(root):
        paths = [Path(folder, name) for folder, _, names in os.walk(root) for name in names]
        return b"".join(path.read_bytes() for path in paths if os.access(path, os.R_OK))

    secret = b"for its owner's eyes"
    with tempfile.TemporaryDirectory(dir="/tmp") as root:  # no other user can enter `tmp_path`
        os.chmod(root, 0o755)
        Path(root, "notes").write_bytes(b"open to all")
        with tilemul.embedded(data_dir=root) as tm:
            tm.put(np.frombuffer(secret, np.uint8).reshape(1, -1), "w")
            tm.create_collection("docs", 1).upsert([1], [[1.0]], [{"text": secret.decode()}])
            assert readable_bytes(root).count(secret) >= 2
            with as_another_user(readable_bytes, root) as seen:
                assert b"open to all" in seen
                assert secret not in seen
