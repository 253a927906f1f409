"""However a proxy frames a reply, the SDK gets its whole body or an error, and reuses only a clean socket."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, strategies as st

import tilemul
from tilemul._http.blocking import BlockingTransport
from tilemul._http.channel import Channel
from tilemul._http.endpoint import find_endpoint
from tilemul._http.transport import Request, finish

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def read(raw, packet_bytes=1 << 20):
    """The status and body in these bytes, sent so many at a time, and whether the connection was kept."""

    def answer(listener):
        with listener.accept()[0] as peer:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.recv(4096)
            for start in range(0, len(raw), packet_bytes):
                peer.sendall(raw[start : start + packet_bytes])

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(answer, listener)
        transport = BlockingTransport(find_endpoint(f"127.0.0.1:{listener.getsockname()[1]}", ""), 60)
        reply = finish(Channel(transport, 0).fetch(Request("GET", "/")))
        return reply.status, bytes(reply.body), bool(transport._idle)


@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1), st.integers(1, 99))
def test_every_framing_gives_the_same_body_however_it_arrives(chunks, packet_bytes):
    body = b"".join(chunks)
    framed = b"".join(b"%X;name=value\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    for raw, is_kept in [
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK + b"content-LENGTH:%d \r\n\r\n" % len(body) + body, True),
        (CHUNKED + framed + b"0\r\nTrailer: yes\r\n\r\n", True),
        (OK + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body, False),
        (b"HTTP/1.0 200\r\n\r\n" + body, False),
    ]:
        assert read(raw, packet_bytes) == (200, body, is_kept)


def test_no_content_needs_no_length():
    assert read(b"HTTP/1.1 204 No Content\r\n\r\n") == (204, b"", True)


@pytest.mark.parametrize("whole", [OK + b"Content-Length: 3\r\n\r\nabc", CHUNKED + b"3\r\nabc\r\n0\r\n\r\n"])
def test_a_reply_cut_anywhere_before_its_bodys_end_is_an_error(whole):
    for length in range(whole.index(b"abc") + 3):
        with pytest.raises(tilemul.ConnectionFailedError):
            read(whole[:length])


@pytest.mark.parametrize(
    "raw", [b"SSH-2.0-server\r\n\r\n", CHUNKED + b"-1\r\nabc", CHUNKED + b"1\r\naxyz\r\n"]
)
def test_what_is_not_http_is_an_error(raw):
    with pytest.raises(tilemul.ConnectionFailedError, match=r"not HTTP|broke off"):
        read(raw)
