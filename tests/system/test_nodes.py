"""Three nodes that share no disk, coming and going while jobs run."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.clusters import SMALL_CACHE, Faults, running_cluster, spread_product
from tests.hosts import can_isolate, family, is_gone, named
from tests.library.selections import assert_selects, candidates
from tests.servers import PATIENCE_SECONDS, clean_environment, wait_until

needs_hosts = pytest.mark.skipif(not can_isolate(), reason="needs the right to make network namespaces")


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    faults = Faults(tmp_path_factory.mktemp("faults"))
    with running_cluster(3, *SMALL_CACHE, env=faults.environment) as nodes:
        x, stored, product = spread_product(nodes.tm)
        yield SimpleNamespace(nodes=nodes, tm=nodes.tm, faults=faults, x=x, stored=stored, product=product)


@pytest.fixture
def site(running_site):
    """All three nodes, each with its share of the operand."""
    for number in {1, 2} - running_site.nodes.workers.keys():
        running_site.nodes.start_worker(number)
    running_site.nodes.wait_for_nodes(3)
    running_site.tm.clear_cache()
    assert gives_the_same_bits(running_site)
    return running_site


def submit(site):
    return site.tm.submit(site.x, site.stored, placement="workers")


def gives_the_same_bits(site, job=None):
    return (job or submit(site)).result(PATIENCE_SECONDS).tobytes() == site.product.tobytes()


def submit_and_wait_for_a_tile_on(site, number):
    job = submit(site)
    wait_until(lambda: site.faults.arrived() & set(site.nodes.pids(number)))
    return job


@needs_hosts
def test_a_collection_too_big_for_one_cache_spreads_and_a_write_packs_nothing(site):
    rows = np.random.default_rng(6).standard_normal((30_001, 512), np.float32)
    docs = site.tm.create_collection("spread", 512)
    for start in range(0, 30_000, 10_000):
        ids = range(start, start + 10_000)
        docs.upsert(ids, rows[start : start + 10_000], [{"odd": id % 2} for id in ids])
    docs.search(rows[0])
    cache = site.tm.cache()
    docs.upsert([30_000], rows[-1:], [{"odd": 0}])
    found = docs.search(rows[[2, 15_001, -1]], where={"odd": 0})
    assert site.tm.cache().misses == cache.misses
    scores, best = tilemul.topk(rows[[2, 15_001, -1]], rows[::2].T, 10, metric="cosine")
    assert [hits.ids for hits in found] == (2 * best).tolist()
    assert b"".join(hits.scores.tobytes() for hits in found) == scores.tobytes()
    docs.drop()


@needs_hosts
def test_an_operand_too_big_for_one_cache_stays_warm_across_nodes(site):
    cache, sent = site.tm.cache(), sum(host.sent_bytes() for host in site.nodes.hosts)
    assert cache.bytes > 2 * (64 << 20)
    assert gives_the_same_bits(site)
    assert site.tm.cache().misses == cache.misses
    assert sum(host.sent_bytes() for host in site.nodes.hosts) - sent < 0.05 * cache.bytes


def test_selections_join_across_nodes(site):
    exclude = scipy.sparse.random_array(site.product.shape, density=0.2, rng=0).tocsr()
    masks = {"allow": np.arange(exclude.shape[1]) % 3 > 0, "exclude": exclude}
    for metric, wanted in [("dot", {"top_k": 5}), ("cosine", {"threshold": 0.02})]:
        scores = site.tm.matmul(site.x, site.stored, metric=metric, placement="workers")
        options = masks | wanted | {"metric": metric}
        job = site.tm.submit(site.x, site.stored, placement="workers", **options)
        assert_selects(job.result(PATIENCE_SECONDS), scores, scores, candidates(scores, options), options)
        assert (
            len({event["args"]["lane"] for event in job.trace()["traceEvents"] if event["name"] == "tile"})
            >= 3
        )


@needs_hosts
def test_a_node_listens_on_its_hundred_ports_only(site):
    for root in (site.nodes.server.process, site.nodes.workers[1]):
        ports = {
            int(row.split()[1].rpartition(":")[2], 16)
            for table in ("tcp", "tcp6")
            for row in Path(f"/proc/{root.pid}/net/{table}").read_text().splitlines()[1:]
            if row.split()[3] == "0A"
        }
        assert ports
        assert ports - {site.nodes.http_port} <= set(range(site.nodes.ray_port, site.nodes.ray_port + 100))


def test_a_node_dies_under_a_job_with_its_shards(site):
    with site.faults.gate():
        job = submit_and_wait_for_a_tile_on(site, 1)
        site.nodes.kill_node(1)
    assert gives_the_same_bits(site, job)
    site.nodes.wait_for_nodes(2)
    assert gives_the_same_bits(site)


def test_a_node_leaves_on_sigterm_and_the_others_do_without_its_shards(site):
    worker, cached_bytes = site.nodes.workers.pop(2), site.tm.cache().bytes
    processes = family(worker)
    worker.terminate()
    assert worker.wait(PATIENCE_SECONDS) == 0
    assert all(map(is_gone, processes))
    assert gives_the_same_bits(site)
    assert site.tm.cache().bytes < cached_bytes


def test_a_node_whose_raylet_dies_joins_again_while_jobs_run(site):
    before = site.nodes.node_ids()
    named(site.nodes.workers[1], "raylet").kill()

    def new_node_took_a_tile():
        assert gives_the_same_bits(site)
        new = {worker.pid for worker in site.tm.cluster().workers if worker.node not in before}
        return new & site.faults.arrived()

    wait_until(new_node_took_a_tile, PATIENCE_SECONDS)


@needs_hosts
def test_a_node_cut_off_under_a_job_is_given_up_and_returns(site):
    with site.faults.gate():
        job = submit_and_wait_for_a_tile_on(site, 2)
        site.nodes.hosts[2].set_link(up=False)
    try:
        assert gives_the_same_bits(site, job)
    finally:
        site.nodes.hosts[2].set_link(up=True)
    site.nodes.wait_for_nodes(3)


def test_when_the_head_dies_the_service_exits_and_a_restart_finishes_the_job(site):
    with site.faults.gate():
        job = submit_and_wait_for_a_tile_on(site, 1)
        named(site.nodes.server.process, "gcs_server").kill()
        assert site.nodes.server.process.wait(PATIENCE_SECONDS) != 0
    assert site.nodes.token not in site.nodes.server.log.read_text() + site.nodes.log(1).read_text()
    site.nodes.start_service()
    assert gives_the_same_bits(site, job)
    site.nodes.wait_for_nodes(3)


@pytest.mark.parametrize(("token", "text"), [("", "needs RAY_AUTH_TOKEN"), ("mistaken-token", "refused")])
def test_a_worker_without_the_token_is_told_so(running_site, token, text):
    nodes = running_site.nodes
    with nodes.hosts[1].entered():
        worker = subprocess.run(
            [sys.executable, "-m", "tilemul_service", "worker", "--ray-address", nodes.ray_address],
            env=clean_environment({"RAY_AUTH_TOKEN": token}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
    assert worker.returncode != 0
    assert text in worker.stderr.splitlines()[-1]
    assert "mistaken-token" not in worker.stderr
