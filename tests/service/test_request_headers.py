"""Headers that change what a request means: conditions, encodings and `Host`. And `Allow` and `Date`."""

import contextlib
import gzip
import json
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime
from http.client import HTTPResponse

import numpy as np
import pytest

from tests.wire import array_of, connect, ended, npy, problem, put, raw_socket, submit, whole_numbers

OLD, NEW = whole_numbers(2, 3, seed=70), whole_numbers(2, 3, seed=71)
LONG_AGO, FAR_AHEAD = "Sat, 29 Oct 1994 19:43:31 GMT", "Fri, 01 Jan 2200 00:00:00 GMT"
FAILING = [
    {"If-Match": '"other"'},
    {"If-Match": ""},
    {"If-None-Match": "*"},
    {"If-Unmodified-Since": LONG_AGO},
]


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def notes(http):
    path = "/v1/collections/header-notes"
    http.put(path, json={"dim": 2})
    http.post(f"{path}/upsert", json={"ids": ["a"], "vectors": [[1, 0]]})
    yield path
    http.delete(path)


def reply_to(server, request):
    with raw_socket(server) as client, contextlib.closing(HTTPResponse(client)) as response:
        client.sendall(request)
        response.begin()
        return response.status, response.headers


@pytest.mark.parametrize("condition", FAILING, ids=str)
def test_no_write_happens_whose_condition_fails(http, notes, condition):
    new_id, old_id = put(http, "guarded-new", NEW), put(http, "guarded", OLD)
    job, product = (
        submit(http, json={"a": [[1]], "b": [[2]]}),
        {"a": [[1]], "b": [[2]], "store_as": "guarded"},
    )
    ended(http, job)
    for method, path, body in [
        ("DELETE", "/v1/matrices/guarded", None),
        ("POST", "/v1/matrices?name=guarded", [[5]]),
        ("POST", f"/v1/matrices?name=guarded&id={new_id}", None),
        ("PUT", "/v1/names/guarded", {"id": new_id}),
        ("POST", "/v1/matmul", product),
        ("POST", "/v1/jobs", product),
        ("POST", "/v1/prune", None),
        ("DELETE", "/v1/cache", None),
        ("DELETE", job, None),
        ("DELETE", f"{job}/result", None),
        ("PUT", notes, {"dim": 2}),
        ("POST", f"{notes}/upsert", {"ids": ["b"], "vectors": [[0, 1]]}),
        ("POST", f"{notes}/delete", {"ids": ["a"]}),
        ("POST", f"{notes}/matrix", {"name": "guarded"}),
        ("DELETE", notes, None),
    ]:
        [name] = condition
        assert name in problem(http.request(method, path, json=body, headers=condition), 412, "conflict")
    assert http.get("/v1/matrices/guarded").json()["id"] == old_id
    assert http.post(f"{notes}/rows").json()["ids"] == ["a"]
    assert http.get(f"{job}/result").status_code == 200


def test_a_write_happens_whose_condition_holds(http, notes):
    put(http, "guarded", OLD)
    tag, download_tag = (http.get(f"/v1/matrices/guarded{part}").headers["etag"] for part in ("", "/data"))
    for headers in [
        {"If-Match": tag},
        {"If-Match": download_tag, "If-Unmodified-Since": LONG_AGO},
        {"If-Match": f'"other", {tag}'},
        [("If-Match", tag), ("If-Match", '"other"')],
        {"If-Match": "*"},
        {"If-None-Match": '"other"'},
        {"If-Unmodified-Since": FAR_AHEAD},
        {"If-Unmodified-Since": "no date"},
    ]:
        put(http, "guarded", OLD)
        for weak in ({"If-Match": f"W/{tag}"}, {"If-None-Match": f"W/{tag}"}):
            assert http.delete("/v1/matrices/guarded", headers=weak).status_code == 412
        assert http.delete("/v1/matrices/guarded", headers=headers).status_code == 204
    assert http.delete("/v1/matrices/guarded", headers={"If-Match": tag}).status_code == 404
    assert http.delete(notes, headers={"If-Match": "*"}).status_code == 204
    for method, path, body in (("POST", "/v1/matrices?name=guarded", [[1]]), ("PUT", notes, {"dim": 2})):
        assert http.request(method, path, json=body, headers={"If-Match": "*"}).status_code == 412
        assert http.request(method, path, json=body, headers={"If-None-Match": "*"}).status_code == 201


def test_of_writers_who_saw_one_tag_one_wins(http):
    condition = {"If-Match": f'"{put(http, "contested", OLD)}"'}

    def replace(value):
        return http.post("/v1/matrices?name=contested", json=[[value]], headers=condition).status_code

    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(replace, range(8)))
    assert sorted(statuses) == [201] + [412] * 7
    assert array_of(http.get("/v1/matrices/contested/data")).tolist() == [[statuses.index(201)]]


def test_downloads_are_conditional(http):
    put(http, "guarded", OLD)
    job = submit(http, json={"a": [[1]], "b": [[2]]})
    ended(http, job)
    for path in ("/v1/matrices/guarded/data", f"{job}/result"):
        tag = http.get(path).headers["etag"]
        assert http.get(path, headers={"If-None-Match": tag}).status_code == 304
        assert http.get(path, headers={"If-None-Match": '"other"', "If-Match": tag}).status_code == 200
        problem(http.get(path, headers={"If-Match": '"other"', "Range": "bytes=2-"}), 412, "conflict")
    assert http.delete(path, headers={"If-Match": tag}).status_code == 204


def test_allow_has_every_method_of_the_path(http):
    paths = http.get("/openapi.json").json()["paths"]
    pages = dict.fromkeys(("/", "/openapi.json", "/docs/assets/swagger-ui.css"), ("get",))
    for path, operations in (paths | pages).items():
        methods = {*map(str.upper, operations), *(["HEAD"] if "get" in operations else [])}
        reply = http.patch(re.sub(r"\{\w+\}", "x", path))
        assert (reply.status_code, set(reply.headers["allow"].split(", "))) == (405, methods), path


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress), ("identity", bytes)]
)
def test_a_body_may_be_compressed(http, notes, encoding, compress):
    def post(path, body):
        return http.post(path, content=compress(body), headers={"Content-Encoding": encoding})

    large = whole_numbers(1000, 300, seed=72)
    assert post("/v1/matrices?name=inflated", npy(large)).json()["id"] == put(http, "inflated", large)
    np.testing.assert_array_equal(array_of(post("/v1/matmul?b=inflated", npy(large.T))), large.T @ large)
    assert post("/v1/matmul", b'{"a": [[2]], "b": [[3]]}').json()["data"] == [[6]]
    assert post("/v1/matrices?name=inflated", b"1,2\n3,4\n").json()["shape"] == [2, 2]
    assert (
        post(f"{notes}/upsert", json.dumps({"ids": ["b"], "vectors": [[0, 1]]}).encode()).status_code == 200
    )
    assert post(f"{notes}/search", b'{"queries": [0, 1]}').json()["ids"] == ["b", "a"]


def test_a_body_that_cannot_be_inflated_is_refused(http):
    def post(encoding, body):
        return http.post("/v1/matrices", content=body, headers={"Content-Encoding": encoding})

    for encoding in ("br", "zstd", "gzip, gzip"):
        assert encoding in problem(reply := post(encoding, b"1,2\n"), 415, "bad-file")
        assert reply.headers["accept-encoding"] == "gzip, deflate"
    assert "Content-Encoding" in problem(post("gzip", b"1,2\n"), 400, "bad-file")
    assert "cut short" in problem(post("gzip", gzip.compress(b"1,2\n")[:-4]), 400, "bad-file")


@pytest.mark.parametrize(
    ("request_head", "status"),
    [
        (b"GET /v1/cache HTTP/1.1", 400),
        (b"GET /healthz HTTP/1.1\r\nHost:", 400),
        (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nHost: localhost", 400),
        (b"GET /healthz HTTP/1.1\r\nHost: localhost/x", 400),
        (b"GET /healthz HTTP/1.0", 200),
        (b"POST /v1/matrices HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: gzip, chunked", 400),
        (b"POST /v1/prune HTTP/1.1\r\nHost: localhost\r\nContent-Range: bytes 4-7/8", 400),
        (b"no HTTP", 400),
        (b"GET /?%b HTTP/1.1" % (b"q" * 70_000), 414),
    ],
    ids=lambda value: str(value)[:70],
)
def test_an_ambiguous_head_is_refused_and_every_reply_has_a_date(server, request_head, status):
    answered, headers = reply_to(server, request_head + b"\r\n\r\n")
    assert answered == status
    assert parsedate_to_datetime(headers["date"])
