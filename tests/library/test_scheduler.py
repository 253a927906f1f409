"""The scheduler's concurrency, on the local backend and with no server."""

import contextlib
import dataclasses
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import tilemul
from tests.servers import wait_until
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._planning import planner
from tilemul_workers._product.validate import validate
from tilemul_workers._running import scheduler as scheduling
from tilemul_workers._running.backend import WorkerLost
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._running.scheduler import Scheduler

RANDOM = np.random.default_rng(0)
BYTES = RANDOM.integers(-128, 128, (64, 300), np.int8)
ON_WORKERS = {"placement": "workers"}


class Steered(LocalBackend):
    """Its tiles wait at a gate, on a worker's thread, and the first `losses` are lost."""

    def __init__(self):
        super().__init__(2, 256 << 20, 256 << 20)
        self.gate, self.losses, self.submitted = threading.Event(), 0, 0
        self.gate.set()
        self._worker = ThreadPoolExecutor(1)

    def submit(self, *arguments):
        self.submitted += 1
        if self.submitted > self.losses:
            return self._worker.submit(self._run, *arguments)
        lost = Future()
        lost.set_exception(WorkerLost("it died"))
        return lost

    def _run(self, *arguments):
        self.gate.wait()
        return super().submit(*arguments).result()


@pytest.fixture
def backend():
    with contextlib.closing(Steered()) as steered:
        yield steered
        steered.gate.set()


@pytest.fixture
def scheduler(backend):
    with contextlib.closing(Scheduler(backend, 2)) as running:
        yield running


def product(x, stored=BYTES, **options):
    stored = stored if isinstance(stored, Segments) else Operand(stored, f"b3:{stored.shape}")
    return validate(Operand(x), stored, options, 1 << 32)


def rows(count=1, most=256):
    return RANDOM.integers(0, most, (count, 64), np.uint8)


def queued_together(scheduler, products):
    with scheduler.batcher.turn:
        runs = [scheduler.submit(each) for each in products]
    return [run.future.exception() or run.future.result()["result"].tolist() for run in runs]


def test_alike_products_that_wait_share_one_pass(scheduler):
    asked = [(rows(1 + index % 3), index % 2, index * 9 or None) for index in range(20)]
    results = queued_together(
        scheduler, [product(x, bias=bias, a_zero_point=zero) for x, bias, zero in asked]
    )
    assert results == [((x.astype(int) - (zero or 0)) @ BYTES + bias).tolist() for x, bias, zero in asked]
    assert [scheduler.counters[name] for name in ("merges", "merged_products", "plans")] == [2, 20, 1]


def test_a_batch_that_finds_its_product_prepared_has_its_own_zero_points(scheduler):
    x = rows()
    for zeros in [(1, 2)] * 3 + [(2, 1), (None, None)]:
        results = queued_together(scheduler, [product(x, a_zero_point=zero) for zero in zeros])
        assert results == [((x.astype(int) - (zero or 0)) @ BYTES).tolist() for zero in zeros]
    assert scheduler.counters["replays"] == 3


def test_a_pass_takes_only_so_many_lines(scheduler):
    queued_together(scheduler, [product(rows(40)) for _ in range(6)])
    assert (scheduler.counters["merges"], scheduler.counters["merged_products"]) == (3, 6)


def test_an_error_in_a_merged_pass_finds_its_own_request(scheduler, caplog):
    stored, bias = np.full((64, 5), 127, np.int8), 2**31 - 10_000
    results = queued_together(
        scheduler, [product(x, stored, bias=bias) for x in (rows(1, 2), rows(), rows(1, 2))]
    )
    assert [type(result) for result in results] == [list, tilemul.ResultOverflowError, list]
    assert (scheduler.counters["failed_merges"], scheduler.counters["merges"]) == (1, 0)
    assert "a batch of 3 runs apart" in caplog.text


def test_a_turn_looks_only_at_the_products_that_it_takes(scheduler, monkeypatch):
    looks, key = [], scheduling.batch_key
    monkeypatch.setattr(scheduling, "batch_key", lambda each: looks.append(1) or key(each))
    queued_together(scheduler, [product(rows(), bias=index // 2) for index in range(400)])
    assert scheduler.counters["merges"] == 200
    assert len(looks) == 400


@pytest.mark.parametrize(
    ("lines", "cache_bytes"), [(1, 1 << 20), (9000, 1 << 20), (20_000, 1 << 20), (20_000, 0)]
)
def test_a_request_is_cut_into_tiles_once_wherever_it_runs(
    scheduler, backend, monkeypatch, lines, cache_bytes
):
    cuts, cut = [], planner.cut
    monkeypatch.setattr(planner, "cut", lambda *arguments: cuts.append(1) or cut(*arguments))
    backend._nodes = (dataclasses.replace(backend.nodes()[0], cache_bytes=cache_bytes),)
    x, stored = np.ones((lines, 100), np.float32), np.ones((100, 1000), np.float32)
    assert (scheduler.submit(product(x, stored)).future.result()["result"] == 100).all()
    assert (len(cuts), scheduler.counters["plans"], bool(backend.submitted)) == (1, 1, lines == 20_000)


def test_small_products_pass_one_that_is_stuck_and_a_cancel_frees_its_shards(scheduler, backend):
    backend.gate.clear()
    stuck = scheduler.submit(product(rows(), **ON_WORKERS))
    wait_until(lambda: backend.submitted)
    assert scheduler.multiply(product(x := rows()))["result"].tolist() == (x.astype(int) @ BYTES).tolist()
    scheduler.clear_cache()
    assert scheduler.cache_info().entries == 1
    stuck.cancel()
    assert isinstance(stuck.future.exception(), tilemul.JobCancelledError)
    assert scheduler.cache_info().entries == 0


def test_a_deadline_holds_while_a_tile_is_stuck(scheduler, backend):
    backend.gate.clear()
    run = scheduler.submit(product(rows(), **ON_WORKERS), deadline_seconds=0.05)
    assert isinstance(run.future.exception(), tilemul.DeadlineError)


@pytest.mark.parametrize(("losses", "error"), [(3, type(None)), (4, tilemul.ServerError)])
def test_a_lost_tile_is_run_again_only_so_often(scheduler, backend, losses, error):
    backend.losses = losses
    assert type(scheduler.submit(product(rows(), **ON_WORKERS)).future.exception()) is error
    assert scheduler.counters["retries"] == 3


def test_closing_ends_what_runs_and_what_waits(scheduler, backend):
    backend.gate.clear()
    runs = [scheduler.submit(product(rows(), **ON_WORKERS)) for _ in range(3)]
    scheduler.close()
    runs.append(scheduler.submit(product(rows())))
    assert [type(run.future.exception()) for run in runs] == [tilemul.UnavailableError] * 4


def test_concurrent_products_pack_a_shard_once(scheduler):
    runs = [scheduler.submit(product(rows(), **ON_WORKERS)) for _ in range(16)]
    assert [run.future.exception() for run in runs] == [None] * 16
    assert (scheduler.cache_info().misses, scheduler.cache_info().hits) == (1, 15)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int32"])
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2}, {"top_k": 900}, {"kernel": "numpy"}, ON_WORKERS], ids=str
)
def test_segments_give_the_whole_matrixs_bits_and_only_a_new_one_is_packed(scheduler, dtype, options):
    parts = [
        (str(count), RANDOM.integers(-9, 9, (count, 64)).astype(dtype)) for count in (1001, 3, 0, 700, 77)
    ]
    x = RANDOM.integers(-9, 9, (200, 64)).astype(dtype)
    for count in (4, 5):
        whole = np.concatenate([lines for _, lines in parts[:count]])
        given = options | {"transpose_b": True, "bias": np.arange(len(whole)) % 7}
        expected = scheduler.multiply(product(x, whole, cache_b="never", **given))
        found = scheduler.multiply(
            product(x, Segments([Operand(lines, id) for id, lines in parts[:count]]), **given)
        )
        assert [array.tobytes() for array in found.values()] == [
            array.tobytes() for array in expected.values()
        ]
        assert scheduler.cache_info().misses == count - 1
