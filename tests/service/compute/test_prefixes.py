"""PCA prefixes on a server: in Ray's store, on the workers, and in a collection that changes."""

import time

import numpy as np
import pytest

import tilemul
from tests.clusters import metric
from tests.embeddings import DEPTH, LINES, embeddings, prefix_share, search_until

CORPUS, QUERIES = embeddings(LINES), embeddings(6, seed=1)


@pytest.mark.parametrize("placement", ["auto", "workers"])
def test_searches_bring_prefixes_wherever_they_run(ray_tm, placement):
    corpus, options = CORPUS + (placement == "auto"), {"top_k": 5, "placement": placement}
    stored = ray_tm.put(corpus)
    search_until(ray_tm, QUERIES, stored.T, lambda plan: prefix_share(plan) > 50, **options)
    found, expected = ray_tm.matmul(QUERIES, stored.T, **options), tilemul.topk(QUERIES, corpus.T, 5)
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]
    assert (
        ray_tm.matmul(QUERIES, stored.T, placement=placement).tobytes()
        == tilemul.matmul(QUERIES, corpus.T).tobytes()
    )
    assert "prefixes" in ray_tm.explain(QUERIES, stored.T, placement=placement).b.layout
    stored.delete()


def test_a_collection_gets_prefixes_and_stays_exact_through_writes(ray_tm, ray_server):
    docs, corpus = ray_tm.create_collection("prefixed", dim=DEPTH), CORPUS.copy()
    docs.upsert(range(LINES), corpus, metadata=[{"odd": row % 2} for row in range(LINES)])
    before, stop = metric(ray_server.url, "tilemul_headed_shards_total"), time.monotonic() + 60
    while metric(ray_server.url, "tilemul_headed_shards_total") == before:
        docs.search(QUERIES[0], k=5)
        assert time.monotonic() < stop
    corpus[:6] = QUERIES + 0.01 * corpus[:6]
    docs.upsert(range(6), corpus[:6], metadata=[{"odd": row % 2} for row in range(6)])
    for where, allow in [(None, None), ({"odd": 1}, np.arange(LINES) % 2 == 1)]:
        scores, rows = tilemul.topk(QUERIES, corpus.T, 5, metric="cosine", allow=allow)
        for query, own_scores, own_rows in zip(QUERIES, scores, rows, strict=True):
            found = docs.search(query, k=5, where=where)
            assert (found.ids, found.scores.tobytes()) == (own_rows.tolist(), own_scores.tobytes())
    docs.drop()
