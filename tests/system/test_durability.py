"""What survives the end of a server's process, however it ends."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest

from tests.servers import PATIENCE_SECONDS, clean_environment, running_server, serve_command, wait_until
from tests.wire import (
    array_of,
    connect,
    ended,
    job_in,
    metric,
    npy,
    problem,
    put,
    submit,
    whole_numbers,
    workers_suspended,
)

W, DOOMED, FRAIL = (whole_numbers(5, 7, seed=seed) for seed in range(3))
X = whole_numbers(3, 5, seed=3)
SEEN = {"shape": [3, 7], "data": [1, 1, 1], "indices": [2, 3, 4], "indptr": [0, 1, 2, 3]}
MASKED = {
    "a": X.tolist(),
    "b": "w",
    "threshold": -9,
    "allow": "allowed",
    "exclude": "seen",
    "placement": "workers",
}


def on_workers(b):
    return {"params": {"b": b, "placement": "workers", "clamp": "[0,null]"}, "content": npy(X)}


def assert_result(http, location, b):
    assert ended(http, location)["state"] == "succeeded"
    np.testing.assert_array_equal(array_of(http.get(f"{location}/result")), (X @ b).clip(0))


def spoil(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def test_what_was_acknowledged_survives_sigkill_ctrl_c_and_a_drain(tmp_path):
    key = {"headers": {"Idempotency-Key": "once"}}
    with running_server("--workers", 1, data_dir=tmp_path) as server, connect(server) as http:
        put(http, "w", W)
        put(http, "doomed", DOOMED)
        frail_id = put(http, "frail", FRAIL)
        put(http, "allowed", np.arange(7) > 0)
        http.post("/v1/matrices?name=seen", json=SEEN)
        finished = submit(http, **on_workers("w"))
        ended(http, finished)
        trace = http.get(f"{finished}/trace").json()
        with workers_suspended(http):
            unfinished = submit(http, **on_workers("doomed"), **key)
            spoilt, cancelled = submit(http, **on_workers("w")), submit(http, **on_workers("w"))
            adopted = http.post(
                "/v1/matmul", **on_workers("w"), headers={"Prefer": "respond-async, wait=0.1"}
            )
            masked = submit(http, json=MASKED)
            for name in ("doomed", "allowed", "seen"):
                http.delete(f"/v1/matrices/{name}")
            assert http.delete(cancelled).json()["state"] == "cancelled"
            server.process.kill()
            server.process.wait()
    spoil(tmp_path / "matrices" / f"{frail_id.replace(':', '-')}.safetensors")
    spoil(tmp_path / "jobs" / f"{spoilt.rpartition('/')[2]}.request")

    with running_server("--workers", 1, data_dir=tmp_path) as server, connect(server) as http:
        assert_result(http, finished, W)
        assert http.get(f"{finished}/trace").json() == trace
        assert_result(http, unfinished, DOOMED)
        assert_result(http, adopted.headers["location"], W)
        assert ended(http, masked)["state"] == "succeeded"
        kept = (X @ W >= -9) & (np.arange(7) > 0) & ~np.eye(3, 7, 2, bool)
        result = http.get(f"{masked}/result").json()
        assert (result["indices"], result["data"]) == (kept.nonzero()[1].tolist(), (X @ W)[kept].tolist())
        assert submit(http, **on_workers("doomed"), **key) == unfinished
        assert http.get(cancelled).json()["state"] == "cancelled"
        assert ended(http, spoilt)["error"]["type"] == "urn:tilemul:damaged-data"
        wait_until(lambda: len(os.listdir(tmp_path / "matrices")) == 2)

        problem(http.post("/v1/matmul", **on_workers("frail")), 500, "damaged-data")
        put(http, "frail", FRAIL)
        np.testing.assert_array_equal(array_of(http.post("/v1/matmul?b=frail", content=npy(X))), X @ FRAIL)

        family = psutil.Process(server.process.pid).children(recursive=True)
        with workers_suspended(http), ThreadPoolExecutor() as pool:
            interrupted = submit(http, **on_workers("w"))
            waiting = pool.submit(http.post, "/v1/matmul", **on_workers("w"))
            wait_until(lambda: metric(http, "products_in_progress") == 2)
            server.process.send_signal(signal.SIGINT)
            problem(waiting.result(), 503, "unavailable")
            assert server.process.wait(PATIENCE_SECONDS) == 0
        assert all_gone(family)

    with running_server("--workers", 1, data_dir=tmp_path) as server, connect(server) as http:
        assert_result(http, interrupted, W)
        family = psutil.Process(server.process.pid).children(recursive=True)
        with ThreadPoolExecutor() as pool, workers_suspended(http):
            draining = submit(http, **on_workers("w"))
            waiting = pool.submit(http.post, "/v1/matmul", **on_workers("w"))
            wait_until(lambda: metric(http, "products_in_progress") == 2)
            server.process.terminate()
            wait_until(lambda: http.get("/readyz").status_code == 503)
            refused = http.post("/v1/jobs", **on_workers("w"))
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            job_in(http, draining, "queued", "running")
        np.testing.assert_array_equal(array_of(waiting.result()), (X @ W).clip(0))
        assert server.process.wait(PATIENCE_SECONDS) == 0
        assert all_gone(family)
        assert (tmp_path / "jobs" / f"{draining.rpartition('/')[2]}.result").exists()
        assert '"level": "error"' not in server.log.read_text()


@pytest.mark.parametrize(("shared", "cause"), [("folder", "another server is using"), ("port", "in use")])
def test_a_second_server_is_refused_in_one_line(server, tmp_path, shared, cause):
    flags = {
        "folder": ("--data-dir", server.data_dir),
        "port": ("--data-dir", tmp_path, "--port", httpx.URL(server.url).port),
    }
    done = subprocess.run(
        serve_command(*flags[shared]), env=clean_environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr
    with connect(server) as http:
        assert http.get("/readyz").status_code == 200


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGINT, 1), (signal.SIGTERM, 3)])
def test_a_signal_during_start_up_leaves_no_process(tmp_path, number, processes):
    with subprocess.Popen(serve_command("--data-dir", tmp_path), env=clean_environment()) as process:
        try:
            parent = psutil.Process(process.pid)
            family = wait_until(lambda: len(found := parent.children(recursive=True)) >= processes and found)
            process.send_signal(number)
            assert process.wait(PATIENCE_SECONDS) == 0
        finally:
            process.kill()
    wait_until(lambda: all_gone(family))
