"""What concurrent writes and searches share, and what merging and packing spare them."""

import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilemul
from tests.library.collections import stores
from tests.servers import wait_until
from tilemul_workers._collections import merge_policy, sealing
from tilemul_workers._collections.labels import parsed

RANDOM = np.random.default_rng(0)
VECTORS = RANDOM.standard_normal((8000, 32), np.float32)
TENANTS = [{"tenant": row % 4} for row in range(8000)]


@pytest.fixture
def collections(tmp_path):
    with stores.opened(tmp_path) as collections:
        yield collections


@pytest.fixture
def docs(collections):
    stores.upsert(docs := stores.create(collections), range(8000), VECTORS, TENANTS)
    return docs


def test_an_abandoned_merge_is_not_counted(collections, docs, monkeypatch):
    merged, counts = sealing.merged, collections.context.counts

    def overtaken(*arguments):
        segment = merged(*arguments)
        stores.update(docs, range(8000), {"note": "x" * 300})  # enough to write new labels
        return segment

    stores.delete(docs, [0])
    with monkeypatch.context() as patch:
        patch.setattr(sealing, "merged", overtaken)
        assert docs.merger.merge(lambda _: range(1))
    assert (docs.snapshot().parts[0].segment.rows, counts["merges"]) == (8000, 0)
    assert docs.merger.merge(lambda _: range(1))
    assert (docs.snapshot().parts[0].segment.rows, counts["merges"]) == (7999, 1)


def test_searches_during_writes_and_merges_never_see_half_of_one(collections, docs, monkeypatch):
    monkeypatch.setattr(merge_policy, "_TAIL_ROWS", 50)
    collections.upkeep.start()
    acknowledged, ids = [0], range(0, 8000, 200)

    def write(version):
        stores.upsert(docs, ids, VECTORS[ids] + version, [{"version": version}] * len(ids))
        acknowledged[0] = version

    def watch():
        while (least := acknowledged[0]) < 60:
            asked = stores.query(VECTORS[:1], 100, {"version": {"$exists": True}})
            found = docs.searches.submit(asked).result()
            [version] = {row["version"] for row in parsed(found.metadata)}
            assert (sorted(found.ids), version >= least) == (list(ids), True)

    write(0)
    with ThreadPoolExecutor(2) as pool:
        watchers = [pool.submit(watch) for _ in range(2)]
        for version in range(1, 61):
            write(version)
            if version % 20 == 0:
                wait_until(lambda: not merge_policy.next_merge(docs.snapshot()))
    assert [watcher.result() for watcher in watchers] == [None] * 2
    assert collections.context.counts["merges"] >= 3


def test_writes_that_wait_share_a_commit_and_see_one_another(docs):
    counts, writes = docs.context.counts, []
    with ThreadPoolExecutor(3) as pool, docs.writing:
        for write, *rows in [(stores.upsert, VECTORS[:1]), (stores.delete,), (stores.upsert, VECTORS[1:2])]:
            writes.append(pool.submit(write, docs, ["new"], *rows))
            wait_until(lambda: len(docs._waiting) == len(writes))
    assert [write.result() for write in writes] == [None, 1, None]
    assert (counts["writes"], counts["commits"]) == (4, 2)
    assert stores.everything(docs)[8000:] == [("new", VECTORS[1].tobytes(), {})]


def test_searches_that_wait_share_a_pass_whatever_their_filters_and_the_writes(docs):
    outcomes = []
    with docs.searches.batcher.turn:
        for row in range(4):
            outcomes.append(docs.searches.submit(stores.query(VECTORS[[row]], 5, {"tenant": row})))
            stores.upsert(docs, [f"new{row}"], VECTORS[[row]] * 2, [{"tenant": row}])
    assert [outcome.result().ids[:2] for outcome in outcomes] == [[row, f"new{row}"] for row in range(4)]
    assert (docs.context.counts["searches"], docs.context.counts["passes"]) == (4, 1)


def test_a_search_that_fails_does_not_fail_those_beside_it(collections, docs):
    docs.context.max_result_bytes = 1000
    with docs.searches.batcher.turn:
        outcomes = [docs.searches.submit(stores.query(VECTORS[:n])) for n in (1, 1, 16, 1)]
    errors = [type(outcome.exception()) for outcome in outcomes]
    assert errors == [type(None), type(None), tilemul.TooLargeError, type(None)]


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_a_write_packs_nothing_and_a_merged_segment_is_ready_before_it_is_used(collections, metric):
    docs, cache = stores.create(collections, metric=metric), collections.context.scheduler.cache_info

    def packed_by_a_search():
        before = cache().misses
        stores.search(docs, VECTORS[:1])
        return cache().misses - before

    for start in (0, 8000):
        stores.upsert(docs, range(start, start + 8000), VECTORS * (1 + start / 1e5))
    assert packed_by_a_search() == 2
    for row in range(3):
        stores.upsert(docs, [row], VECTORS[:1])
        assert packed_by_a_search() == 0
    assert cache().entries == 2
    stores.delete(docs, range(4000))
    before = cache()
    stores.tidy(docs)
    assert (cache().misses - before.misses, cache().entries, packed_by_a_search()) == (1, 2, 0)
    assert cache().bytes < 0.8 * before.bytes


def test_searches_with_dead_rows_and_filters_find_their_product_prepared(docs):
    stores.delete(docs, [0])
    for tenant in range(4):
        assert stores.search(docs, VECTORS[[tenant + 4]], where={"tenant": tenant}).ids[0] == tenant + 4
    assert docs.context.scheduler.counters["replays"] == 3


@pytest.mark.parametrize(("dtype", "hits"), [("float32", 4), ("int8", 0)])
def test_a_narrow_filter_gathers_its_rows_unless_a_cached_scan_can_list_them(collections, dtype, hits):
    docs, scheduler = stores.create(collections, dtype=dtype), collections.context.scheduler
    vectors = (VECTORS * 20).astype(dtype)
    stores.upsert(docs, range(8000), vectors, [{"tenant": row % 200} for row in range(8000)])

    def search_narrowly():
        for row in range(4):
            assert stores.search(docs, vectors[[row]], where={"tenant": row}).ids[0] == row

    search_narrowly()
    assert scheduler.cache_info().entries == 0
    docs.prepare(may_evict=True)
    before = scheduler.cache_info().hits
    search_narrowly()
    assert scheduler.cache_info().hits - before == hits


def test_when_writes_pause_a_collection_that_is_searched_sheds_fewer_dead_rows(collections, docs):
    collections.upkeep.start()
    stores.delete(docs, range(500))
    wait_until(lambda: docs.changed is None)
    assert docs.snapshot().edges[-1] == 8000
    stores.search(docs, VECTORS[:1])
    stores.delete(docs, [500])
    wait_until(lambda: docs.changed is None)
    assert docs.snapshot().edges[-1] == 7499


def test_a_write_leaves_the_settled_rows_prepared_and_the_tail_until_it_doubles(docs):
    for row in range(8, 24):
        stores.upsert(docs, [row], VECTORS[:1])
        assert [stores.search(docs, VECTORS[[at]]).ids[0] for at in (5, 6, 7)] == [5, 6, 7]
    assert docs.context.scheduler.counters["plans"] == 1 + len([1, 2, 4, 8, 16])


def test_a_centre_follows_rows_that_move_far(collections):
    docs = stores.create(collections, metric="euclidean")
    for shift in (0, 1000):
        stores.upsert(docs, range(600), VECTORS[:600] + shift)
        docs.prepare(may_evict=True)
        assert np.abs(docs.snapshot().matrix.centre - shift).max() < 1


def test_after_a_restart_it_is_packed_unasked(tmp_path):
    with stores.opened(tmp_path) as collections:
        stores.upsert(stores.create(collections), range(8000), VECTORS)
    with stores.opened(tmp_path) as collections:
        collections.upkeep.start()
        wait_until(lambda: collections.context.scheduler.cache_info().bytes)
        stores.search(collections["docs"], VECTORS[:1])
        assert collections.context.scheduler.cache_info().misses == 1


def test_small_writes_end_in_few_segments(collections, monkeypatch):
    monkeypatch.setattr(merge_policy, "_TAIL_ROWS", 10)
    docs, most = stores.create(collections), 0
    for start in range(0, 600, 10):
        stores.upsert(docs, range(start, start + 10), VECTORS[start : start + 10])
        stores.tidy(docs)
        most = max(most, docs.describe().segments)
    assert most <= 9
    assert collections.context.counts["merges"] < 60 + 25


@pytest.mark.parametrize("batch", [250, 2000])
def test_the_disk_stays_under_two_and_a_half_times_the_live_rows_through_ten_rewrites(
    tmp_path, collections, batch, monkeypatch
):
    """The writer has no help from the background. The folder is largest when a file gets its name."""
    docs, vectors, sizes = stores.create(collections, dim=1024), np.ones((2000, 1024), np.float32), []
    replace = os.replace

    def measure_and_replace(*paths):
        collections.context.disk.settle()
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*")))
        replace(*paths)

    monkeypatch.setattr(os, "replace", measure_and_replace)
    for _ in range(11):
        for ids in RANDOM.permutation(2000).reshape(-1, batch):
            vectors[0, 0] += 1  # equal contents would share a file
            stores.upsert(docs, ids.tolist(), vectors[:batch])
    assert vectors.nbytes < max(sizes) < 2.5 * vectors.nbytes


def test_a_row_takes_under_two_hundred_bytes_of_memory(tmp_path):
    metadata = [{"tenant": f"t{row % 50}", "year": 2000 + row % 25, "serial": row} for row in range(8000)]
    with stores.opened(tmp_path) as collections:
        stores.upsert(stores.create(collections), [f"id-{row}" for row in range(8000)], VECTORS, metadata)
    with stores.opened(tmp_path) as collections:
        tracemalloc.start()
        stores.delete(collections["docs"], where={"serial": 5})
        gc.collect()
        held_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held_bytes < 100 * 8000


def test_updates_from_several_threads_are_all_kept_beside_sealing_and_merges(tmp_path, monkeypatch):
    monkeypatch.setattr("tilemul_workers._collections.merge_policy._TAIL_ROWS", 8)
    monkeypatch.setattr("tilemul_workers._collections.merge_policy._LEAST_REVISED_BYTES", 1000)
    vectors = np.ones((60, 32), np.float32)

    def update(name):
        for id in range(60):
            assert stores.update(docs, [id], {name: id}) == 1

    def churn():
        for turn in range(40):
            stores.upsert(docs, range(100, 104 + turn % 9), vectors[: 4 + turn % 9])
            docs.merger.merge(lambda now: range(len(now.parts)))

    with stores.opened(tmp_path) as collections, ThreadPoolExecutor(4) as pool:
        stores.upsert(docs := stores.create(collections), range(60), vectors)
        for done in [pool.submit(churn), *(pool.submit(update, name) for name in "abc")]:
            done.result()
        rows = stores.everything(docs)
        stores.tidy(docs)
        assert collections.context.disk.used_bytes == docs.describe().bytes
    assert [row[2] for row in rows[:60]] == [dict.fromkeys("abc", id) for id in range(60)]
    with stores.opened(tmp_path) as collections:
        assert stores.everything(collections["docs"]) == rows
