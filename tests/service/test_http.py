"""Matrices, products and layouts over plain HTTP."""

import json
import platform
import re

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse

from tests.servers import wait_until
from tests.wire import (
    array_of,
    connect,
    endless_product,
    metric,
    npy,
    problem,
    put,
    raw_socket,
    whole_numbers,
)

W = whole_numbers(5, 7, seed=101)
X = whole_numbers(3, 5, seed=102)
ABSENT_FAMILY = "avx2" if platform.machine() in ("arm64", "aarch64") else "neon"


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        put(client, "http-w", W)
        yield client


def test_a_matrix_is_stored_described_listed_and_deleted(http):
    array = whole_numbers(2, 3, seed=103)
    created = http.post("/v1/matrices?name=http-life", content=npy(array))
    matrix = created.json()
    assert created.status_code == 201
    assert (matrix["name"], matrix["shape"], matrix["dtype"]) == ("http-life", [2, 3], "float32")
    assert http.get(created.headers["location"]).json() == matrix
    assert http.get("/v1/matrices?limit=1&after=http-lif").json()["items"] == [matrix]
    np.testing.assert_array_equal(array_of(http.get("/v1/matrices/http-life/data")), array)
    assert "http-life" in problem(http.delete(created.headers["location"]), 409, "conflict")
    assert http.delete("/v1/matrices/http-life").status_code == 204
    problem(http.get(created.headers["location"]), 404, "not-found")


def test_known_content_gets_names_without_being_sent(http):
    id = put(http, "http-known", whole_numbers(2, 2, seed=104))
    assert http.post("/v1/matrices", params={"id": id, "name": "http-known2"}).status_code == 201
    named = http.put("/v1/names/http-known3", json={"id": id}).json()
    assert (named["name"], named["names"]) == ("http-known3", ["http-known", "http-known2", "http-known3"])
    problem(http.post("/v1/matrices", params={"id": "b3:00"}), 404, "not-found")
    problem(http.put("/v1/names/http-known3", json={"id": 1}), 422, "invalid-request")


def test_an_upload_is_converted_and_says_what_it_skipped(http):
    matrix = http.post("/v1/matrices?dtype=bfloat16", content=b"left,right\n1.5,2\n3,4\n").json()
    assert (matrix["dtype"], len(matrix["notes"])) == ("bfloat16", 1)
    data = f"/v1/matrices/{matrix['id']}/data"
    assert http.get(data).headers["content-type"] == "application/x-safetensors"
    assert http.get(data, headers={"Accept": "application/json"}).json()["data"] == [[1.5, 2], [3, 4]]


def test_an_upload_of_unknown_length_streams(http):
    array = whole_numbers(1500, 2000, seed=105)
    body = npy(array)
    pieces = (body[start : start + 100_000] for start in range(0, len(body), 100_000))
    assert http.post("/v1/matrices?name=http-chunked", content=pieces).status_code == 201
    assert http.get("/v1/matrices/http-chunked/data").content == body
    http.delete("/v1/matrices/http-chunked")


@pytest.mark.parametrize(
    ("header", "status", "part"),
    [
        ("bytes=0-9", 206, slice(0, 10)),
        ("bytes=120-", 206, slice(120, None)),
        ("bytes=130-99999", 206, slice(130, None)),
        ("bytes=-7", 206, slice(-7, None)),
        ("bytes=9-3", 200, slice(None)),
        ("lines=1-2", 200, slice(None)),
    ],
)
def test_range_picks_a_part(http, header, status, part):
    response = http.get("/v1/matrices/http-w/data", headers={"Range": header})
    assert (response.status_code, response.content) == (status, npy(W)[part])


def test_range_past_the_end_or_of_other_content(http):
    past = http.get("/v1/matrices/http-w/data", headers={"Range": "bytes=9999-"})
    problem(past, 416, "invalid-request")
    assert past.headers["content-range"] == f"bytes */{len(npy(W))}"
    moved = http.get("/v1/matrices/http-w/data", headers={"Range": "bytes=9-", "If-Range": '"other"'})
    assert (moved.status_code, moved.content) == (200, npy(W))


def test_json_gets_json(http):
    response = http.post("/v1/matmul", json={"a": X.tolist(), "b": "http-w", "clamp": [0, None]})
    assert response.json() == {"shape": [3, 7], "dtype": "float32", "data": (X @ W).clip(0).tolist()}
    assert response.headers["tilemul-b-id"] == http.get("/v1/matrices/http-w").json()["id"]
    assert "tilemul-a-id" not in response.headers
    assert {"decode", "tile", "total"} <= set(
        re.findall(r"(\w+);dur=[\d.]+", response.headers["server-timing"])
    )


def test_non_finite_values_are_strings_both_ways(http):
    response = http.post("/v1/matmul", json={"a": [["NaN"], ["-Infinity"]], "b": [[2]]})
    assert response.json()["data"] == [["NaN"], ["-Infinity"]]


def test_a_file_is_the_operand_that_the_query_leaves_out(http):
    left = http.post("/v1/matmul?b=http-w&clamp=[0,null]", content=npy(X))
    right = http.post("/v1/matmul?a=http-w&transpose_a=true", content=npy(X.T))
    neither = http.post("/v1/matmul?a=http-w&b=http-w&transpose_b=true")
    in_json = http.post("/v1/matmul?b=http-w", content=json.dumps(X.tolist()))
    np.testing.assert_array_equal(array_of(left), (X @ W).clip(0))
    np.testing.assert_array_equal(array_of(right), (X @ W).T)
    np.testing.assert_array_equal(array_of(neither), W @ W.T)
    np.testing.assert_array_equal(array_of(in_json), X @ W)


def test_a_csv_operand_says_what_was_skipped(http):
    response = http.post("/v1/matmul?b=http-w", content=b"p,q,r,s,t\n1,0,0,0,0\n")
    np.testing.assert_array_equal(array_of(response), W[:1])
    assert json.loads(response.headers["tilemul-notes"])[0].startswith("a: ")


def test_safetensors_carries_sparse_parts_vectors_and_options(http):
    sparse, bias = scipy.sparse.csr_array(X), np.arange(7, dtype=np.float32)
    parts = {
        f"a.{part}": np.asarray(getattr(sparse, part)) for part in ("data", "indices", "indptr", "shape")
    }
    body = safetensors.numpy.save(parts | {"b": W, "bias": bias}, {"options": '{"top_k": 2}'})
    reply = safetensors.numpy.load(http.post("/v1/matmul", content=body).content)
    best = np.argsort(-(X @ W + bias), axis=1, kind="stable")[:, :2]
    np.testing.assert_array_equal(reply["indices"], best)
    np.testing.assert_array_equal(reply["values"], np.take_along_axis(X @ W + bias, best, 1))


def test_top_k_and_sparse_in_json(http):
    a = {"data": [1], "indices": [0], "indptr": [0, 1], "shape": [1, 1]}
    reply = http.post("/v1/matmul", json={"a": a, "b": [[-7, -2, -5]], "top_k": 2}).json()
    assert (reply["values"]["data"], reply["indices"]["data"]) == ([[-2, -5]], [[1, 2]])
    id = http.post("/v1/matrices", json=a).json()["id"]
    back = http.get(f"/v1/matrices/{id}/data", headers={"Accept": "application/json"}).json()
    assert back == a | {"dtype": "float64"}


def test_accept_overrides(http):
    request = {"a": X.tolist(), "b": "http-w"}
    response = http.post("/v1/matmul", json=request, headers={"Accept": "application/x-npy"})
    np.testing.assert_array_equal(array_of(response), X @ W)
    problem(http.post("/v1/matmul", json=request, headers={"Accept": "text/csv"}), 406, "invalid-request")


def test_a_large_json_reply_streams(http):
    a, b = whole_numbers(1100, 1), whole_numbers(1, 1000, seed=1)
    response = http.post("/v1/matmul", json={"a": a.tolist(), "b": b.tolist()})
    assert "content-length" not in response.headers
    np.testing.assert_array_equal(response.json()["data"], a @ b)


def test_products_chain_through_store_as(http):
    stored = http.post("/v1/matmul?b=http-w&store_as=http-xw", content=npy(X))
    assert (stored.status_code, stored.json()["name"], stored.json()["shape"]) == (201, "http-xw", [3, 7])
    chained = http.post("/v1/matmul?a=http-xw&b=http-w&transpose_b=true")
    np.testing.assert_array_equal(array_of(chained), X @ W @ W.T)


def test_a_result_too_large_for_memory_is_stored_from_its_mapped_file(http, server):
    a, b = whole_numbers(8300, 2), whole_numbers(2, 8300, seed=1)
    body = safetensors.numpy.save({"a": a, "b": b})
    assert http.post("/v1/matmul?store_as=http-large", content=body).status_code == 201
    tail = http.get("/v1/matrices/http-large/data", headers={"Range": f"bytes=-{8300 * 4}"}).content
    np.testing.assert_array_equal(np.frombuffer(tail, np.float32), a[-1] @ b)
    http.delete("/v1/matrices/http-large")
    wait_until(lambda: not any((server.data_dir / "scratch").iterdir()))


@pytest.mark.parametrize(
    ("query", "body", "status", "kind", "cause"),
    [
        ("b=http-w", npy(X.T), 422, "invalid-request", "3"),
        ("b=http-w", npy(X)[:-1], 400, "bad-file", "truncated"),
        ("b=http-w", npy(np.array([{}])), 400, "bad-file", "pickle"),
        ("b=nobody", npy(X), 404, "not-found", "nobody"),
        ("b=http-w&clmap=1", npy(X), 422, "invalid-request", "clamp"),
        ("b=http-w&b=http-w", npy(X), 422, "invalid-request", "more than once"),
        ("b=http-w&store_as=../x", npy(X), 422, "invalid-request", "name"),
        ("b=http-w&store_as=x&top_k=1", npy(X), 422, "invalid-request", "top_k"),
        ("b=http-w&kernel=" + ABSENT_FAMILY, npy(X), 422, "invalid-request", ABSENT_FAMILY),
        ("b=http-w", b"", 422, "invalid-request", "'a' is missing"),
        ("", npy(X), 422, "invalid-request", "query"),
        ("a=http-w&b=http-w", npy(X), 422, "invalid-request", "no place"),
        ("b=http-w", b'{"a": [[1]], "b": [[1]]}', 422, "invalid-request", "both"),
        ("", b'{"a": [[1]], "b": ', 400, "bad-file", "line 1"),
        ("", b'{"a": [[1], [1, 2]], "b": [[1]]}', 422, "invalid-request", "ragged"),
        ("", b'{"a": [1], "b": [1], "store_as": "x"}', 422, "invalid-request", "single number"),
        ("", b'{"a": "\\ud800", "b": [1]}', 404, "not-found", "ud800"),
        ("", b'{"a": ' + b"[" * 5000, 400, "bad-file", "nests"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("route", ["matmul", "jobs"])
def test_a_mistake_is_named(http, route, query, body, status, kind, cause):
    assert cause in problem(http.post(f"/v1/{route}?{query}", content=body), status, kind)


def test_a_result_too_large_to_hold_is_refused_with_its_size(http):
    column = np.ones((2_000_000, 1), np.int8)
    response = http.post("/v1/matmul", content=safetensors.numpy.save({"a": column, "b": column.T.copy()}))
    assert re.search(r"\d", problem(response, 413, "too-large"))


def test_the_framework_s_own_refusals_are_problems_too(http):
    problem(http.get("/v1/nothing"), 404, "not-found")
    problem(http.get("/v1/matmul"), 405, "invalid-request")
    assert "limit" in problem(http.get("/v1/jobs?limit=0"), 422, "invalid-request")
    assert "nmae" in problem(http.post("/v1/matrices?nmae=x", content=npy(X)), 422, "invalid-request")
    assert "--data-binary" in problem(http.post("/v1/matrices", files={"file": npy(X)}), 415, "bad-file")


def test_explain_computes_nothing(http):
    before = http.get("/v1/cache").json()
    plan = http.post("/v1/explain?b=http-w", content=npy(X)).json()
    assert (plan["shape"], plan["b"]["cached"], http.get("/v1/cache").json()) == ([3, 7], True, before)


def test_deleting_a_matrix_drops_its_shards(http):
    put(http, "http-shards", whole_numbers(5, 9, seed=106))
    before = http.get("/v1/cache").json()["entries"]
    http.post("/v1/matmul?b=http-shards", content=npy(X))
    assert http.get("/v1/cache").json()["entries"] > before
    http.delete("/v1/matrices/http-shards")
    wait_until(lambda: http.get("/v1/cache").json()["entries"] == before)


def test_hanging_up_cancels_the_product(http, server):
    body = json.dumps(endless_product(http)).encode()
    with raw_socket(server) as client:
        client.sendall(
            b"POST /v1/matmul HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        )
        client.sendall(body)
        wait_until(lambda: metric(http, "products_in_progress") == 1)
    wait_until(lambda: metric(http, "products_in_progress") == 0, seconds=20)


def test_pack_and_unpack(http):
    packed = http.post("/v1/pack", json={"x": [[1, 2, 3]], "tile": [1, 2], "pad": 9, "dtype": "int8"}).json()
    assert packed == {"shape": [1, 2, 1, 2], "dtype": "int8", "data": [[[[1, 2]], [[3, 9]]]]}
    tiles = http.post("/v1/pack?x=http-w&tile=[2,4]&transpose_inner=true&pad=NaN")
    assert array_of(tiles).shape == (3, 2, 4, 2)
    back = http.post("/v1/unpack?shape=[5,7]&transpose_inner=true", content=tiles.content)
    np.testing.assert_array_equal(array_of(back), W)


@pytest.mark.parametrize(
    ("target", "status", "cause"),
    [
        ("pack?x=http-w", 422, "tile"),
        ("pack?x=http-w&tile=[0,1]", 422, "tile"),
        ("pack?x=http-w&tile=[2,2]&pda=1", 422, "pda"),
        ("pack?x=http-w&tile=[2,2]&pad=1e300", 422, "pad"),
        ("pack?x=http-w&tile=[1000000,1000000]", 413, "limit"),
        ("unpack?x=http-w&shape=[1,1]", 422, "4-D"),
    ],
)
def test_a_mistaken_layout_is_named(http, target, status, cause):
    kind = "too-large" if status == 413 else "invalid-request"
    assert cause in problem(http.post(f"/v1/{target}"), status, kind)


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Origin": "http://pages.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_without_a_key_foreign_pages_are_refused(http, headers):
    problem(http.get("/v1/matrices", headers=headers), 403, "forbidden")


def test_the_server_s_own_pages_are_not_foreign(http, server):
    assert http.get("/v1/matrices", headers={"Origin": server.url}).status_code == 200
    assert http.get("/v1/matrices", headers={"Host": "localhost:8000"}).status_code == 200


def test_the_api_page_loads_only_from_the_server(http):
    links = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert len(links) == 4
    assert all(
        link.startswith(("docs/", "dashboard/")) and http.get(link).status_code == 200 for link in links
    )


def test_requests_are_counted_by_route_and_logged_by_id(http, server):
    series = 'requests_total{method="GET",route="/v1/matrices/{ref}",status="404"}'
    before = metric(http, series)
    response = http.get("/v1/matrices/nobody", headers={"X-Request-Id": "mine-1"})
    assert (response.headers["x-request-id"], metric(http, series)) == ("mine-1", before + 1)
    [line] = wait_until(lambda: [line for line in server.log.read_text().splitlines() if "mine-1" in line])
    assert json.loads(line).items() >= {"status": 404, "error": "urn:tilemul:not-found"}.items()
    http.post("/v1/matmul?b=http-w", content=npy(X))
    assert metric(http, 'stage_seconds_count{stage="tile"}') >= 1


def test_a_file_that_curl_stripped_of_line_breaks_is_refused(http):
    def store(content, path="/v1/matrices?name=http-stripped"):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        return http.post(path, content=content, headers=form)

    assert store(b"1\n2\n3\n").json()["shape"] == [3, 1]
    texts = (b"1,2\n3,4\n", b"1\r\n2\r\n", b"x,y\n1,2\n", b'{"v": [1]}\n{"v": [2]}\n')
    for file in (*texts, npy(X), safetensors.numpy.save({"x": X})):
        for path in ("/v1/matrices", "/v1/matmul?b=http-stripped", "/v1/pack?tile=[1,1]"):
            assert "--data-binary" in problem(store(file.translate(None, b"\0\r\n"), path), 400, "bad-file")
    for whole in (
        npy(X),
        b"1,2\n3,4",
        b"1,2\n",
        (b"0," * 140_000 + b"0\n") * 2,
        b"[[1, 2]]",
        safetensors.numpy.save({"x": X}),
    ):
        assert store(whole).json()["notes"] == []


@pytest.mark.parametrize("route", ["/healthz", "/readyz"])
def test_a_health_probe_may_use_head(http, route):
    reply = http.head(route)
    assert (reply.status_code, reply.content) == (200, b"")
