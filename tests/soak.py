"""Mixed load on three nodes, while workers, nodes and the service are killed.

    python -m tests.soak --seconds 600

It fails on a wrong result, on anything acknowledged and then lost, and on memory that grows. The operands are
small whole numbers, so every product is exact in any type and order, and NumPy has the only right bits.
"""

import argparse
import collections
import contextlib
import itertools
import random
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import scipy.sparse

import tilemul
from tests.clusters import running_cluster
from tests.servers import PATIENCE_SECONDS

_MIB = 1 << 20
_NODE_FLAGS = ("--workers", 1, "--threads", 1, "--cache-bytes", "64MiB", "--object-store-bytes", "512MiB")
_SERVICE_FLAGS = ("--hung-worker-seconds", 4, "--log-level", "warning")
_CLIENTS = 3
_NAMES_KEPT = 40
_CALM_SECONDS = 6
_GROWTH_ALLOWED_BYTES = 96 * _MIB
# The service may refuse or fail a product while it has lost much, but must say so in one of these ways.
_HONEST = (tilemul.ConnectionFailedError, tilemul.UnavailableError, tilemul.BusyError)


def _whole(generator, shape, dtype=np.float32):
    return generator.integers(-4, 5, shape, np.int8).astype(dtype)


def _check(result, expected):
    assert result.dtype == expected.dtype, f"a result of {result.dtype}, not {expected.dtype}"
    assert np.array_equal(result, expected), "a wrong result"


class Tenant:
    """One client's rows in the collection that all share, and what the service has acknowledged of them."""

    DIM, ROWS = 512, 10_000  # Three tenants' rows are more than one node's cache holds.

    def __init__(self, docs, name, generator):
        self._docs, self._where = docs, {"tenant": name}
        self._ids = np.array([f"{name}-{row}" for row in range(self.ROWS)])
        self._vectors = np.zeros((self.ROWS, self.DIM), np.float32)
        self._written = np.zeros(self.ROWS, int)  # each row's place in the order of writing; 0 once deleted
        self._unsure = np.arange(self.ROWS), _whole(generator, self._vectors.shape)
        self._finish_write()

    def _finish_write(self):
        """A write whose reply was lost may or may not have happened, so it is sent until one comes."""
        if self._unsure is None:
            return
        rows, vectors = self._unsure
        if vectors is None:
            self._docs.delete(self._ids[rows])
            self._written[rows] = 0
        else:
            self._docs.upsert(self._ids[rows], vectors, [self._where] * len(rows))
            self._vectors[rows], self._written[rows] = vectors, self._written.max() + 1 + np.arange(len(rows))
        self._unsure = None

    def _live(self):
        self._finish_write()
        return np.argsort(self._written)[np.count_nonzero(self._written == 0) :]

    def write(self, generator):
        self._finish_write()
        rows = generator.choice(self.ROWS, generator.choice([1, 1, 100, 1500]), replace=False)
        self._unsure = rows, _whole(generator, (len(rows), self.DIM)) if generator.random() < 0.7 else None
        self._finish_write()

    def search(self, generator):
        live, query = self._live(), _whole(generator, self.DIM)
        scores = self._vectors[live] @ query
        best, hits = np.argsort(-scores, kind="stable")[:5], self._docs.search(query, 5, where=self._where)
        assert hits.ids == self._ids[live[best]].tolist(), "a wrong search"
        _check(hits.scores, scores[best])

    def audit(self):
        live, batches = self._live(), list(self._docs.rows(self._where))
        assert [id for batch in batches for id in batch.ids] == self._ids[live].tolist(), "wrong rows"
        _check(np.concatenate([batch.vectors for batch in batches]), self._vectors[live])


class Load:
    """What the clients do, and the ledger of what the service has acknowledged."""

    def __init__(self, tm, generator):
        self.tm = tm
        self.stored = {
            "wide": _whole(generator, (1024, 28 * 1024)),  # More than one node's cache holds.
            "square": _whole(generator, (1024, 1024)),
            "bytes": _whole(generator, (1024, 2048), np.int8),
            "graph": scipy.sparse.csr_array(
                _whole(generator, (2048, 1024)) * (generator.random((2048, 1024)) < 0.02)
            ),
        }
        for name, matrix in self.stored.items():
            tm.put(matrix, name=name)
        docs = tm.create_collection("docs", Tenant.DIM, metric="dot")
        self.tenants = [Tenant(docs, f"t{number}", generator) for number in range(_CLIENTS)]
        self.names, self.jobs = collections.deque(), {}
        self.counts = collections.Counter()
        self._numbers = itertools.count()

    def run(self, generator, tenant, stop):
        kinds = [self.skinny, self.merged, self.integers, self.sparse, self.top_k, self.job, self.store]
        kinds += [tenant.write, tenant.search] * 2
        while not stop.is_set():
            kind = kinds[generator.integers(len(kinds))]
            try:
                kind(generator)
                self.counts[kind.__name__] += 1
            except _HONEST as error:
                self.counts[type(error).__name__] += 1
                stop.wait(0.5)

    def skinny(self, generator):
        x = _whole(generator, (generator.integers(1, 17), 1024))
        _check(self.tm.matmul(x, "wide", placement="workers"), x @ self.stored["wide"])

    def merged(self, generator):
        x = _whole(generator, (1, 1024))
        _check(self.tm.matmul(x, "square"), x @ self.stored["square"])

    def integers(self, generator):
        x = _whole(generator, (8, 1024), np.int8)
        expected = x.astype(np.float32) @ self.stored["bytes"]
        _check(self.tm.matmul(x, "bytes", placement="workers"), expected.astype(np.int32))

    def sparse(self, generator):
        x = _whole(generator, (1024, 32))
        _check(self.tm.matmul("graph", x, placement="workers"), self.stored["graph"] @ x)

    def top_k(self, generator):
        x = _whole(generator, (4, 1024))
        expected = np.argsort(-(x @ self.stored["wide"]), axis=1, kind="stable")[:, :5]
        assert np.array_equal(self.tm.topk(x, "wide", 5, placement="workers")[1], expected), "a wrong top-k"

    def job(self, generator):
        seed = generator.integers(1 << 62)
        job = self.tm.submit(self._job_operand(seed), "square", placement="workers")
        self.jobs[job.id] = seed
        self._check_job(job.id)

    def store(self, generator):
        name, seed = f"m{next(self._numbers)}", generator.integers(1 << 62)
        self.tm.put(self._named_matrix(seed), name=name)
        self.names.append((name, seed))
        x = _whole(generator, (4, 256))
        _check(self.tm.matmul(x, name, placement="workers", cache_b="always"), x @ self._named_matrix(seed))
        if len(self.names) > _NAMES_KEPT:
            name, seed = self.names.popleft()
            _check(self.tm.matrix(name).download(), self._named_matrix(seed))
            with contextlib.suppress(
                tilemul.NotFoundError
            ):  # The SDK may repeat a delete whose reply was lost.
                self.tm.delete(name)

    def audit(self):
        for tenant in self.tenants:
            tenant.audit()
        for name, seed in self.names:
            _check(self.tm.matrix(name).download(), self._named_matrix(seed))
        for job_id in self.jobs:
            self._check_job(job_id)

    def _check_job(self, job_id):
        expected = self._job_operand(self.jobs[job_id]) @ self.stored["square"]
        _check(self.tm.job(job_id).result(PATIENCE_SECONDS), expected)

    @staticmethod
    def _job_operand(seed):
        return _whole(np.random.default_rng(seed), (64, 1024))

    @staticmethod
    def _named_matrix(seed):
        return _whole(np.random.default_rng(seed), (256, 512))


def _signal_worker(nodes, dice, number):
    if workers := nodes.tm.cluster().workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(dice.choice(workers).pid).send_signal(number)


def kill_worker(nodes, dice):
    _signal_worker(nodes, dice, signal.SIGKILL)


def hang_worker(nodes, dice):
    _signal_worker(nodes, dice, signal.SIGSTOP)


def kill_node(nodes, dice):
    number = dice.choice([1, 2])
    nodes.kill_node(number)
    nodes.start_worker(number)


def kill_service(nodes, dice):
    nodes.server.process.kill()
    nodes.start_service()


def _anonymous_bytes(processes):
    """Each node's store has a fixed size and mapped files come and go, so only this part can leak."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _strike(nodes, dice, faults, seconds, clients):
    """Gives the memory of all processes, taken before each fault, when the cluster is whole again."""
    deadline, samples = time.monotonic() + seconds, []
    for fault in itertools.cycle(faults):
        time.sleep(_CALM_SECONDS)
        nodes.wait_for_nodes(3)
        samples.append(_anonymous_bytes(nodes.processes()))
        if time.monotonic() > deadline or any(client.done() for client in clients):
            break
        print(f"{samples[-1] // _MIB:6} MiB, then {fault.__name__}", flush=True)
        fault(nodes, dice)
    return samples


def soak(seconds, seed):
    dice, stop = random.Random(seed), threading.Event()
    first, *others = np.random.default_rng(seed).spawn(1 + _CLIENTS)
    with running_cluster(3, *_NODE_FLAGS, service_flags=_SERVICE_FLAGS) as nodes:
        load = Load(nodes.tm, first)
        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(load.run, *own, stop) for own in zip(others, load.tenants, strict=True)]
            try:
                _strike(
                    nodes, dice, [kill_service, kill_worker, kill_node, hang_worker], seconds * 0.4, clients
                )
                # A restart would hide a leak, so the service lives through all the rest.
                samples = _strike(nodes, dice, [kill_node, kill_worker, hang_worker], seconds * 0.6, clients)
            finally:
                stop.set()
        for client in clients:
            client.result()
        kill_service(nodes, dice)
        load.audit()

    print(", ".join(f"{count} {kind}" for kind, count in sorted(load.counts.items())))
    print(f"no wrong result; {len(load.jobs)} jobs, {len(load.names)} names and the collection survived")
    settled = samples[len(samples) // 3 :]
    middle = (len(settled) + 1) // 2
    growth = statistics.median(settled[-middle:]) - statistics.median(settled[:middle])
    print(f"memory grew by {growth / _MIB:.0f} MiB once settled")
    return int(growth > _GROWTH_ALLOWED_BYTES)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    sys.exit(soak(**vars(parser.parse_args())))
