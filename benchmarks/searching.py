"""Exact search on real vectors, against exact and approximate indexes, and the full product."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np

import tilemul
from benchmarks import real_data
from benchmarks.any_k import numpy_top_k
from benchmarks.hardware import THREADS
from benchmarks.harness import (
    Call,
    Outcome,
    check,
    compare,
    dense_limit,
    embedded_at_equal_threads,
    heading,
    normal,
    race,
    row,
    seconds_of,
    shown,
)
from tilemul_workers._engine.dispatch import kernel_for
from tilemul_workers._engine.engine import Engine
from tilemul_workers._engine.native import FEATURES, families
from tilemul_workers._running import local_backend

_K = 10
_HELD_OUT = 4096
_RECALL = 0.997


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


def _stored(tm: tilemul.Embedded, corpus: np.ndarray, queries: np.ndarray) -> Callable[[np.ndarray], tuple]:
    stored = tm.put(corpus).T
    wait_for_heads(
        lambda: tm.topk(queries[:16], stored, _K), lambda: tm.explain(queries[:16], stored, top_k=_K)
    )
    plan = tm.explain(queries[:16], stored, top_k=_K)
    print(f"\nCached as {plan.b.layout}, in {plan.b.packed_bytes / corpus.nbytes:.2f} times its size.")
    return lambda batch, k=_K: tm.topk(batch, stored, k)


def _byte_limit(queries: int, corpus: np.ndarray) -> float:
    """The time of an 8-bit pass over the whole corpus, which a search by PCA prefixes can beat."""
    return dense_limit(queries, corpus.shape[1], len(corpus), "int8")


def search(tm: tilemul.Embedded) -> None:
    import faiss

    corpus, queries = _split()
    ours, flat = _stored(tm, corpus, queries), faiss.IndexFlatIP(corpus.shape[1])
    panorama = faiss.index_factory(corpus.shape[1], "PCA384,FlatL2Panorama8_512")
    panorama.train(corpus[::8])
    flat.add(corpus), panorama.add(corpus)
    check(ours(queries[:16])[0], flat.search(queries[:16], _K)[0])
    check(ours(queries[:16])[0], 1 - panorama.search(queries[:16], _K)[0] / 2)
    heading(f"Embedded: top {_K} of {len(corpus):,} real embeddings")
    for count, goal in [(1, 5), (16, 8), (256, 7 if FEATURES & {"avx512_vnni", "avx_vnni"} else 5)]:
        rivals = {
            name: _varied(lambda batch, index=index: index.search(batch, _K), queries, count)
            for name, index in [("FAISS flat", flat), ("FAISS Panorama", panorama)]
        }
        outcome = race(_varied(ours, queries, count), rivals, rounds=5)
        row(f"{count} queries", outcome, goal, _byte_limit(count, corpus))


def more_neighbours(tm: tilemul.Embedded) -> None:
    corpus, queries = _split()
    ours = _stored(tm, corpus, queries)
    heading(f"Embedded: top k of {len(corpus):,} real embeddings, for 256 queries")
    for k in (10, 30, 100, 300, 1000):
        searches = (
            functools.partial(ours, k=k),
            functools.partial(numpy_top_k, corpus=corpus, k=k, exclude=None),
        )
        check(*(search(queries[:16])[0] for search in searches))
        own, theirs = (_varied(search, queries, 256) for search in searches)
        row(f"k = {k:,}", race(own, {"NumPy": theirs}, rounds=3), 1.5, _byte_limit(256, corpus))


def assignment(tm: tilemul.Embedded) -> None:
    """A step of k-means. The centres change with each step, so no side keeps them."""
    import faiss

    points = np.ascontiguousarray(real_data.embeddings()[:100_000:4, :256])
    centres = points[:24_576:24].reshape(-1, 256) * 0.9
    heading("Embedded: the nearest of 1,024 centres, for 25,000 real points 256 wide")
    compare(
        "top 1, Euclidean",
        lambda: tm.topk(points, centres.T, 1, metric="euclidean")[0] ** 2,
        {"FAISS": lambda: faiss.knn(points, centres, 1)[0]},
        1.2,
        dense_limit(25_000, 256, 1024, "int8"),
    )


def newest_bytes(tm: tilemul.Embedded) -> None:
    """What the CPU's newest instructions for bytes give, such as AMX over VNNI."""
    corpus, queries = _split()
    newest = kernel_for("scan", None, FEATURES).feature
    if newest in families():
        print(f"\nThis CPU has no instructions for bytes beyond those of {newest}.")
        return
    features = FEATURES - {newest}
    engine = functools.partial(Engine, features=features)
    with (
        mock.patch.multiple(local_backend, FEATURES=features, Engine=engine),
        tilemul.embedded(THREADS) as older,
    ):
        ours, theirs = (_stored(each, corpus, queries) for each in (tm, older))
        check(ours(queries[:256])[0], theirs(queries[:256])[0], 0)
        heading(f"Embedded: top {_K} of {len(corpus):,} real embeddings, with {newest}")
        rival = {f"our {kernel_for('scan', None, features).feature}": _varied(theirs, queries, 256)}
        row(
            "256 queries",
            race(_varied(ours, queries, 256), rival, rounds=5),
            1.8 if "amx" in newest else None,
        )


def _plot(curves: dict[str, list[tuple[float, Outcome]]]) -> None:
    import matplotlib.pyplot as plt

    ours = np.median([outcome.ours for curve in curves.values() for _, outcome in curve]) * 1e3
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, curve in curves.items():
        axes.plot(*zip(*((found, ours * x.ratio) for found, x in curve), strict=True), "o-", label=name)
    axes.axhline(ours, color="C3", linestyle=":", linewidth=1)
    axes.plot([1], [ours], "*", color="C3", markersize=14, label="Tilemul")
    axes.set(xlabel=f"recall of the top {_K}", ylabel="ms for 256 queries", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}"), axes.legend(), axes.grid(alpha=0.3, which="both")
    figure.savefig(Path(__file__).parent.parent / "docs" / "recall.png", dpi=110)


def _interpolated(curve: list[tuple[float, Outcome]]) -> str:
    ratios = np.log([outcome.ratio for _, outcome in curve])
    misses = -np.log1p(1e-9 - np.array([found for found, _ in curve]))
    equal = -np.expm1(-np.interp(0, ratios, misses, left=np.nan, right=np.nan))
    at_goal = np.exp(np.interp(-np.log1p(-_RECALL), misses, ratios, left=np.nan, right=np.nan))
    ratio = "out of its reach" if np.isnan(at_goal) else f"{at_goal:.2f}x"
    return f"{ratio} at a recall of {_RECALL}, and equal times at {equal:.4f}"


def recall(tm: tilemul.Embedded) -> None:
    """Against rabitqlib's indexes. A recall counts the true ten that are found, and their ties."""
    import rabitqlib

    (corpus, queries), curves = _split(), {}
    indexes = {
        "IVF, 9 bits": (rabitqlib.IvfIndex(corpus.shape[1], 1024, nbits=9, seed=0), (16, 64, 128, 256, 512)),
        "SymphonyQG": (rabitqlib.SymqgIndex(corpus.shape[1], seed=0), (32, 64, 128, 256, 512, 1024)),
    }
    ours = _stored(tm, corpus, queries)
    worst = ours(queries[:1024])[0][:, -1:]
    heading(f"Embedded: top {_K} of {len(corpus):,} real embeddings, against rabitqlib")
    for name, (index, efforts) in indexes.items():
        built = shown(seconds_of(functools.partial(index.add, corpus, num_threads=THREADS)))
        for effort in efforts:
            theirs = functools.partial(_search_with, index, effort)
            found = np.einsum("qd,qkd->qk", queries[:1024], corpus[theirs(queries[:1024])]) >= worst - 1e-6
            for count in (1, 256):
                outcome = race(_varied(ours, queries, count), {name: _varied(theirs, queries, count)}, 3, 0.1)
                row(f"built in {built}, recall {found.mean():.4f}: {count} at once", outcome, None)
            curves.setdefault(name, []).append((found.mean(), outcome))
    for name, curve in curves.items():
        print(f"\n{name}, for 256 queries, by interpolation: {_interpolated(curve)}.")
    _plot(curves)


def _search_with(index, effort: int, batch: np.ndarray) -> np.ndarray:
    return index.search(batch, _K, effort, num_threads=THREADS)[0]


def logits(tm: tilemul.Embedded) -> None:
    """The full product has a matrix of its own, with panels, so it is as fast as it can be."""
    states, table = real_data.output_layer(1024)
    searched, multiplied = tm.put(table).T, tm.put(table[::-1]).T
    heading(f"Embedded: distilgpt2's output layer, {len(table):,} x {table.shape[1]}")
    for count in (1, 128):
        rival = {"our full product": _varied(lambda batch: batch @ multiplied, states, count)}
        check(tm.topk(states[:count], searched, 50)[0], np.sort(states[:count] @ multiplied)[:, :-51:-1], 0)
        for k in (1, 50):
            ours = _varied(lambda batch, k=k: tm.topk(batch, searched, k), states, count)
            row(f"top {k}, {count} real hidden states", race(ours, rival, rounds=5), 1.5)


def one_form(tm: tilemul.Embedded) -> None:
    """On lines that differ by less than an 8-bit copy can tell, so that no bound rules anything out."""
    table = 1 + normal(100_000, 384) / 10_000
    searched, multiplied, queries = tm.put(table).T, tm.put(table[::-1]).T, normal(1024, 384)
    heading("Embedded: a search that cannot prune, and a product with a searched matrix, 100,000 x 384")
    for count in (1, 16, 128):
        rival = {"our product with panels": _varied(lambda batch: batch @ multiplied, queries, count)}
        check(tm.topk(queries[:count], searched, _K)[0][:, 0], (queries[:count] @ multiplied).max(axis=1), 0)
        ours = _varied(lambda batch: tm.topk(batch, searched, _K), queries, count)
        row(f"top {_K}, {count} queries", race(ours, rival, rounds=5), 0.9)
        ours = _varied(lambda batch: batch @ searched, queries, count)
        row(f"the full product, {count} rows", race(ours, rival, rounds=5), None)


SUITES = {
    suite.__name__: suite
    for suite in (search, more_neighbours, assignment, newest_bytes, recall, logits, one_form)
}
CONTEXT = embedded_at_equal_threads
