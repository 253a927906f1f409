"""A proxy answers 200 with something of its own. Every call says so, and no file is touched."""

import gzip
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilemul
from tests.client.relay import Fault
from tests.wire import connect, npy, submit

EYE = np.eye(2, dtype=np.float32)
ANSWERS = {
    "a login page": ({"Content-Type": "text/html"}, b"<!doctype html><title>Sign in</title>"),
    "a page under our type": ({"Content-Type": "application/x-npy"}, b"<!doctype html><title>Hi</title>"),
    "gzip": ({"Content-Type": "application/x-npy", "Content-Encoding": "gzip"}, gzip.compress(npy(EYE))),
    "gzipped events": ({"Content-Type": "text/event-stream", "Content-Encoding": "gzip"}, gzip.compress(b"")),
    "other JSON": ({"Content-Type": "application/json"}, b'{"status":"ok"}'),
    "half an array": ({"Content-Type": "application/x-npy"}, npy(EYE)[:-4]),
    "nothing": ({}, b""),
}


@pytest.mark.parametrize("answer", ANSWERS)
def test_every_call_refuses_it(relayed, relay, tmp_path, answer):
    w, fresh, job = relayed.put(EYE, "sdk-eye"), relayed.submit(EYE, EYE), relayed.submit(EYE, EYE)
    job.result()
    calls = [
        *(getattr(relayed, name) for name in ("cache", "clear_cache", "cluster", "jobs", "matrices")),
        *(job.refresh, job.cancel, job.trace, job.result, fresh.result, w.download, w.delete),
        lambda: relayed.put(EYE),
        lambda: relayed.matrix("sdk-eye"),
        lambda: relayed.delete("sdk-eye"),
        lambda: relayed.matmul(EYE, w),
        lambda: relayed.matmul(EYE, w, store_as="sdk-never"),
        lambda: relayed.topk(EYE, w, 1),
        lambda: relayed.submit(EYE, w),
        lambda: relayed.explain(EYE, w),
        lambda: relayed.pack(EYE, (1, 1)),
    ]
    kept = [tmp_path / f"kept{suffix}" for suffix in (".npy", ".safetensors", ".json", "")]
    for path in kept:
        path.write_text("as it was")
    for out in (*kept, tmp_path / "new.npy"):
        calls += [
            lambda out=out: relayed.matmul(EYE, w, out=out),
            lambda out=out: job.result(out=out),
            lambda out=out: w.download(out),
        ]
    for call in calls:
        relay.faults.append(Fault("", answer=(200, *ANSWERS[answer])))
        with pytest.raises(tilemul.Error, match="answered with status 200; a proxy"):
            call()
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(kept, "as it was")


def test_the_client_asks_for_no_compression(relayed, relay):
    relayed.cache()
    assert relay.seen[0].headers["Accept-Encoding"] == "identity"


def test_our_own_replies_pass_in_every_form(tm, tmp_path):
    best = json.loads(tm.matmul(EYE, EYE, top_k=1, out=tmp_path / "best.json").read_text())
    assert best["indices"]["data"] == [[0], [1]]
    assert json.loads(tm.matmul(EYE[0], EYE[0], out=tmp_path / "one.json").read_text())["data"] == 1
    assert_array_equal(np.load(tm.matmul(EYE, EYE, out=tmp_path / "plain")), EYE)
    assert b"indices" in tm.matmul(EYE, EYE, top_k=1, out=tmp_path / "best").read_bytes()


def test_a_job_that_was_submitted_as_json_gives_an_array(tm, server):
    with connect(server) as http:
        location = submit(http, json={"a": [[1, 2]], "b": [[3], [4]]})
    assert tm.job(location.rpartition("/")[2]).result().tolist() == [[11]]
