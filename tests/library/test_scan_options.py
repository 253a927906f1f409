"""Searches whose best scores tie or nearly tie, under drawn options, while the scan rules out most others."""

import re

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.embeddings import DEPTH, embeddings, prefix_share, search_until
from tests.library.selections import assert_selects, candidates
from tilemul_workers._engine.native import families
from tilemul_workers._planning import cached_forms, planner

LINES, TOPICS, RIVALS = 6001, 8, 12
METRICS = ["dot", "cosine", "euclidean"]


@pytest.fixture
def tm(monkeypatch):
    """A client for which a small matrix has several shards, and may get prefixes."""
    monkeypatch.setattr(planner, "_SHARD_BYTES", 1 << 20)
    monkeypatch.setattr(cached_forms, "_LEAST_PREFIXED_ELEMENTS", 1)
    with tilemul.embedded(threads=2) as client:
        yield client


def topics_and_corpus(random):
    """Each topic has rivals for its best: its copies, and lines that are a few roundings off.

    Every second topic's 8-bit copy is exact, so that only the margin for roundings keeps its rivals in.
    """
    topics = np.zeros((TOPICS, DEPTH), np.float32)
    topics[:, ::32], topics[:, 2::32] = 127 * random.choice([-1, 1], (2, TOPICS, DEPTH // 32))
    topics *= np.float32(random.uniform(0.02, 0.021, (TOPICS, 1)))
    topics[1::2] = embeddings(TOPICS // 2, seed=1)
    corpus, places = embeddings(LINES), random.choice(LINES, (TOPICS, RIVALS + 1), replace=False)
    corpus[places[:, 1:]] = topics[:, None] * (1 + 2.0**-23 * random.integers(-2, 3, (TOPICS, RIVALS, 1)))
    corpus[places[:, 0]] = 0
    return topics, corpus


def drawn_epilogue(random, rows):
    axis = int(random.integers(2))
    channels = (rows, LINES)[axis]
    scale = 2.0 ** random.choice([0, -20, 20]) * random.uniform(1, 2)
    steps = {
        "scale": scale * (1 + 2.0**-23 * random.integers(0, 3, channels if random.integers(2) else ())),
        "bias": scale * random.choice([0.01, -3, 1000]) * (1 + 2.0**-23 * random.integers(0, 3, channels)),
    }
    chosen = [{}, {"scale": steps["scale"]}, steps, steps][random.integers(4)]
    return chosen | {"channel_axis": axis}


def drawn_selection(random, scores, largest):
    order = np.argsort(-scores if largest else scores, kind="stable")
    k, threshold = int(random.integers(1, RIVALS)), scores[0, order[0, random.integers(RIVALS)]].item()
    excluded = np.zeros(scores.shape, bool)
    np.put_along_axis(excluded, order[:, :RIVALS:3], values=True, axis=1)
    wants = [{"top_k": k}, {"threshold": threshold}, {"top_k": k, "threshold": threshold}]
    masks = [{}, {"allow": random.random(LINES) < 0.7}, {"exclude": scipy.sparse.csr_array(excluded)}]
    return wants[random.integers(3)] | masks[random.integers(3)] | {"largest": largest}


@pytest.mark.parametrize("has_prefixes", [False, True])
@pytest.mark.parametrize("metric", METRICS)
def test_rivals_keep_their_order_under_any_epilogue_and_mask(tm, metric, has_prefixes):
    random = np.random.default_rng([METRICS.index(metric), has_prefixes])
    topics, corpus = topics_and_corpus(random)
    stored, shares = tm.put(corpus).T, []
    if has_prefixes:
        search_until(tm, corpus[:2], stored, lambda plan: prefix_share(plan) > 50, metric=metric, top_k=1)
    for kernel in 4 * families()[:-1]:  # without prefixes, too few searches to bring them about
        queries = topics[: random.integers(1, TOPICS)].astype(random.choice(["float32", "float64"]))
        is_reversed = metric != "euclidean" and bool(random.integers(2))
        queries *= -1 if is_reversed else 1
        options = {"metric": metric, "kernel": kernel} | drawn_epilogue(random, len(queries))
        scores = tilemul.matmul(queries, corpus.T, **options)
        options |= drawn_selection(random, scores, largest=metric != "euclidean" and not is_reversed)
        found = tm.matmul(queries, stored, **options)
        assert_selects(found, scores, scores, candidates(scores, options), options)
        shares.append([*map(int, re.findall(r"(\d+)%", tm.explain(queries, stored, **options).scan))])
    assert np.mean(shares, axis=0)[0 if has_prefixes else 1] > 60


def test_a_prepared_search_takes_other_numbers_of_rows(tm):
    random = np.random.default_rng(0)
    topics, corpus = topics_and_corpus(random)
    stored, scores = tm.put(corpus).T, tilemul.matmul(topics, corpus.T)
    best = np.argsort(-scores, kind="stable")[:, :5]
    for rows in (256, 129, 255, 130, 3, 4, 1):
        chosen = random.integers(0, TOPICS, rows)
        values, indices = tm.topk(topics[chosen], stored, 5)
        assert np.array_equal(indices, best[chosen])
        assert np.array_equal(values, np.take_along_axis(scores, best, 1)[chosen])
        assert tm.explain(topics[chosen], stored, top_k=5).kernel.endswith("_scan")
