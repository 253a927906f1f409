"""A real server and Ray, whose GPU worker has the emulated GPU."""

import os
import signal
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect

import tilemul
from tests.clusters import running_cluster
from tests.gpu import emulator
from tests.gpu.device import emulated
from tests.gpu.products import normal, outcome
from tests.servers import clean_environment, running_server, wait_until
from tests.system.test_dashboard import browser, page  # noqa: F401

pytestmark = emulated
SMALL = ("--workers", 1, "--threads", 1)


def environment(**more):
    """Ray does not start under the sanitizers."""
    path = os.pathsep.join(filter(None, [str(emulator.HERE / "site"), os.getenv("PYTHONPATH")]))
    return emulator.variables() | {"PYTHONPATH": path, "LD_PRELOAD": "", **more}


@pytest.fixture(scope="module")
def fault(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu") / "fault"


@pytest.fixture(scope="module")
def server(fault):
    flags = "--gpus", 2, "--gpu-cache-bytes", "5MiB"  # a second one is refused
    with running_server(*SMALL, *flags, env=environment(EMULATED_FAULT=str(fault))) as running:
        yield running


@pytest.fixture(scope="module")
def tm(server):
    with tilemul.Client(server.url) as client:
        yield client


def count(tm, name):
    lines = httpx.get(f"{tm.url}/metrics", trust_env=False).text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"tilemul_{name}_total"))


def gpu_workers(tm):
    return [worker for worker in tm.cluster().workers if worker.device != "cpu"]


def assert_gpu_computes(tm, a, b, **options):
    before = count(tm, "gpu_products")
    found = outcome(tm.matmul, a, tm.put(b), kernel="cuda", **options)
    assert (found, count(tm, "gpu_products")) == (outcome(tilemul.matmul, a, b, **options), before + 1)


def test_a_worker_keeps_shards_on_its_gpu_and_gives_the_cpus_bits(tm):
    [worker], [refusal] = gpu_workers(tm), tm.cluster().unused_gpus
    assert (worker.device, worker.kernels) == ("GPU 0: Emulated GPU", ["cuda"])
    assert (refusal.startswith("GPU 1 of node"), refusal.endswith("lists only 1")) == (True, True)
    for rows in (1, 20):
        assert_gpu_computes(tm, normal(rows, 40), normal(40, 1100), top_k=2)
    assert (tm.cache().misses, tm.cache().hits) == (1, 1)
    for columns in (1024, 1025, 1026, 3000):  # the third evicts the first, and the last streams
        assert_gpu_computes(tm, normal(1, 512), normal(512, columns))
    assert tm.cache().evictions == 2


def test_status_names_the_device(tm):
    command = [sys.executable, "-m", "tilemul_service", "status", "--url", tm.url]
    text = subprocess.check_output(command, env=clean_environment(), text=True)
    for words in ("cuda", "GPU 0: Emulated GPU", "GPU 1 of node", "is not used"):
        assert words in text


def test_so_does_the_dashboard(tm, page):  # noqa: F811
    page.goto(tm.url)
    expect(page.locator("#workers")).to_contain_text("GPU 0: Emulated GPU")
    expect(page.locator("#workers")).to_contain_text("is not used: the NVIDIA driver lists only 1")
    expect(page.locator("#worker-count")).to_contain_text("1 thread and 1 GPU on 1 node")


def test_a_collection_is_searched_on_the_gpu_once_that_is_quicker(tm):
    rows, queries, before = normal(9000, 64), normal(400, 64), count(tm, "gpu_products")
    collection = tm.create_collection("rows", dim=64, metric="dot")
    collection.upsert(list(map(str, range(9000))), rows)
    found, (scores, indices) = collection.search(queries, k=2), tilemul.topk(queries, rows.T, 2)
    assert [list(map(int, hits.ids)) for hits in found] == indices.tolist()
    assert [list(hits.scores) for hits in found] == scores.tolist()
    assert count(tm, "gpu_products") > before


def test_a_killed_worker_is_replaced_and_its_shards_are_packed_again(tm):
    assert_gpu_computes(tm, normal(2, 30), normal(30, 70))
    [worker] = gpu_workers(tm)
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: [x for x in gpu_workers(tm) if x.pid != worker.pid])
    assert_gpu_computes(tm, normal(2, 30), normal(30, 70))


@pytest.mark.parametrize("how", ["fault", "death"])
def test_the_cpu_takes_over_a_product_whose_gpu_fails(fault, how):
    with (
        running_server(*SMALL, "--gpus", 1, env=environment(EMULATED_FAULT=str(fault))) as server,
        tilemul.Client(server.url) as tm,
    ):
        a, b, [worker] = normal(2, 30), normal(30, 70), gpu_workers(tm)
        if how == "fault":
            fault.touch()
        else:
            os.kill(worker.pid, signal.SIGSTOP)
        job = tm.submit(a, b, kernel="cuda")
        if how == "death":
            wait_until(lambda: tm.job(job.id).state == "running")
            os.kill(worker.pid, signal.SIGKILL)
        assert outcome(job.result) == outcome(tilemul.matmul, a, b)
        fault.unlink(missing_ok=True)
        assert count(tm, "gpu_fallbacks") == 1
        wait_until(lambda: [x for x in gpu_workers(tm) if x.pid != worker.pid])


def test_a_worker_node_adds_its_gpu():
    with running_cluster(2, *SMALL, "--gpus", 1, service_flags=("--gpus", 0), env=environment()) as cluster:
        [worker] = wait_until(lambda: gpu_workers(cluster.tm))
        assert worker.pid in cluster.pids(1)
        assert_gpu_computes(cluster.tm, normal(2, 300), normal(300, 1100), top_k=2)
