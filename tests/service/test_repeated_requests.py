"""A request that comes again on one connection is checked again, and sees every change."""

import contextlib
import io
import json
import os
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import numpy as np
import pytest

import tilemul
from tests.library.plans import plan_for
from tests.servers import wait_until
from tests.wire import connect, metric, npy, put, raw_socket, whole_numbers, workers_suspended
from tilemul_service._ray import actor
from tilemul_workers._engine.forms import pack_shard
from tilemul_workers._operands.operand import Operand
from tilemul_workers._product.validate import validate

WEIGHTS = whole_numbers(24, 24, seed=1)


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        put(client, "repeated", WEIGHTS)
        yield client
        client.delete("/v1/matrices/repeated")


def request(x, query="b=repeated", key="0a", more=b""):
    head = f"POST /v1/matmul?{query} HTTP/1.1\r\nHost: localhost\r\nIdempotency-Key: {key}\r\n"
    head += f"Content-Length: {len(npy(x))}\r\n"
    return head.encode() + more + b"\r\n" + npy(x)


def exchange(client, data):
    client.sendall(data)
    with contextlib.closing(HTTPResponse(client)) as response:
        response.begin()
        return response.status, dict(response.getheaders()), response.read()


@contextlib.contextmanager
def warm_socket(server, data):
    """A connection that has just had this request answered several times."""
    with raw_socket(server) as client:
        for _ in range(4):
            exchange(client, data)
        yield client


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"bias": 2, "transpose_b": True}], ids=str)
def test_the_sdks_repeats_get_their_own_results(server, http, dtype, options):
    with tilemul.Client(server.url) as tm:
        for seed in range(6):
            x = whole_numbers(2, 24, seed=seed).astype(dtype)
            with tilemul.embedded() as fresh:
                expected = fresh.matmul(x, WEIGHTS, **options)
            np.testing.assert_array_equal(tm.matmul(x, "repeated", **options), expected, strict=True)


def test_a_repeat_may_stand_right_lie_by_columns_or_have_nothing_stored(server, http):
    with tilemul.Client(server.url) as tm:
        for seed in range(5):
            x, y = whole_numbers(3, 24, seed=seed), whole_numbers(24, 7, seed=seed)
            assert tm.matmul("repeated", x.T).tolist() == (WEIGHTS @ x.T).tolist()
            assert tm.matmul("repeated", x[0]).tolist() == (WEIGHTS @ x[0]).tolist()
            assert tm.matmul(x, y).tolist() == (x @ y).tolist()


def test_every_repeat_gives_the_same_reply_log_line_and_counts(server, http):
    def requests_and_tiles():
        text = http.get("/metrics").text
        names = 'requests_total{method="POST",route="/v1/matmul",status="200"}', 'count{stage="tile"}'
        return np.array([float((re.findall(re.escape(name) + r" (\S+)", text) or [0])[0]) for name in names])

    x, before = whole_numbers(5, 24), requests_and_tiles()
    with raw_socket(server) as client:
        replies = [exchange(client, request(x, key=f"k{number}")) for number in range(5)]
    assert (requests_and_tiles() - before).tolist() == [5, 5]
    ids = [headers.pop("x-request-id") for _, headers, _ in replies]
    for _, headers, _ in replies:
        assert headers.pop("date")
        assert re.fullmatch(r"decode;.*queue;.*plan;.*tile;.*total;dur=[\d.]+", headers.pop("server-timing"))
    assert (len(set(ids)), replies, replies[0][2]) == (5, [replies[0]] * 5, npy(x @ WEIGHTS))
    wait_until(lambda: f'"{ids[-1]}"' in server.log.read_text())
    lines = [json.loads(line) for line in server.log.read_text().splitlines() if line.startswith("{")]
    logged = [line | {"time": 0, "ms": 0, "request_id": 0} for line in lines if line.get("request_id") in ids]
    assert logged == [logged[0]] * 5


def test_what_differs_from_an_earlier_request_is_checked(server, http):
    x = whole_numbers(6, 24)
    data = request(x)
    with warm_socket(server, data) as client:
        assert exchange(client, data.replace(b"localhost", b"elsewhere"))[0] == 403
        assert exchange(client, data.replace(b"repeated", b"repeater"))[0] == 404
        assert exchange(client, data.replace(b"(6, 24)", b"(24, 6)"))[0] == 422
        client.sendall(data + data.replace(b"Host:", b"Connection: close\r\nHost:"))
        assert b"".join(iter(lambda: client.recv(4096), b"")).count(npy(x @ WEIGHTS)) == 2
    with warm_socket(server, data) as client:
        assert exchange(client, request(x, key="\0\0"))[0] == 400


def test_a_request_with_an_id_of_its_own_keeps_it(server, http):
    with raw_socket(server) as client:
        replies = [exchange(client, request(WEIGHTS, more=b"X-Request-Id: mine\r\n")) for _ in range(6)]
    assert {headers["x-request-id"] for _, headers, _ in replies} == {"mine"}


def test_a_repeat_follows_its_name_and_the_cache_and_notices_damage(server, http):
    x, data = whole_numbers(24), request(whole_numbers(24), "b=moving")
    put(http, "moving", WEIGHTS + 10)
    with warm_socket(server, data) as client:
        id = put(http, "moving", WEIGHTS + 20)
        assert exchange(client, data)[2] == npy(x @ (WEIGHTS + 20))
        http.delete("/v1/cache")
        assert exchange(client, data)[2] == npy(x @ (WEIGHTS + 20))
    with warm_socket(server, data) as client:
        [path] = server.data_dir.rglob(f"{id.replace(':', '-')}.*")
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"oops")
        wait_until(lambda: b"damaged" in exchange(client, data)[2])
        http.delete("/v1/matrices/moving")
        assert exchange(client, data)[0] == 404


def test_an_overflow_in_a_repeat_is_reported(server, http):
    put(http, "brimming", np.full((4, 4), 127, np.int8))
    query = f"b=brimming&bias={2**31 - 1000}"
    with warm_socket(server, request(np.ones(4, np.uint8), query)) as client:
        status, _, body = exchange(client, request(np.full(4, 2, np.uint8), query))
    assert (status, json.loads(body)["type"]) == (
        tilemul.ResultOverflowError.status,
        "urn:tilemul:result-overflow",
    )


def test_a_bias_that_is_stored_or_sent_is_read_each_time(tm, http):
    x = whole_numbers(24)
    for value in range(5):
        bias = np.full(24, value, np.float32)
        stored = tm.put(bias, "moving-bias")
        for given in (bias, "moving-bias"):
            assert tm.matmul(x, "repeated", bias=given).tolist() == (x @ WEIGHTS + bias).tolist()
    stored.delete()


def test_requests_that_come_together_merge(server, http):
    put(http, "crowded", whole_numbers(2048, 1024))
    data = request(whole_numbers(2048), "b=crowded")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(warm_socket(server, data)) for _ in range(8)]
        before, pool = metric(http, "merges_total"), stack.enter_context(ThreadPoolExecutor(8))

        def has_merged():
            assert len({body for *_, body in pool.map(exchange, clients, [data] * 8)}) == 1
            return metric(http, "merges_total") > before

        wait_until(has_merged)


@pytest.mark.parametrize("options", [{}, {"top_k": 3}], ids=str)
def test_a_repeat_on_the_workers_gives_the_same_results(ray_tm, options):
    ray_tm.put(WEIGHTS, "repeated")
    xs = [whole_numbers(1, 24, seed=seed) for seed in range(5)]
    expected = [ray_tm.matmul(x, "repeated", **options) for x in xs]
    results = [ray_tm.matmul(x, "repeated", placement="workers", **options) for x in xs]
    np.testing.assert_array_equal(results, expected)


def test_a_repeat_waits_for_a_late_worker(ray_server):
    x = whole_numbers(8, 24)
    data = request(x, "b=repeated&placement=workers")
    with connect(ray_server) as http, raw_socket(ray_server) as client, ThreadPoolExecutor(1) as pool:
        put(http, "repeated", WEIGHTS)
        for _ in range(4):
            exchange(client, data)
        assert exchange(client, request(-x, "b=repeated&placement=workers"))[2] == npy(-x @ WEIGHTS + 0)
        with workers_suspended(http):
            reply = pool.submit(exchange, client, data)
            wait_until(lambda: metric(http, "products_in_progress") == 1)
            assert not reply.done()
        assert np.load(io.BytesIO(reply.result()[2])).tolist() == (x @ WEIGHTS).tolist()


def test_a_worker_keeps_a_shard_until_it_is_told_to_forget_it(monkeypatch):
    product = validate(Operand(WEIGHTS), Operand(WEIGHTS, "b3:b"), {}, 1 << 20)
    plan = plan_for(product, ready=True)
    tile = plan.tile(plan.tiles[0], None, 1)
    monkeypatch.setattr(actor, "reuse_freed_memory", lambda: None)
    worker, shard = actor.TileWorker(1, 1 << 20), pack_shard(tile.wide[0], WEIGHTS.T)

    def run(x, stored):
        return worker.run((pickle.dumps(tile), [x, None]), [7], stored)[0]["result"].tolist()

    assert run(WEIGHTS, (shard,)) == run(WEIGHTS, None) == (WEIGHTS @ WEIGHTS).tolist()
    assert run(-WEIGHTS, None) == (-WEIGHTS @ WEIGHTS).tolist()
    watched = weakref.ref(shard)
    del shard
    worker.forget([7])
    assert watched() is None


def test_a_short_reply_is_writable_and_aligned(tm, http):
    x = whole_numbers(9, 24)
    values, _ = tm.topk(-x, "repeated", 2)
    assert values.tolist() == np.sort(-x @ WEIGHTS)[:, :-3:-1].tolist()
    assert (values.flags.writeable, values.flags.aligned) == (True, True)
