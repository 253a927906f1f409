"""Workers that die, hang or keep crashing, and jobs cut short: on one machine, and on three nodes."""

import contextlib
import json
import signal
import socket
import time
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest

import tilemul
from tests.clusters import SMALL_CACHE, Faults, metric, running_cluster, spread_product
from tests.hosts import is_gone
from tests.servers import PATIENCE_SECONDS, running_server, wait_until
from tests.wire import connect, ended

_IMPATIENT = ("--hung-worker-seconds", 3)


@contextlib.contextmanager
def _server(nodes, *flags, env):
    if nodes == 1:
        with running_server("--workers", 2, "--threads", 1, *flags, env=env) as server:
            yield server
    else:
        with running_cluster(nodes, *SMALL_CACHE, service_flags=flags, env=env) as deployment:
            yield deployment.server


@pytest.fixture(scope="module", params=[1, 3], ids=["one machine", "three nodes"])
def running_site(request, tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    with (
        _server(request.param, *_IMPATIENT, env=faults.environment) as server,
        tilemul.Client(server.url) as tm,
    ):
        x, stored, product = spread_product(tm)
        yield SimpleNamespace(
            tm=tm,
            url=server.url,
            faults=faults,
            x=x,
            stored=stored,
            product=product,
            workers=max(2, request.param),
        )


@pytest.fixture
def site(running_site):
    wait_until(lambda: len(pids(running_site)) == running_site.workers)
    return running_site


def pids(site):
    return [worker.pid for worker in site.tm.cluster().workers]


def submit(site):
    return site.tm.submit(site.x, site.stored, placement="workers")


def cpu_seconds(site):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids(site))


def is_busy(site):
    before = cpu_seconds(site)
    time.sleep(0.5)
    return cpu_seconds(site) - before > 0.1


def long_product(site):
    """Little to store and to return, but long to compute on the slowest kernels."""
    site.tm.put(np.random.default_rng(1).standard_normal((60_000, 128)), name="long")
    return {"a": "long", "b": "long", "transpose_b": True, "top_k": 1, "kernel": "portable"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_a_lost_worker_costs_a_retry_and_is_replaced(site, number):
    retries = metric(site.url, "tilemul_retries_total")
    with site.faults.gate():
        job = submit(site)
        victim = psutil.Process(pids(site)[-1])
        wait_until(lambda: victim.pid in site.faults.arrived())
        victim.send_signal(number)
    assert job.result(PATIENCE_SECONDS).tobytes() == site.product.tobytes()
    assert metric(site.url, "tilemul_retries_total") > retries
    wait_until(lambda: is_gone(victim) and len(set(pids(site)) - {victim.pid}) == site.workers)


def test_idle_workers_that_are_killed_come_back_and_the_cache_outlives_them(site):
    site.tm.matmul(site.x, site.stored, placement="workers")
    before, misses = set(pids(site)), site.tm.cache().misses
    for pid in before:
        psutil.Process(pid).kill()
    wait_until(lambda: len(set(pids(site)) - before) == site.workers)
    assert site.tm.matmul(site.x, site.stored, placement="workers").tobytes() == site.product.tobytes()
    assert site.tm.cache().misses == misses


def test_a_tile_that_keeps_crashing_fails_its_own_job_alone(site):
    fatal = np.ones((4, Faults.FATAL_DEPTH), np.float32)
    doomed = site.tm.submit(fatal, fatal.T, placement="workers")
    while doomed.refresh().state in ("queued", "running"):
        assert submit(site).result(PATIENCE_SECONDS).tobytes() == site.product.tobytes()
    with pytest.raises(tilemul.Error, match="worker"):
        doomed.result()
    assert submit(site).result(PATIENCE_SECONDS).tobytes() == site.product.tobytes()


def test_a_long_job_lets_short_ones_through_and_cancelling_it_frees_the_cores(site):
    job = site.tm.submit(**long_product(site))
    wait_until(lambda: job.refresh().progress > 0)
    assert site.tm.matmul(site.x, site.stored, placement="workers").tobytes() == site.product.tobytes()
    assert job.refresh().state == "running"
    job.cancel()
    wait_until(lambda: not is_busy(site), seconds=10)
    assert job.refresh().state == "cancelled"


def test_hanging_up_frees_the_cores(site):
    body = json.dumps(long_product(site)).encode()
    head = f"POST /v1/matmul HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    url = httpx.URL(site.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
        wait_until(lambda: is_busy(site))
    wait_until(lambda: not is_busy(site), seconds=10)


def test_a_deadline_ends_a_job_whose_tiles_are_stuck(tmp_path):
    faults = Faults(tmp_path)
    x = np.ones((4, Faults.GATED_DEPTH), np.float32)
    with (
        running_server("--workers", 1, "--deadline-seconds", 2, env=faults.environment) as server,
        tilemul.Client(server.url) as tm,
    ):
        with faults.gate(), pytest.raises(tilemul.DeadlineError):
            tm.submit(x, x.T, placement="workers").result(10)
        assert tm.matmul(x, x.T).tolist() == [[Faults.GATED_DEPTH] * 4] * 4


def test_a_job_waits_while_the_only_worker_is_replaced():
    with running_server("--workers", 1) as server, connect(server) as http:
        [worker] = http.get("/v1/cluster").json()["workers"]
        psutil.Process(worker["pid"]).kill()
        wait_until(lambda: http.get("/readyz").status_code == 503)
        reply = http.post("/v1/jobs", json={"a": [[2]], "b": [[3]], "placement": "workers"})
        job = ended(http, reply.headers["location"])
        assert job["state"] == "succeeded", job["error"]
        assert http.get("/readyz").status_code == 200
        assert "error" not in {json.loads(line)["level"] for line in server.log.read_text().splitlines()}
