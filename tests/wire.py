"""Talking to a server with nothing of the SDK's, as any other program would."""

import contextlib
import io
import os
import signal
import socket

import httpx
import numpy as np

from tests.servers import wait_until


def connect(server, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def array_of(response):
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))


def whole_numbers(*shape, seed=0):
    """Floats whose products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def put(http, name, array):
    response = http.post("/v1/matrices", params={"name": name}, content=npy(array))
    assert response.status_code == 201, response.text
    return response.json()["id"]


def problem(response, status, kind):
    """The detail of a problem document that must have this status and type."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert (document["status"], document["type"]) == (status, f"urn:tilemul:{kind}")
    return document["detail"]


def submit(http, **request):
    response = http.post("/v1/jobs", **request)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def job_in(http, location, *states):
    return wait_until(lambda: (job := http.get(location).json())["state"] in states and job)


def ended(http, location):
    return job_in(http, location, "succeeded", "failed", "cancelled")


def metric(http, name):
    lines = http.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"tilemul_{name} "))


def endless_product(http):
    """Options for minutes of work on little data."""
    put(http, "endless", np.random.default_rng(0).standard_normal((1_000_000, 4), np.float32))
    return {"a": "endless", "b": "endless", "transpose_b": True, "top_k": 1}


def raw_socket(server):
    url = httpx.URL(server.url)
    return socket.create_connection((url.host, url.port), timeout=60)


@contextlib.contextmanager
def workers_suspended(http):
    """Holds every product with `placement="workers"` where it is."""
    workers = http.get("/v1/cluster").json()["workers"]
    assert all(worker["node"] != "local" for worker in workers), "only Ray's workers are processes"
    pids = [worker["pid"] for worker in workers]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
