"""Broken connections, busy servers, proxies and TLS."""

import asyncio
import contextlib
import email.utils
import json
import shutil
import socket
import ssl
import subprocess
import sys
import time
import traceback

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import tilemul
from tests.client.relay import Fault, Relay
from tests.servers import PATIENCE_SECONDS, wait_until
from tilemul._http import blocking
from tilemul._http.channel import Channel
from tilemul._http.endpoint import find_endpoint
from tilemul._http.problems import reply_error
from tilemul._http.retries import Backoff
from tilemul._http.transport import Body, Request, finish


def refusal(kind, **headers):
    problem = {"type": kind.type, "title": "", "status": kind.status, "detail": "the relay says no"}
    return kind.status, headers, json.dumps(problem).encode()


def test_a_lost_reply_does_not_make_a_second_job(relayed, relay, whole_numbers):
    a, before = whole_numbers(3, 3), len(relayed.jobs())
    relay.faults.append(Fault("/v1/jobs", lose_reply=True))
    assert_array_equal(relayed.submit(a, a).result(), a @ a)
    assert len(relayed.jobs()) == before + 1


def test_a_product_that_replaces_its_operand_runs_once(relayed, relay, whole_numbers):
    a = whole_numbers(3, 3)
    relayed.put(a, "sdk-power")
    relay.faults.append(Fault("/v1/", lose_reply=True))
    assert_array_equal(relayed.matmul("sdk-power", a, store_as="sdk-power").download(), a @ a)


def test_a_delete_whose_reply_is_lost_succeeds(relayed, relay, whole_numbers):
    relayed.put(whole_numbers(3, 3), "sdk-doomed")
    relay.faults.append(Fault("sdk-doomed", lose_reply=True))
    relayed.delete("sdk-doomed")
    with pytest.raises(tilemul.NotFoundError):
        relayed.delete("sdk-doomed")


def test_a_busy_server_is_asked_again_when_it_says(relayed, relay, whole_numbers):
    a = whole_numbers(3, 3)
    relay.faults += [
        Fault("/v1/matmul", answer=refusal(tilemul.BusyError, **{"Retry-After": "0.3"})),
        Fault("/v1/matmul", answer=(502, {}, b"<h1>Bad Gateway</h1>")),
        Fault("/v1/matmul", cut_after=130),
    ]
    started = time.monotonic()
    assert_array_equal(relayed.matmul(a, a), a @ a)
    assert time.monotonic() - started >= 0.3
    assert len(relay.seen) == 4
    assert len({seen.headers["Idempotency-Key"] for seen in relay.seen}) == 1


def test_retries_end(connect, relay):
    relay.faults += [Fault("", answer=refusal(tilemul.UnavailableError))] * 3
    with pytest.raises(tilemul.UnavailableError, match="the relay says no"):
        connect(relay.url, retries=1).cache()
    assert len(relay.seen) == 2


def test_a_wait_longer_than_the_timeout_is_left_to_the_caller(relayed, relay):
    relay.faults.append(Fault("", answer=refusal(tilemul.BusyError, **{"Retry-After": "3600"})))
    with pytest.raises(tilemul.BusyError) as raised:
        relayed.cache()
    assert raised.value.retry_after == 3600


def test_retry_after_may_be_a_date():
    headers = {"retry-after": email.utils.formatdate(time.time() + 1000, usegmt=True)}
    assert reply_error("http://server", 503, headers, b"").retry_after == pytest.approx(1000, abs=100)


@pytest.mark.parametrize("form", ["%a %b %d %H:%M:%S %Y", "%a, %d %b %Y %H:%M:%S", "%d %b %Y %H:%M:%S -0000"])
def test_a_date_without_a_zone_is_utc(monkeypatch, form):
    headers = {"retry-after": time.strftime(form, time.gmtime(time.time() + 1000))}
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-9")
        time.tzset()
        error = reply_error("http://server", 503, headers, b"")
    time.tzset()
    assert error.retry_after == pytest.approx(1000, abs=100)


@pytest.mark.parametrize("to_file", [False, True])
def test_a_broken_download_resumes(relayed, relay, whole_numbers, tmp_path, to_file):
    a, b = whole_numbers(1000, 2), whole_numbers(2, 1000)
    job = relayed.submit(a, b)
    relay.faults += [
        Fault("/result", cut_after=400_000)
    ] * 7  # more breaks than retries, but each gains ground
    result = np.load(job.result(out=tmp_path / "c.npy")) if to_file else job.result()
    assert_array_equal(result, a @ b)
    ranges = [seen.headers["Range"] for seen in relay.seen if seen.target.endswith("/result")]
    assert ranges == [None, *(f"bytes={400_000 * count}-" for count in range(1, 8))]


def test_a_download_starts_again_where_range_is_ignored(relayed, relay, whole_numbers):
    x = whole_numbers(100, 100)
    w = relayed.put(x)
    relay.faults += [
        Fault("/data", cut_after=999),
        Fault("/data", headers={"Range": "bytes=0-", "If-Range": '"other"'}),
    ]
    assert_array_equal(w.download(), x)


def test_waiting_outlasts_an_outage_longer_than_the_retries(connect, relay, whole_numbers):
    a = whole_numbers(3, 3)
    relay.faults += [Fault("/events", lose_reply=True), Fault("/events", cut_after=0)]
    relay.faults += [Fault("/events", answer=(503, {}, b""))]
    assert_array_equal(connect(relay.url, retries=1).submit(a, a).result(), a @ a)


def test_silence_is_bounded(connect, relay):
    relay.faults.append(Fault("", stall=True))
    with pytest.raises(tilemul.ConnectionFailedError, match="silent"):
        connect(relay.url, timeout=0.2).cache()


def test_a_refusal_in_the_middle_of_an_upload_is_heard(relayed, relay):
    relay.faults.append(Fault("/v1/matmul", answer=refusal(tilemul.TooLargeError)))
    with pytest.raises(tilemul.TooLargeError, match="the relay says no"):
        relayed.matmul(np.zeros((4096, 4096), np.float32), "weights")


def test_no_server(connect):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        tm = connect(f"127.0.0.1:{unused.getsockname()[1]}", retries=0)
        with pytest.raises(ConnectionError, match="tilemul serve") as raised:
            tm.cache()
    assert raised.value.status is None


def test_something_else_answers(relayed, relay):
    relay.faults.append(Fault("", answer=(200, {}, b"<html>")))
    with pytest.raises(tilemul.Error, match="no Tilemul server"):
        relayed.cache()


def test_a_closed_client_says_so(relayed):
    relayed.close()
    with pytest.raises(tilemul.Error, match="closed"):
        relayed.cache()


def test_the_environment_gives_the_url_and_the_key(connect, relay, monkeypatch):
    monkeypatch.setenv("TILEMUL_URL", relay.url + "/")
    monkeypatch.setenv("TILEMUL_API_KEY", "sesame")
    connect().cache()
    connect(api_key="").cache()
    assert [seen.headers["Authorization"] for seen in relay.seen] == ["Bearer sesame", None]
    assert "sesame" not in repr(find_endpoint(None, None))


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "ftp://localhost"},
        {"url": "http://localhost:port"},
        {"url": "http://user:secret@localhost"},
        {"api_key": "secret\r\nHost: other"},
        {"timeout": 0},
    ],
)
def test_a_client_refuses_what_cannot_work(arguments):
    with pytest.raises(tilemul.InvalidRequestError) as raised:
        tilemul.Client(**arguments)
    assert "secret" not in str(raised.value)


def test_a_proxy_serves_other_hosts_but_never_loopback(connect, relay, server, monkeypatch):
    monkeypatch.setenv("http_proxy", relay.url.replace("//", "//user:word@"))
    monkeypatch.setenv("no_proxy", "direct.invalid")
    connect(server.url).cache()
    assert not relay.seen
    assert find_endpoint("http://direct.invalid", None).proxy is None
    connect("http://far.invalid:81").cache()  # only the relay ever sees this name
    assert relay.seen[0].target == "http://far.invalid:81/v1/cache"
    assert relay.seen[0].headers["Proxy-Authorization"] == "Basic dXNlcjp3b3Jk"


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        ("http://192.0.2.7:8000", "localhost, 192.0.2.0/24", True),
        ("http://192.0.2.7", "192.0.2.1/24", True),
        ("http://[2001:db8::7]:8000", "2001:db8::/32", True),
        ("http://[2001:db8::7]", "[2001:db8:0::7]", True),
        ("http://198.51.100.7", "192.0.2.0/24,2001:db8::/32,0.0.0.0/99", False),
        ("http://far.invalid", "0.0.0.0/0", False),
    ],
)
def test_no_proxy_may_list_networks(monkeypatch, url, no_proxy, is_direct):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (find_endpoint(url, None).proxy is None) == is_direct


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """One file with a key and its certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", path]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    return path


@pytest.fixture
def tls_relay(server, certificate, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    relay = Relay(server.url)
    relay.socket = context.wrap_socket(relay.socket, server_side=True)
    relay.url = relay.url.replace("http", "https")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with relay:
        yield relay


def test_tls_is_verified(connect, tls_relay, whole_numbers, monkeypatch):
    tm, a = connect(tls_relay.url), whole_numbers(600, 600)
    assert_array_equal(tm.matmul(a, a), a @ a)
    assert_array_equal(tm.matmul(a[0], a[1]), a[0] @ a[1])
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(tilemul.ConnectionFailedError, match="certificate"):
        connect(tls_relay.url, retries=0).cache()


@pytest.mark.parametrize("front", ["relay", "tls_relay"])
@pytest.mark.parametrize("kind", [tilemul.TooLargeError, tilemul.UnauthorizedError])
def test_a_refusal_is_heard_though_the_server_hangs_up_on_the_upload(connect, request, front, kind):
    relay = request.getfixturevalue(front)
    tm = connect(relay.url, retries=0)
    for rows in (1, 7, 16, 200, 4096):
        relay.faults.append(Fault("/v1/matmul", answer=refusal(kind), drain=False))
        with pytest.raises(kind, match="the relay says no"):
            tm.matmul(np.zeros((rows, 1024), np.float32), "weights")


@pytest.mark.parametrize("front", ["relay", "tls_relay"])
def test_a_refusal_ends_an_upload_before_the_server_hangs_up(request, front):
    relay, pieces = request.getfixturevalue(front), []
    relay.faults.append(Fault("/v1/", answer=refusal(tilemul.TooLargeError), drain=False, stall=True))

    def chunks():
        for _ in range(1 << 20):
            pieces.append(None)
            yield b"x"
            time.sleep(0.001)  # so that the socket's buffer never fills

    transport = blocking.BlockingTransport(find_endpoint(relay.url, None), PATIENCE_SECONDS)
    with pytest.raises(tilemul.TooLargeError, match="the relay says no"):
        finish(Channel(transport, 0).fetch(Request("POST", "/v1/", body=Body(1 << 20, chunks))))
    assert len(pieces) < 1 << 20


def test_cancelling_a_task_ends_its_upload_and_the_thread_that_sends_it():
    async def give_up(listener):
        async with tilemul.AsyncClient(f"127.0.0.1:{listener.getsockname()[1]}", timeout=None) as tm:
            task = asyncio.create_task(tm.matmul(np.zeros((4096, 4096), np.float32), "weights"))
            connection, _ = await asyncio.to_thread(listener.accept)
            with connection:
                await asyncio.to_thread(connection.recv, 1)
                assert uploads()
                task.cancel()
                await asyncio.wait([task])
                wait_until(lambda: not uploads())

    def uploads():
        stacks = map(traceback.extract_stack, sys._current_frames().values())
        return [frame for stack in stacks for frame in stack if frame.filename == blocking.__file__]

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(give_up(listener))


def test_cancelled_calls_leak_no_connection(server, whole_numbers):
    a, port = whole_numbers(3, 3), int(server.url.rpartition(":")[2])

    def connections():
        return {each.laddr for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)}

    async def cancel_at_every_step():
        async with tilemul.AsyncClient(server.url) as tm:
            for steps in range(700):
                task = asyncio.create_task(tm.matmul(a, a))
                for _ in range(steps % 7):
                    await asyncio.sleep(0)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(task, steps % 20 * 2e-4)
            for result in await asyncio.gather(*(tm.matmul(a, a) for _ in range(150))):
                assert_array_equal(result, a @ a)
            [slots] = tm._backend.transport._slots.values()
            for _ in range(100):
                await slots.acquire()  # one that had leaked would never come

    before = connections()
    asyncio.run(asyncio.wait_for(cancel_at_every_step(), PATIENCE_SECONDS))
    assert connections() <= before


def test_an_async_client_works_after_the_main_thread_has_returned(server):
    program = """
import asyncio, sys, threading, tilemul
def later(tm):
    threading.main_thread().join()
    print(asyncio.run(tm.matmul([[2.0]], [[3.0]])))
threading.Thread(target=later, args=[tilemul.AsyncClient(sys.argv[1])]).start()
"""
    done = subprocess.run([sys.executable, "-c", program, server.url], capture_output=True, text=True)
    assert done.stdout == "[[6.]]\n", done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Linux drops the SYNs that a full backlog cannot hold")
def test_waiting_outlasts_dropped_syns(connect, server, whole_numbers, monkeypatch):
    a, failures, pause_after = whole_numbers(3, 3), [], Backoff.pause_after
    with Relay(server.url) as relay, socket.socket() as filler:
        tm = connect(relay.url, retries=1)
        relay.faults.append(Fault("/v1/jobs", headers={"Connection": "close"}))
        job = tm.submit(a, a)
        relay.shutdown()  # it accepts nothing, and one connection fills its backlog
        relay.socket.listen(0)
        filler.connect(relay.server_address)

        def come_back_after_three(backoff, error):
            failures.append(str(error))
            if len(failures) == 3:
                relay.socket.listen(5)
                relay.__enter__()
            return pause_after(backoff, error)

        monkeypatch.setattr("tilemul._http.transport._CONNECT_SECONDS", 0.1)
        monkeypatch.setattr(Backoff, "pause_after", come_back_after_three)
        assert_array_equal(job.result(), a @ a)
    assert ["takes no connection" in text for text in failures[:3]] == [True] * 3


@pytest.mark.parametrize(
    "faults",
    [
        [Fault("/events", answer=refusal(tilemul.UnavailableError, **{"Retry-After": "100"}))],
        [Fault("/result", answer=refusal(tilemul.BusyError, **{"Retry-After": "100"}))],
        [Fault("/events", stall=True), Fault("/jobs/", answer=(503, {"Retry-After": "100"}, b""))],
        [Fault("/events", stall=True), Fault("/jobs/", stall=True)],
    ],
)
def test_nothing_holds_a_wait_past_its_timeout(relayed, relay, tm, whole_numbers, faults, monkeypatch):
    monkeypatch.setattr("tilemul._sdk.remote_jobs._LAST_LOOK_SECONDS", 0.2)
    a = whole_numbers(3, 3)
    job = relayed.submit(a, a)
    tm.job(job.id).result()
    relay.faults += faults
    with pytest.raises(tilemul.WaitTimeoutError):  # to wait the fault out would give the result instead
        job.result(timeout=0.2)
    relay.faults.clear()
    assert_array_equal(job.result(), a @ a)
