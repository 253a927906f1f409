"""What happens below the routes: upgrades, long heads, HEAD, and more connections than descriptors."""

import contextlib
import json
import resource
import shutil
import subprocess
import sys
from http.client import HTTPResponse

import numpy as np
import pytest

from tests.servers import wait_until
from tests.wire import (
    connect,
    ended,
    endless_product,
    metric,
    npy,
    put,
    raw_socket,
    submit,
    whole_numbers,
)

TINY = b'{"a": [[2]], "b": [[3]]}'
H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        yield client


def product(headers=b""):
    return b"POST /v1/matmul HTTP/1.1\r\nHost: localhost\r\n%bContent-Length: %d\r\n\r\n%b" % (
        headers,
        len(TINY),
        TINY,
    )


def reply_to(client):
    with contextlib.closing(HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.loads(response.read())


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("rows", [1, 300_000])
def test_curl_may_ask_for_http2(server, http, rows):
    x = whole_numbers(rows, 2)
    put(http, "h2c", np.eye(2, dtype=np.float32))
    command = ["curl", "-fsS", "--noproxy", "*", "--http2", "--data-binary", "@-"]
    done = subprocess.run([*command, f"{server.url}/v1/matmul?b=h2c"], input=npy(x), capture_output=True)
    assert done.stdout == npy(x), done.stderr


def test_an_upgrade_is_declined_however_the_body_comes(server):
    chunked = b"POST /v1/matmul HTTP/1.1\r\nHost: localhost\r\n"
    chunked += b"%bTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n"
    websocket = b"Connection: upgrade\r\nUpgrade: websocket\r\n"
    with raw_socket(server) as client:
        for request in (product(H2C), chunked % (H2C, len(TINY), TINY), product(websocket), product()):
            client.sendall(request)
            assert reply_to(client)[1]["data"] == [[6]]
        client.sendall(product(H2C + b"Expect: 100-continue\r\n").removesuffix(TINY))
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(TINY)
        assert reply_to(client)[1]["data"] == [[6]]
        client.sendall(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n")
        assert reply_to(client)[0] == 400


@pytest.mark.parametrize(
    ("query_bytes", "header_bytes", "status"),
    [(65_000, 65_000, 200), (0, 132_000, 431), (0, 9_000_000, 431), (80_000, 0, 414), (9_000_000, 0, 414)],
)
def test_a_long_head_is_named(server, query_bytes, header_bytes, status):
    with raw_socket(server) as client:
        client.sendall(
            b"GET /healthz?%b HTTP/1.1\r\nHost: localhost\r\nX: %b\r\n\r\n"
            % (b"q" * query_bytes, b"x" * header_bytes)
        )
        answered, document = reply_to(client)
    assert answered == status
    assert status == 200 or document["type"] == "urn:tilemul:too-large"


@pytest.mark.parametrize("before", [0, 1])
def test_a_hang_up_cancels_a_product_that_has_requests_pipelined_behind_it(server, http, before):
    body = json.dumps(endless_product(http)).encode()
    endless = b"POST /v1/matmul HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )
    with raw_socket(server) as client:
        client.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * before + endless + product() * 2)
        wait_until(lambda: metric(http, "products_in_progress") == 1)
    wait_until(lambda: metric(http, "products_in_progress") == 0)


def test_head_is_get_without_the_body(http):
    put(http, "headed", whole_numbers(1000, 1000))
    job = submit(http, content=TINY)
    ended(http, job)
    downloads = ["/v1/matrices/headed/data", f"{job}/result"]
    for path in [*downloads, f"{job}/trace", f"{job}/events", "/v1/matrices/absent/data", "/healthz", "/"]:
        for headers in ({}, {"Range": "bytes=2-5"}):
            head, got = http.head(path, headers=headers), http.get(path, headers=headers)
            assert (head.status_code, head.content) == (got.status_code, b"")
            for name in ("content-length", "content-type", "content-range", "etag", "accept-ranges"):
                assert head.headers.get(name) == got.headers.get(name)
    http.delete("/v1/matrices/headed")


@contextlib.contextmanager
def open_files_limited(pid, limit):
    usual = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit or usual[1], usual[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, usual)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_connections_past_the_descriptors_wait_and_are_all_served(server):
    with contextlib.ExitStack() as stack:
        stack.enter_context(open_files_limited(0, None))
        stack.enter_context(open_files_limited(server.process.pid, 1024))
        clients = [stack.enter_context(raw_socket(server)) for _ in range(1100)]
        wait_until(lambda: "new connections must wait" in server.log.read_text())
        for client in clients:
            client.sendall(product())
        assert [reply_to(client)[0] for client in clients] == [200] * len(clients)
