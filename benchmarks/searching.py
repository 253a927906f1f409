"""Exact search on real vectors, against exact and approximate indexes, and the full product."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tilemul
from benchmarks import real_data
from benchmarks.harness import Call, Outcome, check, dense_limit, heading, normal, race, row

_K = 10
_HELD_OUT = 4096
_BEAMS = (16, 32, 64, 128, 192, 256, 384, 512, 1024)  # HNSW's efSearch


def _split() -> tuple[np.ndarray, np.ndarray]:
    """A corpus, and queries that are not in it."""
    everything = real_data.embeddings()
    held_out = np.random.default_rng(0).choice(len(everything), _HELD_OUT, replace=False)
    return np.delete(everything, held_out, axis=0), everything[held_out]


def _varied(search: Callable[[np.ndarray], object], queries: np.ndarray, count: int) -> Call:
    batches = itertools.cycle(np.split(queries, len(queries) // count))
    return lambda: search(next(batches))


def wait_for_heads(search: Call, explain: Callable[[], tilemul.Plan]) -> None:
    """Searches until the matrix's cached form has stopped changing."""
    settled, last = time.monotonic(), None
    while time.monotonic() < settled + 4:
        search()
        if (size := explain().b.packed_bytes) != last:
            settled, last = time.monotonic(), size


def _stored(tm: tilemul.Client, corpus: np.ndarray, queries: np.ndarray) -> Callable[[np.ndarray], tuple]:
    stored = tm.put(corpus).T
    wait_for_heads(
        lambda: tm.topk(queries[:16], stored, _K), lambda: tm.explain(queries[:16], stored, top_k=_K)
    )
    plan = tm.explain(queries[:16], stored, top_k=_K)
    print(f"\nCached as {plan.b.layout}, in {plan.b.packed_bytes / corpus.nbytes:.2f} times its size.")
    return lambda batch: tm.topk(batch, stored, _K)


def search(tm: tilemul.Client) -> None:
    """The limit is that of an 8-bit pass over the whole corpus, so heads can pass 100%."""
    import faiss

    corpus, queries = _split()
    ours, flat = _stored(tm, corpus, queries), faiss.IndexFlatIP(corpus.shape[1])
    panorama = faiss.index_factory(corpus.shape[1], "PCA384,FlatL2Panorama8_512")
    panorama.train(corpus[::8])
    flat.add(corpus), panorama.add(corpus)
    check(ours(queries[:16])[0], flat.search(queries[:16], _K)[0])
    check(ours(queries[:16])[0], 1 - panorama.search(queries[:16], _K)[0] / 2)
    heading(f"Service: top {_K} of {len(corpus):,} real embeddings")
    for count, goal in [(1, 2.5), (16, 8), (256, 4)]:
        rivals = {
            name: _varied(lambda batch, index=index: index.search(batch, _K), queries, count)
            for name, index in [("FAISS flat", flat), ("FAISS Panorama", panorama)]
        }
        outcome = race(_varied(ours, queries, count), rivals, rounds=5)
        row(f"{count} queries", outcome, goal, dense_limit(count, corpus.shape[1], len(corpus), "int8"))


def _hnsw(corpus: np.ndarray):
    """Building takes minutes, so the index is kept beside the embeddings."""
    import faiss

    path = real_data.embeddings_file().with_name("wordnet-minilm-hnsw32.faiss")
    if not path.exists():
        index = faiss.IndexHNSWFlat(corpus.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
        index.add(corpus)
        faiss.write_index(index, str(path))
    return faiss.read_index(str(path))


def _plot(recalls: np.ndarray, outcomes: list[Outcome]) -> None:
    import matplotlib.pyplot as plt

    ours = np.median([outcome.ours for outcome in outcomes]) * 1e3
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    axes.plot(recalls, [ours * outcome.ratio for outcome in outcomes], "o-", label="FAISS HNSW, in process")
    axes.axhline(ours, color="C1", linestyle=":", linewidth=1)
    axes.plot([1], [ours], "*", color="C1", markersize=14, label="Tilemul, through HTTP")
    axes.set(xlabel=f"recall of the top {_K}", ylabel="ms for 256 queries", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}"), axes.legend(), axes.grid(alpha=0.3, which="both")
    figure.savefig(Path(__file__).parent.parent / "docs" / "recall.png", dpi=110)


def recall(tm: tilemul.Client) -> None:
    corpus, queries = _split()
    index, ours = _hnsw(corpus), _stored(tm, corpus, queries)
    heading(f"Service: top {_K} for 256 queries, against an approximate index")
    worst, recalls, outcomes = ours(queries[:1024])[0][:, -1:], [], []
    for beam in _BEAMS:
        index.hnsw.efSearch = beam
        recalls.append((index.search(queries[:1024], _K)[0] >= worst - 1e-6).mean())  # a tie is a hit
        rival = {"FAISS HNSW": _varied(lambda batch: index.search(batch, _K), queries, 256)}
        outcomes.append(race(_varied(ours, queries, 256), rival, rounds=3))
        row(f"efSearch {beam}, recall {recalls[-1]:.4f}", outcomes[-1], None)
    ratios, misses = np.log([outcome.ratio for outcome in outcomes]), -np.log1p(1e-9 - np.array(recalls))
    equal = -np.expm1(-np.interp(0, ratios, misses, left=np.nan, right=np.nan))
    at_99 = np.exp(np.interp(-np.log(0.01), misses, ratios, left=np.nan, right=np.nan))
    print(f"\nBy interpolation, {at_99:.2f}x at a recall of 0.99, and equal times at {equal:.3f}.")
    _plot(np.array(recalls), outcomes)


def rabitq(_: tilemul.Client) -> None:
    """All sides run in this process. A recall counts the true ten that are found, and their ties."""
    import rabitqlib

    (corpus, queries), threads = _split(), {"num_threads": 2}
    indexes = {
        "IVF, 9 bits": (rabitqlib.IvfIndex(corpus.shape[1], 1024, nbits=9, seed=0), (32, 128, 256)),
        "SymphonyQG": (rabitqlib.SymqgIndex(corpus.shape[1], seed=0), (32, 128, 512)),
    }
    with tilemul.embedded() as tm:
        ours = _stored(tm, corpus, queries)
        worst = ours(queries[:1024])[0][:, -1:]
        heading(f"Embedded: top {_K} of {len(corpus):,} real embeddings, against rabitqlib")
        for name, (index, efforts) in indexes.items():
            start = time.monotonic()
            index.add(corpus, **threads)
            label = f"{name}, built in {time.monotonic() - start:.0f} s"
            for effort, count in itertools.product(efforts, (256, 1)):
                theirs = functools.partial(_search_with, index, effort, **threads)
                found = np.einsum("qd,qkd->qk", queries[:1024], corpus[theirs(queries[:1024])])
                rival = {"rabitqlib": _varied(theirs, queries, count)}
                outcome = race(_varied(ours, queries, count), rival, rounds=3)
                row(f"{label}, recall {(found >= worst - 1e-6).mean():.3f}: {count} at once", outcome, None)


def _search_with(index, effort: int, batch: np.ndarray, **options) -> np.ndarray:
    return index.search(batch, _K, effort, **options)[0]


def logits(tm: tilemul.Client) -> None:
    """The full product has a matrix of its own, with panels, so it is as fast as it can be."""
    states, table = real_data.output_layer(1024)
    searched, multiplied = tm.put(table).T, tm.put(table[::-1]).T
    heading(f"Service: distilgpt2's output layer, {len(table):,} x {table.shape[1]}")
    for count in (1, 128):
        rival = {"our full product": _varied(lambda batch: batch @ multiplied, states, count)}
        check(tm.topk(states[:count], searched, 50)[0], np.sort(states[:count] @ multiplied)[:, :-51:-1], 0)
        for k in (1, 50):
            ours = _varied(lambda batch, k=k: tm.topk(batch, searched, k), states, count)
            row(f"top {k}, {count} real hidden states", race(ours, rival, rounds=5), 1.5)


def one_form(tm: tilemul.Client) -> None:
    """On lines that differ by less than an 8-bit copy can tell, so that no bound rules anything out."""
    table = 1 + normal(100_000, 384) / 10_000
    searched, multiplied, queries = tm.put(table).T, tm.put(table[::-1]).T, normal(1024, 384)
    heading("Service: a search that cannot prune, and a product with a searched matrix, 100,000 x 384")
    for count in (1, 16, 128):
        rival = {"our product with panels": _varied(lambda batch: batch @ multiplied, queries, count)}
        check(tm.topk(queries[:count], searched, _K)[0][:, 0], (queries[:count] @ multiplied).max(axis=1), 0)
        ours = _varied(lambda batch: tm.topk(batch, searched, _K), queries, count)
        row(f"top {_K}, {count} queries", race(ours, rival, rounds=5), 0.9)
        ours = _varied(lambda batch: batch @ searched, queries, count)
        row(f"the full product, {count} rows", race(ours, rival, rounds=5), None)


SUITES = {suite.__name__: suite for suite in (search, recall, rabitq, logits, one_form)}
CONTEXT = tilemul.local
