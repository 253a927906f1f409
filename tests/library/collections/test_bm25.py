"""Keyword scores on real text, which is Python's own reference manual: against bm25s, and against history."""

from pydoc_data.topics import topics

import bm25s
import numpy as np
import pytest

import tilemul
from tilemul_workers._collections.words import words_of

TEXTS = list(dict.fromkeys(text for topic in topics.values() for text in topic.split("\n\n")))
QUERIES = [" ".join(text.split()[2:8]) for text in TEXTS[::23] if len(text.split()) > 12]


@pytest.mark.parametrize("language", [None, "english"])
def test_scores_agree_with_bm25s_and_with_a_fresh_collection_after_writes(tmp_path, language):
    rng, texts = np.random.default_rng(0), {}

    def write(docs, new):
        docs.upsert(list(new), None, [{"body": text} for text in new.values()])

    with tilemul.embedded(data_dir=tmp_path) as tm:
        docs = tm.create_collection("docs", text_field="body", language=language)
        for count in (2000, 300, 40, 1, 1):
            new = {int(id): TEXTS[rng.integers(len(TEXTS))] for id in rng.choice(2500, count, replace=False)}
            write(docs, new)
            texts = {id: text for id, text in texts.items() if id not in new} | new
            docs.search(text=QUERIES)
            for ids in rng.choice(list(texts), (5, 4)).tolist():
                docs.update(ids, set={"body": (text := TEXTS[rng.integers(len(TEXTS))])})
                texts |= dict.fromkeys(ids, text)
            docs.delete(gone := rng.choice(2500, 60).tolist())
            texts = {id: text for id, text in texts.items() if id not in gone}
        write(fresh := tm.create_collection("fresh", text_field="body", language=language), texts)
        found, afresh = (each.search(text=QUERIES, k=30) for each in (docs, fresh))
    assert list(map(list, found)) == list(map(list, afresh))

    peer, places = (
        bm25s.BM25(k1=1.2, b=0.75, method="lucene", dtype="float64"),
        {id: n for n, id in enumerate(texts)},
    )
    peer.index(words_of(texts.values(), language), show_progress=False)
    assert sum(map(len, found)) > 1000
    for hits, words in zip(found, words_of(QUERIES, language), strict=True):
        scores = peer.get_scores(words) if words else np.zeros(len(texts))
        np.testing.assert_allclose(hits.scores, -np.sort(-scores[scores > 0])[:30], rtol=1e-6)
        np.testing.assert_allclose(hits.scores, scores[[places[id] for id in hits.ids]], rtol=1e-6)
