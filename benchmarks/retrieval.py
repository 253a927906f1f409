"""Keywords, hybrid search, groups and loading, embedded, on 100,000 real texts and embeddings.

The texts are WordNet's entries. A query is the first five words of another entry's definition, common ones
too, with that entry's embedding. Each side is given text, and splits it itself. None stems or drops a word.
"""

import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilemul
from benchmarks import real_data
from benchmarks.hardware import THREADS
from benchmarks.harness import ROUNDS, Call, embedded_at_equal_threads, heading, outcome_of, race, row

ROWS, QUERIES, GROUPS, K = 100_000, 500, 5000, 10
_QUERY_WORDS = 5
_TURN = 50  # queries in one timed call of a search that takes one
_WORD = r"(?u)[^\W_]+"

_Search = Callable[[list[str]], Sequence[Sequence[float]]]  # each text's best scores


class _Data(NamedTuple):
    vectors: np.ndarray
    metadata: list[dict]
    texts: list[str]  # the queries
    queries: np.ndarray


def _data() -> _Data:
    """Neighbouring entries, which are alike, make a group, as the chunks of a document do."""
    entries, embeddings = real_data.entries(), real_data.embeddings()
    order = np.random.default_rng(0).permutation(len(entries))
    stored, asked = np.sort(order[:ROWS]), order[ROWS : ROWS + QUERIES]
    metadata = [
        {"body": entries[at], "doc": n * GROUPS // ROWS, "bucket": n % 10} for n, at in enumerate(stored)
    ]
    texts = [" ".join(entries[at].partition(": ")[2].split()[:_QUERY_WORDS]) for at in asked]
    return _Data(embeddings[stored], metadata, texts, embeddings[asked])


def _loaded(tm: tilemul.Embedded, name: str, data: _Data, text_field: str | None) -> tilemul.Collection:
    """A collection that has answered a filtered search by all that it indexes."""
    docs = tm.create_collection(name, data.vectors.shape[1], text_field=text_field)
    docs.upsert(range(ROWS), data.vectors, data.metadata)
    docs.search(data.queries[0], text=text_field and data.texts[0], where={"bucket": 0})
    return docs


def _bm25s(bodies: list[str]) -> _Search:
    import bm25s

    splitting = {"token_pattern": _WORD, "stopwords": None, "show_progress": False}
    index = bm25s.BM25(k1=1.2, b=0.75, method="lucene", backend="numba")
    index.index(bm25s.tokenize(bodies, **splitting), show_progress=False)

    def search(texts: list[str]) -> Sequence[Sequence[float]]:
        words, threads = bm25s.tokenize(texts, return_ids=False, **splitting), min(THREADS, len(texts))
        return index.retrieve(words, k=K, n_threads=threads, show_progress=False).scores

    return search


def _tantivy(bodies: list[str]) -> _Search:
    import re

    import tantivy

    schema = tantivy.SchemaBuilder().add_text_field("body", index_option="freq").build()
    writer = (index := tantivy.Index(schema)).writer(200_000_000, 1)
    for body in bodies:
        writer.add_document(tantivy.Document(body=body))
    writer.commit()
    writer.wait_merging_threads()
    index.reload()
    searcher, split = index.searcher(), re.compile(_WORD).findall

    def search(texts: list[str]) -> Sequence[Sequence[float]]:
        queries = (index.parse_query(" ".join(split(text.lower())), ["body"]) for text in texts)
        # It keeps the factor k1 + 1, which Lucene has dropped.
        return [
            [score / 2.2 for score, _ in searcher.search(query, K, count=False).hits] for query in queries
        ]

    return search


def _lance(data: _Data, folder: Path) -> Callable[[np.ndarray, str], list[int]]:
    import lancedb
    import pyarrow as pa

    column = pa.FixedSizeListArray.from_arrays(data.vectors.ravel(), data.vectors.shape[1])
    rows = pa.Table.from_pylist(data.metadata).append_column("vector", column)
    table = lancedb.connect(folder).create_table("rows", rows.append_column("id", [np.arange(ROWS)]))
    with warnings.catch_warnings(action="ignore"):
        table.create_scalar_index("bucket", index_type="BITMAP")
        table.create_fts_index("body", stem=False, remove_stop_words=False)

    def search(query: np.ndarray, text: str) -> list[int]:
        asked = table.search(query_type="hybrid").vector(query).text(text).distance_type("dot")
        asked = asked.where("bucket = 0", prefilter=True).limit(K)
        return asked.to_arrow()["id"].to_pylist()

    return search


def _in_turn(data: _Data, search: Callable[[np.ndarray, str], object], count: int = _TURN) -> Call:
    pairs = list(itertools.islice(zip(data.queries, data.texts, strict=True), count))
    return lambda: list(itertools.starmap(search, pairs))


def _one_at_a_time(
    case: str, data: _Data, ours: Callable, peers: dict[str, Callable], goal: float | None, count: int = _TURN
) -> None:
    """Times the same queries on every side, and shows the mean for one."""
    own, others = _in_turn(data, ours, count), {name: _in_turn(data, x, count) for name, x in peers.items()}
    for call in (own, *others.values()):
        call()
    outcome = race(own, others)
    row(case, type(outcome)(outcome.ours / count, outcome.peer, outcome.theirs / count, outcome.ratios), goal)


def _keywords(docs: tilemul.Collection, data: _Data) -> None:
    bodies = [fields["body"] for fields in data.metadata]
    peers = {"bm25s": _bm25s(bodies), "tantivy": _tantivy(bodies)}
    found = docs.search(text=data.texts, with_metadata=False)
    # tantivy counts a query's repeated word once, and rounds the lengths of long texts.
    for name, least_share in (("bm25s", 1), ("tantivy", 0.8)):
        pairs = zip(found, peers[name](data.texts), strict=True)
        same = [np.allclose(hits.scores, scores[: len(hits)], rtol=1e-5) for hits, scores in pairs]
        assert np.mean(same) >= least_share, f"{name} has our scores for only {np.mean(same):.0%}"
    _one_at_a_time(
        "keywords, one query",
        data,
        lambda _, text: docs.search(text=text, with_metadata=False),
        {name: lambda _, text, peer=peer: peer([text]) for name, peer in peers.items()},
        1,
        QUERIES,
    )
    batches = {name: lambda peer=peer: peer(data.texts) for name, peer in peers.items()}
    row(
        f"keywords, {QUERIES} queries",
        race(lambda: docs.search(text=data.texts, with_metadata=False), batches),
        5,
    )


def _hybrid(docs: tilemul.Collection, data: _Data) -> None:
    def filtered(query: np.ndarray, text: str) -> list[int]:
        return docs.search(query, text=text, where={"bucket": 0}).ids

    with tempfile.TemporaryDirectory() as folder:
        lance = _lance(data, Path(folder))
        for query, text in zip(data.queries[:10], data.texts, strict=False):  # it fuses lists of only k
            lists = (
                docs.search(query, 100, where={"bucket": 0}),
                docs.search(text=text, k=100, where={"bucket": 0}),
            )
            assert len({*lance(query, text)} & {*lists[0].ids, *lists[1].ids}) >= K - 1
        _one_at_a_time("hybrid with a 10% filter, one query", data, filtered, {"LanceDB": lance}, 5, 10)
    for k, options in ((100, {"with_metadata": False}), (K, {})):

        def apart(query: np.ndarray, text: str, k: int = k, options: dict = options) -> object:
            return docs.search(query, k, **options), docs.search(text=text, k=k, **options)

        peers, goal = {f"our two searches for the best {k}": apart}, 0.9 if k == 100 else None
        _one_at_a_time(
            "hybrid, one query", data, lambda query, text: docs.search(query, text=text), peers, goal
        )


def _groups(docs: tilemul.Collection, data: _Data) -> None:
    _one_at_a_time(
        f"{K} groups of 3, among {GROUPS:,} groups",
        data,
        lambda query, _: docs.search(query, K, group_by="doc", group_size=3),
        {"our top 30": lambda query, _: docs.search(query, 30)},
        0.6,
    )


def _loading(tm: tilemul.Embedded, data: _Data) -> None:
    seconds: dict[str | None, list[float]] = {"body": [], None: []}
    for _, text_field in itertools.product(range(ROUNDS), seconds):
        start = time.perf_counter()
        docs = _loaded(tm, "loading", data, text_field)
        seconds[text_field].append(time.perf_counter() - start)
        docs.drop()
    row(
        "loading with a text field, to the first search",
        outcome_of(seconds["body"], "without", seconds[None]),
        0.3,
    )


def retrieval(tm: tilemul.Embedded) -> None:
    heading(f"Retrieval from {ROWS:,} texts and embeddings")
    _loading(tm, data := _data())
    docs = _loaded(tm, "docs", data, "body")
    for query in data.queries[:100]:  # it has been in use
        docs.search(query)
    time.sleep(2)
    for cases in (_keywords, _hybrid, _groups):
        cases(docs, data)


SUITES = {"retrieval": retrieval}
CONTEXT = embedded_at_equal_threads
