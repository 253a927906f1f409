"""Products from S3 to S3 on three nodes, which read and write for themselves, with faults half way."""

import contextlib
import os
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import tilemul
from tests.clusters import SMALL_CACHE, Deployment
from tests.hosts import network
from tests.object_store import needs_s3, running_s3
from tests.servers import PATIENCE_SECONDS, wait_until

pytestmark = needs_s3

X = np.random.default_rng(0).standard_normal((6000, 256), np.float32)
W = np.random.default_rng(1).standard_normal((256, 256), np.float32)


@pytest.fixture(scope="module")
def running_nodes():
    flags = ("--storage-root", "s3://data/root", "--memory-bytes", "16MiB")
    with (
        network(4) as (*hosts, store),
        running_s3(store.ip, store.entered) as variables,
        hosts[0].entered(),
        tempfile.TemporaryDirectory() as folder,
    ):
        nodes = Deployment(
            hosts, Path(folder), (*SMALL_CACHE, "--hung-worker-seconds", 600), flags, variables
        )
        with contextlib.closing(nodes):
            nodes.start_service()
            yield nodes


@pytest.fixture
def nodes(running_nodes):
    for number in {1, 2} - running_nodes.workers.keys():
        running_nodes.start_worker(number)
    running_nodes.wait_for_nodes(3)
    return running_nodes


def holds(tm, location, values):
    return tm.put(location).download().tobytes() == values.tobytes()


def stored(tm, name, values):
    """The location of a copy."""
    return tm.matmul(
        values, np.eye(values.shape[1], dtype=np.float32), out=f"s3://data/root/{name}", overwrite=True
    )


def half_done(nodes, *arguments, **options):
    """A job that has finished some tiles, and waits for the worker of node 2, which is stopped."""
    os.kill(pid := nodes.pids(2)[0], signal.SIGSTOP)
    job = nodes.tm.submit(*arguments, **options)
    wait_until(lambda: job.refresh().progress > 0 or job.error, PATIENCE_SECONDS)
    assert job.state == "running", job.error
    return job, pid


def test_every_node_takes_part_and_the_bits_are_those_in_memory(nodes):
    tm, tall = nodes.tm, np.random.default_rng(2).standard_normal((4 * 65_536 + 9, 6), np.float32)
    x = stored(tm, "x", X)
    job = tm.submit(x, stored(tm, "w", W), out="s3://data/root/y")
    assert holds(tm, job.result(PATIENCE_SECONDS), tilemul.matmul(X, W))
    lanes = {event["args"]["lane"] for event in job.trace()["traceEvents"] if event["name"] == "tile"}
    assert len(lanes) == 3
    np.testing.assert_array_equal(tm.topk(W, x, 4, transpose_b=True), tilemul.topk(W, X.T, 4))
    t = stored(tm, "tall", tall)
    assert tm.explain(t, t, transpose_a=True).depth_splits == 5
    assert holds(
        tm, tm.matmul(t, t, transpose_a=True, out="s3://data/root/gram"), tilemul.matmul(tall.T, tall)
    )
    with pytest.raises(tilemul.ForbiddenError):
        tm.put("s3://data/root-alike/x")
    logs = nodes.server.log.read_text() + nodes.log(1).read_text()
    assert not any(value in logs for name, value in nodes.env.items() if name.startswith("AWS_"))


def test_a_cancelled_overwrite_leaves_the_old_result(nodes):
    tm = nodes.tm
    x, y = stored(tm, "x", X), stored(tm, "old", W)
    job, pid = half_done(nodes, x, W, out=y, overwrite=True)
    assert holds(tm, y, W)
    threading.Timer(1, os.kill, (pid, signal.SIGKILL)).start()  # a cancel waits for whatever may still write
    assert job.cancel().state == "cancelled"
    assert holds(tm, y, W)


@pytest.mark.parametrize("victim", ["worker", "node", "service"])
def test_a_job_survives_a_death_half_way(nodes, victim):
    tm = nodes.tm
    job, pid = half_done(nodes, stored(tm, "x", X), W, out=f"s3://data/root/after-{victim}")
    with pytest.raises(tilemul.NotFoundError):
        tm.put(f"s3://data/root/after-{victim}")
    if victim == "worker":
        os.kill(pid, signal.SIGKILL)
    elif victim == "node":
        nodes.kill_node(2)
    else:
        nodes.server.process.kill()
        nodes.kill_node(2)
        nodes.start_service()
    assert holds(tm, job.result(PATIENCE_SECONDS), tilemul.matmul(X, W))
    streamed = job.refresh()._record.streamed
    assert streamed.tiles_done == streamed.tiles
    assert (streamed.written_bytes < X.nbytes) == (victim == "service")


@pytest.mark.parametrize("case", ["search", "gram"])
def test_a_job_without_out_goes_on_after_a_restart(nodes, case):
    tm, tall = nodes.tm, np.random.default_rng(2).standard_normal((6 * 65_536, 8), np.float32)
    x = stored(tm, "tall", tall)
    arguments, options, wanted = {
        "search": ((W[:, :8], x), {"transpose_b": True, "top_k": 3}, tilemul.topk(W[:, :8], tall.T, 3)),
        "gram": ((x, x), {"transpose_a": True}, tilemul.matmul(tall.T, tall)),
    }[case]
    job, _ = half_done(nodes, *arguments, **options)
    nodes.server.process.kill()
    nodes.kill_node(2)
    nodes.start_service()
    np.testing.assert_array_equal(job.result(PATIENCE_SECONDS), wanted)
    assert 0 < job.refresh()._record.streamed.read_bytes < tall.nbytes
