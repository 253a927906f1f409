"""File options reach the reader by every way in, and a reading ends with its request."""

import asyncio
import gzip
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import httpx
import pytest

import tilemul
from tests.servers import clean_environment, wait_until

FRAME = "7:0:1\n0:0,5:1\n1:2:3\n"  # each of the four options changes what this means
OPTIONS = {"header": True, "index_column": True, "delimiter": ":", "decimal": ","}
MATRIX, SQUARE = [[0.5, 1], [2, 3]], [[2.25, 3.5], [7, 11]]


@pytest.fixture
def frame(tmp_path):
    (tmp_path / "frame.csv").write_text(FRAME)
    return tmp_path / "frame.csv"


def test_without_a_server(frame):
    with tilemul.embedded() as library:
        assert library.put(frame, **OPTIONS).download().tolist() == MATRIX
    assert tilemul.matmul(frame, frame, **OPTIONS).tolist() == SQUARE


def test_the_sdk(tm, frame):
    assert tm.put(frame, **OPTIONS).download().tolist() == MATRIX
    assert tm.matmul(frame, frame, **OPTIONS).tolist() == SQUARE
    assert tm.submit(frame, frame, **OPTIONS).result().tolist() == SQUARE
    assert tm.topk(frame, MATRIX, 1, **OPTIONS)[0].tolist() == [[3.5], [11]]
    for call in (lambda: tm.put(MATRIX, header=True), lambda: tm.matmul(MATRIX, MATRIX, header=True)):
        with pytest.raises(tilemul.InvalidRequestError, match="header= says how to read a file"):
            call()

    async def put():
        async with tilemul.AsyncClient(tm.url) as client:
            return await (await client.put(frame, **OPTIONS)).download()

    assert asyncio.run(put()).tolist() == MATRIX


def test_queries(server):
    with httpx.Client(base_url=server.url, headers={"accept": "application/json"}, trust_env=False) as http:
        stored = http.post("/v1/matrices", params=OPTIONS, content=FRAME).json()
        product = http.post("/v1/matmul", params=OPTIONS | {"b": stored["id"]}, content=FRAME)
        assert product.json()["data"] == SQUARE
        for route in ("/v1/matrices?", f"/v1/matmul?b={stored['id']}&"):
            refusal = http.post(route + "header=0", content=FRAME)
            assert refusal.is_client_error
            assert "give true or false" in refusal.text
        paths = http.get("/openapi.json").json()["paths"]
        for route in ("/v1/matrices", "/v1/matmul", "/v1/pack"):
            assert {parameter["name"] for parameter in paths[route]["post"]["parameters"]} > set(OPTIONS)


@pytest.mark.parametrize(("command", "shown"), [("put", "2 x 2"), ("matmul", "2.25"), ("explain", "2 x 2")])
def test_the_command_line(server, frame, command, shown):
    flags = ["--header", "--index-column", "--delimiter", ":", "--decimal", ",", "--url", server.url]
    line = [sys.executable, "-m", "tilemul_service", command, *[frame] * (1 + (command != "put")), *flags]
    ran = subprocess.run(line, capture_output=True, text=True, env=clean_environment())
    assert shown in ran.stdout, ran.stderr


def test_hanging_up_ends_the_reading(server, tm):
    address, body = urlsplit(server.url), gzip.compress(b"true\n" * 20_000_000)  # minutes of reading

    def uploads():
        text = httpx.get(server.url + "/metrics", trust_env=False).text
        return [line for line in text.splitlines() if "/v1/matrices" in line and '"499"' in line]

    before = uploads()
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /v1/matrices?name=unwanted HTTP/1.1\r\nHost: {address.netloc}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        tm.put(MATRIX)  # by now the body has been received
    wait_until(lambda: uploads() != before)
    with pytest.raises(tilemul.NotFoundError):
        tm.matrix("unwanted")
