"""Jobs over plain HTTP."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

from tests.wire import (
    array_of,
    connect,
    ended,
    endless_product,
    job_in,
    npy,
    problem,
    put,
    submit,
    whole_numbers,
    workers_suspended,
)
from tilemul._contract.dtypes import BFLOAT16
from tilemul._contract.sparse import canonical
from tilemul._contract.wire.messages import encode_request

W = whole_numbers(5, 7, seed=201)
X = whole_numbers(3, 5, seed=202)
ON_WORKERS = {"params": {"b": "jobs-w", "placement": "workers"}, "content": npy(X)}


@pytest.fixture(scope="module")
def http(server):
    with connect(server) as client:
        put(client, "jobs-w", W)
        yield client


@pytest.fixture(scope="module")
def ray_http(ray_server):
    with connect(ray_server) as client:
        put(client, "jobs-w", W)
        yield client


def test_a_job_gives_its_result_in_parts_until_that_is_freed(http):
    location = submit(http, **ON_WORKERS)
    job = ended(http, location)
    assert (job["state"], job["progress"], job["error"]) == ("succeeded", 1, None)
    assert job["outputs"] == {"result": {"shape": [3, 7], "dtype": "float32"}}
    assert job["created"] <= job["started"] <= job["finished"] <= job["expires"]
    assert http.delete(location).json() == job

    whole = http.get(f"{location}/result")
    np.testing.assert_array_equal(array_of(whole), X @ W)
    rest = http.get(f"{location}/result", headers={"Range": "bytes=150-", "If-Range": whole.headers["etag"]})
    assert (rest.status_code, rest.content) == (206, whole.content[150:])

    assert http.delete(f"{location}/result").status_code == 204
    problem(http.get(f"{location}/result"), 410, "expired")


def test_a_json_job_gets_json(http):
    location = submit(http, json={"a": [[1]], "b": [[-7, -2, -5]], "top_k": 2, "bias": [0, 0, 0.5]})
    ended(http, location)
    assert http.get(f"{location}/result").json()["values"]["data"] == [[-2, -4.5]]


@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (X[0], X[1], {}),
        (X.T, X, {"transpose_a": False, "bias": np.arange(5.0), "clamp": (None, float("inf"))}),
        (X[:0], W, {}),
        (X.reshape(3, 1, 5).astype(BFLOAT16), W.astype(BFLOAT16), {}),
        (canonical(scipy.sparse.csr_array(X)), W, {"top_k": 2, "largest": False}),
        (X.astype(np.int8), W.astype(np.int8), {"scale": 0.3, "a_zero_point": -1, "out_dtype": "int8"}),
    ],
)
def test_a_job_read_back_from_its_file_gives_what_waiting_would(http, a, b, options):
    body = bytes(encode_request(a, b, options))
    waited = http.post("/v1/matmul", content=body)
    location = submit(http, content=body)
    ended(http, location)
    assert (waited.status_code, http.get(f"{location}/result").content) == (200, waited.content)


def test_a_job_may_store_its_result(http):
    location = submit(http, params={"b": "jobs-w", "store_as": "jobs-xw"}, content=npy(X))
    assert ended(http, location)["stored"] == http.get(f"{location}/result").json()
    np.testing.assert_array_equal(array_of(http.get("/v1/matrices/jobs-xw/data")), X @ W)


def test_a_failed_job_keeps_its_error(http):
    location = submit(http, json={"a": [[2**62]], "b": [[4]], "a_dtype": "int64", "b_dtype": "int64"})
    job = ended(http, location)
    assert job["state"] == "failed"
    assert problem(http.get(f"{location}/result"), 422, "result-overflow") == job["error"]["detail"]


def test_the_trace_shows_each_tile_on_its_worker(ray_http):
    location = submit(ray_http, **ON_WORKERS)
    ended(ray_http, location)
    spans = [event for event in ray_http.get(f"{location}/trace").json()["traceEvents"] if event["ph"] == "X"]
    workers = {worker["name"] for worker in ray_http.get("/v1/cluster").json()["workers"]}
    assert {"queue", "tile"} <= {span["name"] for span in spans}
    assert all(span["args"]["lane"] in workers for span in spans if span["name"] == "tile")


def test_events_follow_a_job_to_its_end(http):
    location = submit(http, json=endless_product(http))
    with http.stream("GET", f"{location}/events") as stream:
        assert stream.headers["content-type"].startswith("text/event-stream")
        jobs = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))
        assert next(job for job in jobs if job["progress"] > 0)["state"] == "running"
        assert "running" in problem(http.get(f"{location}/result"), 409, "conflict")
        assert http.delete(location).json()["state"] == "cancelled"
        assert list(jobs)[-1]["state"] == "cancelled"
    problem(http.get(f"{location}/result"), 409, "job-cancelled")


def test_a_delete_does_not_break_queued_jobs_and_one_of_them_can_be_cancelled(ray_http):
    w = whole_numbers(5, 7, seed=203)
    put(ray_http, "jobs-doomed", w)
    with workers_suspended(ray_http):
        running = [submit(ray_http, **ON_WORKERS) for _ in range(8)]
        queued, unwanted = (submit(ray_http, params={"b": "jobs-doomed"}, content=npy(X)) for _ in range(2))
        assert ray_http.delete("/v1/matrices/jobs-doomed").status_code == 204
        assert ray_http.delete(unwanted).json()["state"] == "cancelled"
        assert ray_http.get(queued).json()["state"] == "queued"
    assert {ended(ray_http, location)["state"] for location in [*running, queued]} == {"succeeded"}
    np.testing.assert_array_equal(array_of(ray_http.get(f"{queued}/result")), X @ w)


def test_an_idempotency_key_makes_one_job(http):
    put(http, "jobs-once", W)
    request = {"params": {"b": "jobs-once"}, "content": npy(X), "headers": {"Idempotency-Key": "jobs-once"}}
    with ThreadPoolExecutor(4) as pool:
        [location] = set(pool.map(lambda _: submit(http, **request), range(4)))
    http.delete("/v1/matrices/jobs-once")
    assert submit(http, **request) == location
    other = http.post("/v1/jobs", **request | {"content": npy(X + 1)})
    assert "Idempotency-Key" in problem(other, 422, "invalid-request")


def test_a_waiting_product_becomes_a_job_only_when_it_runs_long(ray_http):
    quick = ray_http.post("/v1/matmul", **ON_WORKERS, headers={"Prefer": "respond-async, wait=100"})
    np.testing.assert_array_equal(array_of(quick), X @ W)
    headers = {"Prefer": "respond-async, wait=0.1", "Idempotency-Key": "jobs-adopted"}
    with workers_suspended(ray_http):
        first, retry = (ray_http.post("/v1/matmul", **ON_WORKERS, headers=headers) for _ in range(2))
    location = first.headers["location"]
    assert (first.status_code, retry.headers["location"]) == (202, location)
    job_in(ray_http, location, "succeeded")
    np.testing.assert_array_equal(array_of(ray_http.get(f"{location}/result")), X @ W)


def test_a_product_that_is_sure_to_run_long_is_a_job_at_once(http):
    response = http.post(
        "/v1/matmul", json=endless_product(http), headers={"Prefer": "respond-async, wait=1"}
    )
    assert (response.status_code, response.headers["preference-applied"]) == (202, "respond-async")
    assert http.delete(response.headers["location"]).json()["state"] == "cancelled"


def test_jobs_are_listed_newest_first(http):
    ids = [ended(http, submit(http, json={"a": [[1]], "b": [[n]]}))["id"] for n in range(3)]
    first = http.get("/v1/jobs?limit=2").json()
    second = http.get("/v1/jobs", params={"limit": 1, "after": first["next"]}).json()
    assert [job["id"] for job in first["items"] + second["items"]] == ids[::-1]


def test_a_damaged_result_is_not_served(http, server):
    job = ended(http, submit(http, **ON_WORKERS))
    path = server.data_dir / "jobs" / f"{job['id']}.result"
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    os.utime(path, (1, 1))
    problem(http.get(f"/v1/jobs/{job['id']}/result"), 500, "damaged-data")


@pytest.mark.parametrize("tail", ["", "/result", "/events", "/trace"])
def test_an_unknown_job_is_a_404(http, tail):
    problem(http.get(f"/v1/jobs/nobody{tail}"), 404, "not-found")
