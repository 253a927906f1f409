import asyncio
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilemul
from tests import wire
from tests.client.relay import Fault
from tests.servers import wait_until
from tests.slow_product import SLOW_OPTIONS, slow_operand

AT_ONCE = {"Prefer": "respond-async, wait=0"}


def test_a_job_from_start_to_end(relayed, whole_numbers, tmp_path):
    a, b = whole_numbers(30, 20), whole_numbers(20, 10)
    job = relayed.submit(a, b, placement="workers")
    assert_array_equal(job.result(), a @ b, strict=True)
    assert (job.state, job.progress, job.error) == ("succeeded", 1, None)
    assert_array_equal(np.load(relayed.job(job.id).result(out=tmp_path / "c.npy")), a @ b)
    assert relayed.jobs()[0].id == job.id
    assert job.trace()["traceEvents"]
    assert job.cancel().state == "succeeded"


def test_a_job_gives_what_matmul_would(tm, whole_numbers):
    a = whole_numbers(4, 4)
    assert_array_equal(tm.submit(a, a, store_as="sdk-job").result().download(), a @ a)
    assert_array_equal(tm.submit(a, a, top_k=1).result()[0][:, 0], (a @ a).max(axis=1))


def test_a_failed_job_raises_its_error(relayed):
    job = relayed.submit([[2**62]], [[4]])
    with pytest.raises(tilemul.ResultOverflowError):
        job.result()
    assert job.state == "failed"
    assert job.error.status == 422


def test_a_timeout_leaves_the_job_running_and_cancel_ends_it(connect, server):
    tm = connect(server.url)
    x = slow_operand(tm)
    job = tm.submit(x, x, **SLOW_OPTIONS)
    try:
        for timeout in (0, 0.2):
            with pytest.raises(TimeoutError, match="still"):
                job.result(timeout=timeout)
        assert job.refresh().state in ("queued", "running")
    finally:
        job.cancel()
    with pytest.raises(tilemul.JobCancelledError):
        job.result()


def test_a_key_names_one_job(tm, whole_numbers):
    a = whole_numbers(2, 2)
    assert tm.submit(a, a, idempotency_key="sdk-key").id == tm.submit(a, a, idempotency_key="sdk-key").id
    with pytest.raises(tilemul.InvalidRequestError):
        tm.submit(a, a + 1, idempotency_key="sdk-key")


def test_a_long_product_becomes_a_job_unseen_and_leaves_no_result_behind(relayed, relay, whole_numbers):
    a = whole_numbers(400, 400)
    relay.faults.append(Fault("/v1/matmul", headers=AT_ONCE))
    assert_array_equal(relayed.matmul(a, a, placement="workers"), a @ a)
    job_id = relay.seen[-1].target.split("/")[3]
    with pytest.raises(tilemul.ExpiredError):
        relayed.job(job_id).result()


def test_progress_bars_cover_every_stage(tm, relay, whole_numbers, capsys):
    a = whole_numbers(600, 600)
    relay.faults.append(Fault("/v1/matmul", headers=AT_ONCE))
    with tilemul.Client(relay.url) as client:
        assert_array_equal(client.matmul(a, a, progress=True), a @ a)
    bars = {line.split()[0]: line for line in capsys.readouterr().err.splitlines()}
    assert list(bars) == ["upload", "multiply", "download"]
    assert all("100%" in line for line in bars.values())


@pytest.mark.parametrize("call", ["tm.matmul(x, x, **options)", "tm.submit(x, x, **options).result()"])
def test_ctrl_c_cancels_the_job(tm, relay, call):
    known = {job.id for job in tm.jobs()}
    relay.faults.append(Fault("/v1/matmul", headers=AT_ONCE))
    script = (
        "import signal, tilemul; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"tm, x, options = tilemul.Client({relay.url!r}), {slow_operand(tm).id!r}, {SLOW_OPTIONS}; {call}"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as caller:
        try:
            wait_until(lambda: any(seen.target.endswith("/events") for seen in relay.seen))
        finally:
            caller.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in caller.communicate()[1]
    [job] = [job for job in tm.jobs() if job.id not in known]
    wait_until(lambda: job.refresh().state == "cancelled")


class StillLoop(asyncio.SelectorEventLoop):
    """An event loop whose time passes only when a test sets `now`."""

    now = 0.0

    def time(self):
        return self.now


def test_cancelling_a_task_cancels_its_product_which_outlasted_the_timeout(tm, relay):
    known, x = {job.id for job in tm.jobs()}, slow_operand(tm)
    relay.faults += [Fault("/v1/matmul", headers=AT_ONCE), Fault("/events", stall=True)]

    def streams():
        return sum(seen.target.endswith("/events") for seen in relay.seen)

    async def give_up():
        loop = asyncio.get_running_loop()
        async with tilemul.AsyncClient(relay.url, timeout=1.5) as client:
            waiting = asyncio.create_task(asyncio.wait_for(client.matmul(x, x, **SLOW_OPTIONS), 2.5))
            await asyncio.to_thread(wait_until, lambda: streams() == 1)
            loop.now = 2  # past the client's timeout, so it asks again
            await asyncio.to_thread(wait_until, lambda: streams() == 2)
            assert not waiting.done()
            loop.now = 3
            await waiting

    with asyncio.Runner(loop_factory=StillLoop) as runner, pytest.raises(TimeoutError):
        runner.run(give_up())
    [job] = [job for job in tm.jobs() if job.id not in known]
    wait_until(lambda: job.refresh().state == "cancelled")


def test_every_route_of_a_job_takes_its_short_id(tm, server):
    x = slow_operand(tm)
    job = tm.submit(x, x, **SLOW_OPTIONS)
    path = f"/v1/jobs/{job.id[:8]}"
    with wire.connect(server) as http:
        try:
            assert tm.job(job.id[:8]).id == job.id
            assert http.get(path[:-1]).status_code == 404
            assert job.id in http.get(f"{path}/trace").text
            assert http.delete(path).json()["state"] == "cancelled"
            assert job.id in http.get(f"{path}/events").text
            wire.problem(http.get(f"{path}/result"), 409, "job-cancelled")
        finally:
            job.cancel()
