import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilemul._http.incoming import Incoming

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def read(raw, packet_bytes=1 << 20, window_bytes=7):
    """The reply in these bytes and its body, when the network delivers so many at a time."""

    class Trickling(socket.socket):
        def recv(self, most):
            return super().recv(min(most, packet_bytes))

    near, far = socket.socketpair()
    with far:
        far.sendall(raw)
    with Trickling(fileno=near.detach()) as sock:
        reply, body, window = Incoming(sock), b"", memoryview(bytearray(window_bytes))
        while count := reply.read_into(window):
            body += window[:count]
        return reply, body


@given(st.lists(st.binary(min_size=1, max_size=40)), st.integers(1, 99), st.integers(1, 99))
def test_every_framing_gives_the_same_body_however_it_arrives(chunks, packet_bytes, window_bytes):
    body = b"".join(chunks)
    framed = b"".join(b"%X;name=value\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    for raw, frees_socket in [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"content-LENGTH:%d \r\n\r\n" % len(body) + body, True),
        (CHUNKED + framed + b"0\r\nTrailer: yes\r\n\r\n", True),
        (OK + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body, False),
        (b"HTTP/1.0 200\r\n\r\n" + body, False),
    ]:
        reply, arrived = read(raw, packet_bytes, window_bytes)
        assert (reply.status, arrived, reply.frees_socket) == (200, body, frees_socket)


def test_no_content_needs_no_length():
    assert read(b"HTTP/1.1 204 No Content\r\n\r\n")[0].frees_socket


@pytest.mark.parametrize("whole", [OK + b"Content-Length: 3\r\n\r\nabc", CHUNKED + b"3\r\nabc\r\n0\r\n\r\n"])
def test_a_reply_cut_anywhere_is_an_error(whole):
    for length in range(len(whole)):
        with pytest.raises(ConnectionError):
            read(whole[:length])


@pytest.mark.parametrize(
    "raw", [b"SSH-2.0-server\r\n\r\n", CHUNKED + b"-1\r\nabc", CHUNKED + b"1\r\naxyz\r\n"]
)
def test_what_is_not_http_is_an_error(raw):
    with pytest.raises(ConnectionError, match=r"not HTTP|malformed"):
        read(raw)
