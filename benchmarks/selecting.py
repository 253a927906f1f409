"""Selecting from dense products, embedded, on real embeddings. Each row checks its results."""

import itertools
import subprocess
import sys

import numpy as np
import scipy.sparse

import tilemul
from benchmarks import real_data
from benchmarks.hardware import THREADS
from benchmarks.harness import check, heading, race, row
from tilemul_workers._engine.native import FEATURES

_ROWS = 100_000
_SHARE = 1 if FEATURES & {"avx512_vnni", "avx_vnni"} else 2 / 3  # of each dense goal

_PEAK = """
import numpy, resource, tilemul
x = numpy.random.default_rng(0).standard_normal(({rows}, 32), numpy.float32)
with tilemul.embedded() as tm:
    stored = tm.put(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    found = tm.matmul(stored, stored.T, metric="cosine", threshold=0.8, pairs="upper")
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(found.nnz, growth >> 10, tm.cache().bytes >> 20)
"""


def _flat_index(corpus: np.ndarray):
    import faiss

    faiss.omp_set_num_threads(THREADS)
    index = faiss.IndexFlatIP(corpus.shape[1])
    index.add(corpus)
    return index


def _timed_once(case: str, ours, rivals: dict, goal: float, agree) -> None:
    """For calls that take many seconds, the one round's results are also the ones that are checked."""
    results = {}
    keeping = {
        name: lambda name=name, call=call: results.update({name: call()})
        for name, call in {"ours": ours, **rivals}.items()
    }
    row(case, race(keeping.pop("ours"), keeping, 1), round(goal * _SHARE, 2))
    for name in rivals:
        agree(results["ours"], results[name])


def graph(tm: tilemul.Embedded) -> None:
    from sklearn.neighbors import NearestNeighbors

    heading(f"Embedded: {_ROWS:,} embeddings against themselves, with the storing and packing")
    corpus = real_data.embeddings()[:_ROWS]
    index, brute = (
        _flat_index(corpus),
        NearestNeighbors(n_neighbors=15, algorithm="brute", n_jobs=THREADS).fit(corpus),
    )

    def cold(**options):
        tm.clear_cache()
        stored = tm.put(corpus)
        return tm.matmul(stored, stored.T, **options)

    rivals = {
        "FAISS": lambda: index.search(corpus, 15)[0],
        "scikit-learn": lambda: 1 - brute.kneighbors(corpus)[0] ** 2 / 2,
    }
    _timed_once("15 neighbours of each", lambda: cold(top_k=15)[0], rivals, 4, check)
    _timed_once(
        "all pairs above cosine 0.9",
        lambda: cold(metric="cosine", threshold=0.9).nnz,
        {"FAISS range search": lambda: len(index.range_search(corpus, 0.9)[1])},
        6,
        check,
    )


def masks(tm: tilemul.Embedded) -> None:
    import faiss

    everything, random = real_data.embeddings(), np.random.default_rng(0)
    corpus, held_out = everything[:_ROWS], random.permutation(everything[_ROWS:])
    heading(f"Embedded: masks and metrics on {_ROWS:,} stored embeddings")
    stored, index = tm.put(corpus).T, _flat_index(corpus)

    def varied(count: int):
        batches = itertools.cycle(np.split(held_out[: 16 * count], 16))
        return lambda: next(batches)

    queries = varied(16)
    for share in (0.01, 0.1, 0.5):
        allow = random.random(_ROWS) < share
        bitmap = np.packbits(allow, bitorder="little")
        only = faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bitmap))
        check(
            tm.topk(held_out[:16], stored, 10, allow=allow)[0],
            index.search(held_out[:16], 10, params=only)[0],
        )
        outcome = race(
            lambda allow=allow: tm.topk(queries(), stored, 10, allow=allow),
            {"FAISS with a bitmap": lambda only=only: index.search(queries(), 10, params=only)},
        )
        row(f"top 10 with {share:.0%} allowed, 16 queries", outcome, round(3 * _SHARE, 2))

    for count in (16, 256):
        queries, plain = varied(count), tm.topk(held_out[:count], stored, 20)
        # Half of each row's exclusions are among its best, as items that a user has seen would be.
        seen = np.hstack([tm.topk(held_out[:count], stored, 50)[1], random.integers(0, _ROWS, (count, 50))])
        exclude = scipy.sparse.csr_array(
            (np.ones(seen.size), seen.ravel(), np.arange(count + 1) * 100), (count, _ROWS)
        )
        exclude.sum_duplicates()
        check(tm.topk(held_out[:count], stored, 20, metric="cosine")[0], plain[0])
        check(1 - tm.topk(held_out[:count], stored, 20, metric="euclidean")[0] ** 2 / 2, plain[0])
        for case, options, ask in [
            ("100 exclusions a row", {"exclude": exclude}, lambda count=count: held_out[:count]),
            ("cosine", {"metric": "cosine"}, queries),
            ("Euclidean", {"metric": "euclidean"}, queries),
        ]:
            outcome = race(
                lambda ask=ask, options=options: tm.topk(ask(), stored, 20, **options),
                {"our plain top-k": lambda ask=ask: tm.topk(ask(), stored, 20)},
            )
            row(f"top 20, {count} queries, {case}", outcome, 0.85)


def pair_memory(_: tilemul.Embedded) -> None:
    print("\n## All pairs above cosine 0.8, of Gaussian rows 32 wide\n")
    print("| rows | pairs found | growth of peak memory | of which the cache |\n|---|---|---|---|")
    for rows in (40_000, 400_000):
        said = subprocess.run(
            [sys.executable, "-c", _PEAK.format(rows=rows)], capture_output=True, check=True
        )
        pairs, peak, cache = map(int, said.stdout.split())
        print(f"| {rows:,} | {pairs:,} | {peak} MiB | {cache} MiB |", flush=True)


SUITES = {suite.__name__: suite for suite in (graph, masks, pair_memory)}
CONTEXT = tilemul.embedded
