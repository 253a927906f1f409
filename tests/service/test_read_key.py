"""The read key may multiply and read. Everything else is closed to it, including routes yet to come."""

import asyncio
import json
import re

import numpy as np
import pydantic
import pytest

import tilemul
from tests.servers import local_server, wait_until
from tests.wire import connect, ended, endless_product, npy, problem, put, submit, whole_numbers
from tilemul._contract.errors import ForbiddenError
from tilemul_service._http.access import Access
from tilemul_service._settings import Settings

API_KEY, READ_KEY = "the-full-key", 'the-full-key-"reading"'
KEYS = {"TILEMUL_API_KEY": API_KEY, "TILEMUL_READ_KEY": READ_KEY}
TINY = {"a": [[2]], "b": [[3]]}
OF_A_JOB = [
    *(("GET", ending) for ending in ("", "/events", "/trace", "/result")),
    *(("DELETE", ending) for ending in ("/result", "")),
]
OPEN = {
    *(f"POST /v1/{name}" for name in ("matmul", "explain", "jobs", "pack", "unpack")),
    *(
        f"GET /v1/{name}"
        for name in ("matrices", "matrices/{ref}", "matrices/{ref}/data", "cache", "cluster")
    ),
    *("GET /v1/matrices/{ref}/diagonal", "POST /v1/matrices/{ref}/rows"),
    *("GET /v1/collections", "GET /v1/collections/{name}"),
    *(f"POST /v1/collections/{{name}}/{name}" for name in ("search", "get", "count", "rows")),
    *(f"{method} /v1/jobs/{{id}}{ending}" for method, ending in OF_A_JOB),
    *(
        f"GET {path}"
        for path in ("/healthz", "/readyz", "/metrics", "/v2", "/v2/health/live", "/v2/health/ready")
    ),
    *(
        f"{method} /v2/models/{{name}}{version}{ending}"
        for version in ("", "/versions/{version}")
        for method, ending in (("GET", ""), ("GET", "/config"), ("GET", "/ready"), ("POST", "/infer"))
    ),
}


@pytest.fixture(scope="module")
def earlier_jobs(tmp_path_factory):
    """A data folder with a job of each key, from a server that has ended."""
    folder = tmp_path_factory.mktemp("data")
    with (
        local_server(data_dir=folder, env=KEYS) as server,
        tilemul.Client(server.url, api_key=API_KEY) as owner,
        tilemul.Client(server.url, api_key=READ_KEY) as reader,
    ):
        jobs = [client.submit([[2]], [[3]]) for client in (owner, reader)]
        assert [job.result().tolist() for job in jobs] == [[[6]], [[6]]]
    return folder, [f"/v1/jobs/{job.id}" for job in jobs]


@pytest.fixture(scope="module")
def keyed(earlier_jobs):
    with local_server(data_dir=earlier_jobs[0], env=KEYS) as server:
        yield server


@pytest.fixture
def owner(keyed):
    with connect(keyed, API_KEY) as http:
        put(http, "w", whole_numbers(1, 1))
        yield http


@pytest.fixture
def reader(keyed):
    with connect(keyed, READ_KEY) as http:
        yield http


def test_every_route_is_closed_unless_it_is_listed(owner, reader):
    paths = owner.get("/openapi.json").json()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    routes |= {"GET /dashboard/overview", "HEAD /v1/jobs", "GET /v1/later", "PUT /v1/matrices/{ref}"}
    statuses = {}
    for route in routes:
        method, path = re.sub(r"\{\w+\}", "w", route).split()
        statuses[route] = reader.request(method, path).status_code
    assert {route for route, status in statuses.items() if status != 403} == OPEN
    assert 401 not in statuses.values()
    assert reader.head("/v1/matrices/w/data").status_code == 200


@pytest.mark.parametrize("path", ["/v1/jobs\n", "/v1/jobs/", "/v1/matrices/w/data/x", "/v2/../v1/jobs"])
def test_a_path_that_only_resembles_an_open_one_is_closed(path):
    access = Access(pydantic.SecretStr(API_KEY), pydantic.SecretStr(READ_KEY))
    with pytest.raises(ForbiddenError):
        access.admit("GET", path, {b"authorization": f"Bearer {READ_KEY}".encode()})


def test_store_as_is_storing(owner, reader):
    x, storing = whole_numbers(1, 1), {"store_as": "smuggled"}
    inputs = [{"name": "A", "datatype": "FP32", "shape": [1, 1], "data": [1]}]
    replies = [
        reader.post(f"/v2/models/w{version}/infer", json={"inputs": inputs, "parameters": storing})
        for version in ("", "/versions/1")
    ]
    for path in ("/v1/matmul", "/v1/jobs", "/v1/explain"):
        replies.append(reader.post(path, json=TINY | storing, headers={"Prefer": "respond-async"}))
        replies.append(reader.post(path, params={"b": "w"} | storing, content=npy(x)))
    for reply in replies:
        assert "store_as" in problem(reply, 403, "forbidden")
    assert owner.get("/v1/matrices/smuggled").status_code == 404
    assert reader.post("/v2/models/w/infer", json={"inputs": inputs}).status_code == 200


def test_it_may_select_with_a_stored_mask(owner, reader):
    put(owner, "allowed", np.array([False, True]))
    request = {"a": [[2]], "b": [[3, 4]], "threshold": 0, "allow": "allowed"}
    ended(reader, job := submit(reader, json=request))
    for reply in (reader.post("/v1/matmul", json=request), reader.get(f"{job}/result")):
        assert (reply.json()["indices"], reply.json()["data"]) == ([1], [8])


def test_it_reaches_its_own_jobs_alone_even_after_a_restart(earlier_jobs, owner, reader):
    _, (foreign, own) = earlier_jobs
    assert owner.get(own).status_code == 200
    for method, ending in OF_A_JOB:
        problem(reader.request(method, foreign + ending), 403, "forbidden")
        for short in (foreign[:-16], own[:-16], own[:-1]):  # these could be guessed
            assert "whole id" in problem(reader.request(method, short + ending), 404, "not-found")
        assert reader.request(method, own + ending).is_success
    assert owner.get(f"{foreign}/result").status_code == 200


def test_it_may_cancel_a_product_that_became_a_job(owner, reader):
    reply = reader.post("/v1/matmul", json=endless_product(owner), headers={"Prefer": "respond-async"})
    assert reader.delete(reply.headers["location"]).json()["state"] == "cancelled"


def test_an_idempotency_key_does_not_lead_to_anothers_job(owner, reader):
    key = {"Idempotency-Key": "shared"}
    foreign = submit(owner, json=TINY, headers=key)
    own = submit(reader, json=TINY, headers=key)
    assert own != foreign
    assert ended(reader, own)["state"] == "succeeded"
    again = reader.post("/v1/matmul", json=TINY, headers=key | {"Prefer": "respond-async"})
    assert (again.headers["location"], submit(owner, json=TINY, headers=key)) == (own, foreign)
    clash = reader.post("/v1/jobs", json=TINY | {"bias": 1}, headers=key)
    assert own.rpartition("/")[2] not in problem(clash, 422, "invalid-request")


def test_only_the_api_key_may_prune(keyed, owner):
    async def prune(key):
        async with tilemul.AsyncClient(keyed.url, api_key=key) as tm:
            return await tm.prune()

    put(owner, "w", whole_numbers(1, 2))
    with pytest.raises(tilemul.ForbiddenError, match="read-only"):
        asyncio.run(prune(READ_KEY))
    assert asyncio.run(prune(API_KEY)).matrices == 1


def test_it_never_reaches_the_log(keyed, reader):
    reader.get(f"/v1/matrices/{READ_KEY}", headers={"X-Request-Id": "secretive"})
    [line] = wait_until(lambda: [line for line in keyed.log.read_text().splitlines() if "secretive" in line])
    assert json.loads(line)["path"] == "/v1/matrices/[secret]"


@pytest.mark.parametrize("api_key", [None, READ_KEY])
def test_it_needs_another_key_beside_it(api_key):
    with pytest.raises(pydantic.ValidationError, match="needs an API key"):
        Settings(api_key=api_key, read_key=READ_KEY)
