"""A matrix that is searched often gets PCA prefixes. Only its time and `explain` may show that."""

import os
import re
import threading

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.embeddings import DEPTH, LINES, embeddings, prefix_share, search_until
from tilemul_workers._cache.directory import ShardCache
from tilemul_workers._planning.search_stats import SEARCHES_BEFORE_PREFIXES
from tilemul_workers._running import prefixes

CORPUS, QUERIES = embeddings(LINES), embeddings(24, seed=1)


@pytest.fixture
def tm():
    with tilemul.embedded(threads=2) as client:
        yield client


def same(found, expected):
    if scipy.sparse.issparse(found):
        found, expected = ((x.indptr, x.indices, x.data) for x in (found, expected))
    return all(x.tobytes() == y.tobytes() for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("metric", "dtype"), [("dot", "float32"), ("cosine", "float16"), ("euclidean", "float32")]
)
def test_a_matrix_that_is_searched_often_gets_prefixes_and_keeps_its_answers(tm, metric, dtype):
    corpus, queries = (x.astype(dtype) + 3 * (metric == "euclidean") for x in (CORPUS, QUERIES))
    stored, best = tm.put(corpus).T, tilemul.topk(queries, corpus.T, 5, metric=metric)[0]
    selections = [
        {"top_k": 5},
        {"threshold": float(np.median(best[:, -1]))},
        {"top_k": 5, "allow": np.arange(LINES) % 3 > 0},
        {"top_k": 5, "exclude": scipy.sparse.random_array((len(queries), LINES), density=0.01, rng=0)},
    ]
    before = [tm.matmul(queries, stored, metric=metric, **each) for each in selections]
    bytes_before = tm.cache().bytes
    assert "prefixes of" not in tm.explain(queries, stored, metric=metric, top_k=5).b.layout
    search_until(tm, queries[:1], stored, lambda plan: prefix_share(plan) > 80, metric=metric, top_k=5)
    for each, expected in zip(selections, before, strict=True):
        assert same(tm.matmul(queries, stored, metric=metric, **each), expected)
        assert prefix_share(tm.explain(queries, stored, metric=metric, **each)) > 80
    assert "prefixes of" in tm.explain(queries, stored, metric=metric, top_k=5).b.layout
    assert bytes_before < tm.cache().bytes < 1.25 * bytes_before


@pytest.mark.parametrize("unlike", ["matrix", "queries"])
def test_prefixes_are_not_built_where_a_trial_shows_no_gain(tm, unlike):
    gaussian = np.random.default_rng(0).standard_normal((LINES, DEPTH), np.float32)
    stored = tm.put(gaussian if unlike == "matrix" else CORPUS).T
    queries = gaussian[:4] if unlike == "matrix" else np.linalg.svd(CORPUS[:999], full_matrices=False)[2][-4:]
    plan = search_until(tm, queries, stored, lambda plan: "In a trial" in plan.scan, top_k=5)
    assert plan.b.layout == "float32 scan"


def test_prefixes_evict_nothing():
    with tilemul.embedded(threads=2, cache_bytes=int(1.5 * CORPUS.nbytes)) as tm:
        stored = tm.put(CORPUS).T
        search_until(tm, QUERIES[:1], stored, lambda plan: "no room" in plan.scan, top_k=5)
        assert (tm.cache().evictions, tm.cache().misses) == (0, 1)


def test_a_matrix_that_is_deleted_while_it_gets_prefixes_leaves_nothing_cached(tm, monkeypatch):
    stored, pack, replace, done = tm.put(CORPUS), prefixes.pack_shard, ShardCache.replace, threading.Event()
    monkeypatch.setattr(prefixes, "pack_shard", lambda *given: (stored.delete(), tm.cache(), pack(*given))[2])
    monkeypatch.setattr(ShardCache, "replace", lambda *given: (replace(*given), done.set())[0])
    for _ in range(SEARCHES_BEFORE_PREFIXES + 1):
        tm.topk(QUERIES[:1], stored.T, 5)
    assert done.wait(60)
    assert tm.cache().bytes == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("has_prefixes", [True, False])
def test_a_forked_child_shares_the_form_that_it_inherits(tm, has_prefixes):
    stored = tm.put(CORPUS).T
    layout = search_until(
        tm, QUERIES, stored, lambda plan: prefix_share(plan) >= 50 * has_prefixes, top_k=5
    ).b.layout
    if not (child := os.fork()):
        try:
            for _ in range(2 * SEARCHES_BEFORE_PREFIXES):
                tm.topk(QUERIES[:1], stored, 5)
            tm.matmul(QUERIES, stored)
            builds = any(thread.name.startswith("tilemul-prefixes") for thread in threading.enumerate())
            os._exit(tm.cache().misses or builds or tm.explain(QUERIES, stored, top_k=5).b.layout != layout)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_prefixes_come_again_after_they_were_evicted(tm):
    stored = tm.put(CORPUS).T
    for _ in range(2):
        tm.clear_cache()
        tm.topk(QUERIES[:1], stored, 5)
        assert prefix_share(tm.explain(QUERIES[:1], stored, top_k=5)) == 0
        search_until(tm, QUERIES[:1], stored, lambda plan: prefix_share(plan) > 80, top_k=5)


def test_explain_tells_when_the_scan_gave_up_and_nothing_is_packed_for_it(tm):
    corpus = CORPUS.copy()
    corpus[:, 0] = 1000
    stored, queries = tm.put(corpus).T, QUERIES * (np.arange(DEPTH) > 0).astype(np.float32)
    assert tm.explain(queries, stored, top_k=5).scan is None
    assert same(tm.topk(queries, stored, 5), tilemul.topk(queries, corpus.T, 5))
    plan = tm.explain(queries, stored, top_k=5)
    assert re.search(r"scan +the last search took .* gave up", str(plan))
    assert tm.cache().bytes == plan.b.packed_bytes


@pytest.mark.parametrize("metric", ["dot", "euclidean"])
@pytest.mark.parametrize("search_first", [True, False])
def test_one_cached_form_serves_products_and_searches_of_any_float_type(tm, metric, search_first):
    stored = tm.put(CORPUS).T
    for queries in (QUERIES, np.float64(QUERIES), QUERIES[:1]):
        for k in (5, None, 5, LINES // 2)[not search_first :]:
            options = {"metric": metric, "top_k": k}
            assert same(
                tm.matmul(queries[:3], stored, **options), tilemul.matmul(queries[:3], CORPUS.T, **options)
            )
    assert tm.cache().bytes < 1.5 * CORPUS.nbytes


def test_a_product_that_asks_for_its_own_panels_keeps_them(tm):
    stored = tm.put(CORPUS).T
    tm.topk(QUERIES, stored, 5)
    assert tm.explain(QUERIES, stored).b.layout == "float32 scan"
    assert tm.explain(QUERIES, stored, cache_b="always").b.layout == "float32 panels"
