"""Broken connections, busy servers, proxies and TLS."""

import email.utils
import json
import shutil
import socket
import ssl
import subprocess
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilemul
from tests.client.relay import Fault, Relay
from tilemul._http.endpoint import find_endpoint
from tilemul._http.problems import reply_error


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


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_is_verified(connect, server, whole_numbers, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    relay = Relay(server.url)
    relay.socket = context.wrap_socket(relay.socket, server_side=True)
    with relay:
        url, a = relay.url.replace("http", "https"), whole_numbers(600, 600)
        with pytest.raises(tilemul.ConnectionFailedError, match="certificate"):
            connect(url, retries=0).cache()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        tm = connect(url)
        assert_array_equal(tm.matmul(a, a), a @ a)
        assert_array_equal(tm.matmul(a[0], a[1]), a[0] @ a[1])
