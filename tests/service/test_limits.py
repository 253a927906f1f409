"""One server with an API key and every limit drawn in."""

import contextlib
import gzip
import json
import re
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.servers import Clock, clean_environment, local_server, serve_command, wait_until
from tests.wire import (
    array_of,
    connect,
    ended,
    endless_product,
    job_in,
    metric,
    npy,
    problem,
    put,
    raw_socket,
    submit,
    whole_numbers,
)

KEY = "a-key-for-these-tests"
HOUR = 3600  # it passes only when a test skips it
LIMITS = {
    "max-body-bytes": "20MB",
    "max-json-bytes": "10KB",
    "max-json-depth": 6,
    "max-result-bytes": "50MB",
    "max-requests": 4,
    "max-jobs": 2,
    "disk-quota-bytes": "60MB",
    "client-timeout-seconds": 2,
    "deadline-seconds": HOUR,
    "result-ttl-seconds": 2 * HOUR,
    "job-ttl-seconds": 4 * HOUR,
    "grace-seconds": 1,
}
TINY = {"a": [[2]], "b": [[3]]}


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return Clock(tmp_path_factory.mktemp("clock") / "ahead")


@pytest.fixture(scope="module")
def strict(clock):
    flags = [part for name, value in LIMITS.items() for part in (f"--{name}", value)]
    with local_server(*flags, env={"TILEMUL_API_KEY": KEY} | clock.environment) as running:
        yield running


@pytest.fixture
def http(strict):
    with connect(strict, KEY) as client:
        yield client


def upload_head(length, key=KEY):
    lines = [
        "POST /v1/matrices HTTP/1.1",
        "Host: x",
        f"Authorization: Bearer {key}",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def status_of(client):
    return int(client.recv(4096).split()[1])


def stored_files(server):
    return sorted(path for part in ("matrices", "scratch") for path in (server.data_dir / part).iterdir())


def test_every_route_but_health_and_the_pages_needs_the_key(strict):
    with connect(strict) as anonymous, connect(strict, KEY[:-1]) as wrong:
        paths = anonymous.get("/openapi.json").json()["paths"]
        for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/docs", "/"):
            assert anonymous.get(path).status_code == 200
            paths.pop(path, None)
        assert len(paths) >= 15
        assert "TILEMUL_API_KEY" in problem(anonymous.get("/v1/cache"), 401, "unauthorized")
        for path, methods in paths.items():
            for method, client in ((method, client) for method in methods for client in (anonymous, wrong)):
                response = client.request(method, path.replace("{", "").replace("}", ""))
                assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), path


def test_with_the_key_any_host_name_serves(http):
    assert http.post("/v1/matmul", json=TINY, headers={"Host": "tilemul.example"}).json()["data"] == [[6]]


@pytest.mark.parametrize(("length", "key", "status"), [(100, "wrong", 401), (10**12, KEY, 413)])
def test_a_refusal_comes_before_the_body(strict, length, key, status):
    with raw_socket(strict) as client:
        client.sendall(upload_head(length, key))
        assert status_of(client) == status


def test_the_key_never_reaches_the_log(http, strict):
    http.get(f"/v1/matrices/{KEY}?key={KEY}", headers={"X-Request-Id": "secretive"})
    wait_until(lambda: "secretive" in strict.log.read_text())
    assert KEY not in strict.log.read_text()


@pytest.mark.parametrize(("flags", "cause"), [((), "needs an API key"), (("--api-key", ""), "not empty")])
def test_any_other_address_needs_a_key(tmp_path, flags, cause):
    command = serve_command("--host", "0.0.0.0", "--data-dir", tmp_path, *flags)
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode
    assert done.stderr.count("\n") == 1
    assert cause in done.stderr


def test_sizes_are_limited(http):
    pieces = (bytes(1_000_000) for _ in range(21))
    assert "20,000,000" in problem(http.post("/v1/matrices", content=pieces), 413, "too-large")
    assert "JSON" in problem(http.post("/v1/matrices", json=[[0] * 6000]), 413, "too-large")
    assert "6 levels" in problem(http.post("/v1/matmul", json=TINY | {"a": [[[[[[1]]]]]]}), 400, "bad-file")
    put(http, "row", np.ones((1, 4000), np.float32))
    problem(http.post("/v1/matmul?a=row&b=row&transpose_a=true"), 413, "too-large")


def test_a_compressed_body_counts_as_what_it_inflates_to(http):
    for content, cause in ((bytes(21_000_000), "20,000,000"), (b"[[" + b"0," * 6000 + b"0]]", "JSON")):
        reply = http.post(
            "/v1/matrices", content=gzip.compress(content), headers={"Content-Encoding": "gzip"}
        )
        assert cause in problem(reply, 413, "too-large")


def test_a_sparse_result_stops_at_the_limit_and_leaves_nothing(http, strict):
    put(http, "line", np.ones((300_000, 1), np.float32))
    before = stored_files(strict)
    request = {"a": "line", "b": "line", "transpose_b": True, "threshold": 0}  # 720 GB, if it ran to its end
    detail = problem(http.post("/v1/matmul", json=request), 413, "too-large")
    found = re.search(r"limit of 50,000,000 bytes, with ([\d,]+) entries so far", detail)
    assert int(found[1].replace(",", "")) < 20_000_000
    assert ended(http, submit(http, json=request))["error"]["type"] == "urn:tilemul:too-large"
    wait_until(lambda: set(stored_files(strict)) <= set(before))
    http.delete("/v1/matrices/line")


def test_the_queue_is_bounded_and_jobs_have_a_deadline(http, clock):
    endless = endless_product(http)
    cancelled, overdue = submit(http, json=endless), submit(http, json=endless)
    refused = http.post("/v1/jobs", json=TINY)
    problem(refused, 429, "busy")
    assert refused.headers["retry-after"] == "1"
    http.delete(cancelled)
    job_in(http, overdue, "running")
    clock.skip(HOUR)
    assert ended(http, overdue)["error"]["type"] == "urn:tilemul:deadline"
    http.delete("/v1/matrices/endless")


def test_requests_in_progress_are_bounded_but_health_still_answers(http, strict):
    with contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(raw_socket(strict)).sendall(upload_head(100))
        wait_until(lambda: http.get("/v1/cache").status_code == 429)
        assert http.get("/healthz").status_code == 200
    wait_until(lambda: http.get("/v1/cache").status_code == 200)


def test_slow_and_garbled_clients_are_sent_away(http, strict):
    put(http, "large", np.ones((4000, 1200), np.float32))
    download = (
        f"GET /v1/matrices/large/data HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n\r\n".encode()
    )
    openings = {
        b"GET /healthz HTTP/1.1\r\nHost:": 408,
        upload_head(100) + b"half": 408,
        b"GET / HTTP/1.1\r\nX: " + b"x" * 140_000: 431,
        b"\x16\x03\x01 not HTTP": 400,
    }
    with contextlib.ExitStack() as stack:
        silent, deaf, *clients = (stack.enter_context(raw_socket(strict)) for _ in range(2 + len(openings)))
        deaf.sendall(download)
        for client, opening in zip(clients, openings, strict=True):
            client.sendall(opening)
        assert [status_of(client) for client in clients] == list(openings.values())
        assert silent.recv(1) == b""
        wait_until(lambda: metric(http, "requests_in_progress") == 1)
    http.delete("/v1/matrices/large")


def test_a_broken_upload_leaves_nothing(http, strict):
    before, used = stored_files(strict), metric(http, "disk_bytes")
    head = upload_head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
    with raw_socket(strict) as client:
        client.sendall(head + b"ffffff\r\n" + npy(np.ones((1000, 1000)))[:500_000])
        wait_until(lambda: stored_files(strict) != before)
    wait_until(lambda: stored_files(strict) == before)
    assert metric(http, "disk_bytes") == used


def test_a_trickling_upload_holds_little_more_than_it_has_sent():
    """One body is too large for memory, and the other would take all of it."""
    limits = "--disk-quota-bytes", "400MB"
    with local_server(*limits, env={"TILEMUL_API_KEY": KEY}) as server, connect(server, KEY) as http:
        with raw_socket(server) as to_file, raw_socket(server) as to_memory:
            to_file.sendall(upload_head(399_000_000) + bytes(20_000_000))
            to_memory.sendall(upload_head(256 << 20) + bytes(20_000_000))
            assert wait_until(lambda: metric(http, "disk_bytes")) <= 20_000_000
            put(http, "meanwhile", whole_numbers(1000, 1000))
            with raw_socket(server) as third:
                third.sendall(upload_head(100_000_000) + bytes(50_000_000))
                assert len(list((server.data_dir / "scratch").iterdir())) == 1
        with raw_socket(server) as too_large:
            too_large.sendall(upload_head(401_000_000) + bytes(300_000))
            assert status_of(too_large) == 507


def test_the_quota_refuses_uploads_and_jobs(http, strict):
    for seed in range(3):
        put(http, f"ballast{seed}", whole_numbers(4000, 1000, seed=seed))
    before = stored_files(strict)
    assert "quota" in problem(
        http.post("/v1/matrices", content=npy(np.ones((2000, 1000)))), 507, "storage-full"
    )
    problem(
        http.post("/v1/jobs?a=ballast0", content=npy(np.ones((1000, 1000), np.float32))), 507, "storage-full"
    )
    assert stored_files(strict) == before
    for seed in range(3):
        http.delete(f"/v1/matrices/ballast{seed}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_write_that_the_system_refuses_leaves_the_name_as_it_was(http, strict):
    old = whole_numbers(2, 2)
    put(http, "kept", old)
    before, usual = stored_files(strict), resource.prlimit(strict.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(strict.process.pid, resource.RLIMIT_FSIZE, (6_000_000, usual[1]))
    try:
        response = http.post("/v1/matrices?name=kept", content=npy(np.ones((1000, 1000))))
    finally:
        resource.prlimit(strict.process.pid, resource.RLIMIT_FSIZE, usual)
    assert "disk is full" in problem(response, 507, "storage-full")
    assert stored_files(strict) == before
    np.testing.assert_array_equal(array_of(http.get("/v1/matrices/kept/data")), old)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_request_that_finds_no_descriptor_is_told_to_come_back(http, strict):
    assert http.get("/healthz").status_code == 200  # so that the connection is open already
    usual = resource.prlimit(strict.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(strict.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    try:
        refused = http.post("/v1/matrices?name=later", content=npy(whole_numbers(3, 3, seed=77)))
    finally:
        resource.prlimit(strict.process.pid, resource.RLIMIT_NOFILE, usual)
    assert "files open" in problem(refused, 503, "unavailable")
    put(http, "later", whole_numbers(3, 3, seed=77))


def test_results_jobs_and_abandoned_content_expire(http, strict, clock):
    """Any later job of this server would expire at once, so no test below makes one."""
    old = put(http, "moving", whole_numbers(2, 3))
    put(http, "moving", whole_numbers(3, 2))
    location = submit(http, json=TINY)
    ended(http, location)
    assert http.get(f"{location}/result").status_code == 200
    clock.skip(2 * HOUR)
    wait_until(lambda: http.get(f"{location}/result").status_code == 410)
    clock.skip(2 * HOUR)
    wait_until(lambda: http.get(location).status_code == 404)
    wait_until(lambda: http.get(f"/v1/matrices/{old}").status_code == 404)
    assert not any((strict.data_dir / "jobs").iterdir())


def test_nothing_unexpected_was_logged(strict):
    lines = [json.loads(line) for line in strict.log.read_text().splitlines()]
    assert [line for line in lines if line["level"] == "error"] == []


def test_a_conversion_may_not_grow_an_operand_past_the_limit(http):
    used, octets = metric(http, "disk_bytes"), npy(np.ones((3000, 1000), np.int8))
    for path in ("/v1/matrices?dtype=float64", "/v1/pack?tile=[8,8]&dtype=int64"):
        assert "would take 24,000,000 bytes" in problem(http.post(path, content=octets), 413, "too-large")
    assert metric(http, "disk_bytes") <= used


def test_a_signal_that_would_kill_it_is_named_and_drains_it(strict):
    """This ends the module's server, so it comes last."""
    strict.process.send_signal(signal.SIGUSR1)
    assert strict.process.wait(120) == 0
    last = json.loads(strict.log.read_text().splitlines()[-1])
    assert (last["level"], last["message"], last["cause"]) == ("warning", "draining", "SIGUSR1")
