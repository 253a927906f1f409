"""A large body is received in place, past the parser, and a large result is sent from where it lies."""

import contextlib
import io
import mmap
from http.client import HTTPResponse

import numpy as np
import pytest

from tests.servers import wait_until
from tests.wire import connect, metric, npy, put, raw_socket, whole_numbers
from tilemul._contract.wire import npy as npy_format
from tilemul_service._http import replies

X = whole_numbers(700_000, 2)
HEAD = b"POST /v1/matmul?b=swap HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(npy(X))
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        put(client, "swap", np.array([[0, 1], [1, 0]], np.float32))
        yield client
        client.delete("/v1/matrices/swap")


def test_most_of_a_large_body_is_received_in_place_and_the_connection_goes_on(server, http):
    before = metric(http, "filled_bytes_total")
    with raw_socket(server) as client:
        for _ in range(2):
            client.sendall(HEAD + npy(X))
            with contextlib.closing(HTTPResponse(client)) as response:
                response.begin()
                assert np.array_equal(np.load(io.BytesIO(response.read())), X[:, ::-1])
    assert metric(http, "filled_bytes_total") - before > 2 * (X.nbytes - 2**20)


def test_a_request_behind_a_large_body_is_answered_in_turn(server, http):
    with raw_socket(server) as client:
        client.sendall(HEAD + npy(X) + HEALTH)
        both = b"".join(iter(lambda: client.recv(1 << 20), b""))
    assert b'"status":"ok"' in both.partition(npy(X[:, ::-1]))[2]


def test_a_hang_up_within_a_large_body_ends_its_request(server, http):
    before = metric(http, "filled_bytes_total")
    with raw_socket(server) as client:
        client.sendall(HEAD + npy(X)[:-1])
        wait_until(lambda: metric(http, "filled_bytes_total") > before)
        assert metric(http, "requests_in_progress") == 2
    wait_until(lambda: metric(http, "requests_in_progress") == 1)


@pytest.mark.parametrize(
    ("array", "needs_thread"),
    [(X, False), (X.ravel(), False), (X.T, True), (np.frombuffer(mmap.mmap(-1, X.nbytes)), True)],
    ids=["plain", "view", "strided", "mapped"],
)
def test_only_a_result_that_must_be_read_or_copied_is_sent_through_a_thread(array, needs_thread, monkeypatch):
    paged = []
    monkeypatch.setattr(replies, "_paged_in", lambda *arguments: paged.append(arguments) or iter(()))
    replies.body_response(npy_format.encode(array), {})
    assert bool(paged) == needs_thread
