"""Sparse times sparse, embedded, on real text. Every index is built beforehand, and results are checked."""

import functools

import numpy as np
import scipy.sparse

import tilemul
from benchmarks import peers, real_data
from benchmarks.hardware import THREADS
from benchmarks.harness import check, heading, race, row

_K, _ROUNDS = 10, 5


@functools.cache
def trigrams() -> scipy.sparse.csr_matrix:
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3), dtype=np.float32)
    return vectorizer.fit_transform(real_data.names()).sorted_indices()


def _best(found: scipy.sparse.csr_matrix, above: float) -> np.ndarray:
    """Each row's scores, falling and padded with zeros. Rounding decides at the threshold, so those go."""
    scores, counts = np.zeros((found.shape[0], _K)), np.diff(found.indptr)
    scores[np.arange(_K) < counts[:, None]] = np.where(
        found.data > above + 1e-4, found.data - above - 1e-4, 0
    )
    return -np.sort(-scores)


def name_cases(tm: tilemul.Embedded):
    import sp_matmul_rs
    import sparse_dot_topn

    names = trigrams()
    queries, stored, by_term = names[::7], tm.put(names), names.T.tocsr()
    for threshold, goal in ((None, 1.5), (0.8, 8)):
        ours = functools.partial(
            tm.matmul, queries, stored.T, top_k=_K, threshold=threshold, sparse_result=True
        )
        rivals = {
            module.__name__: functools.partial(
                module.sp_matmul_topn, queries, by_term, _K, threshold=threshold, n_threads=THREADS
            )
            for module in (sp_matmul_rs, sparse_dot_topn)
        }
        for call in rivals.values():
            check(_best(ours(), threshold or 0), _best(call(), threshold or 0))
        above = f" above {threshold}" if threshold else ""
        yield (
            f"trigrams of {queries.shape[0]:,} names in {names.shape[0]:,}, top {_K}{above}",
            ours,
            rivals,
            goal,
        )


def product_cases(tm: tilemul.Embedded):
    names, size = trigrams(), 200_000
    graph = scipy.sparse.random_array((size, size), density=10 / size, format="csr", dtype=np.float32, rng=0)
    for case, a, b in (("trigrams", names[::74], names.T.tocsr()), ("a random graph, squared", graph, graph)):
        ours = functools.partial(tm.matmul, a, tm.put(b))
        found = ours()
        for name, call, goal in (
            ("SciPy", functools.partial(a.__matmul__, b), 2),
            ("MKL", peers.mkl(a, b), 1),
        ):
            expected = call().sorted_indices()  # theirs are timed unsorted
            assert np.array_equal(found.indptr, expected.indptr)
            assert np.array_equal(found.indices, expected.indices)
            check(found.data, expected.data)
            yield f"whole product of {case}, {found.nnz:,} entries", ours, {name: call}, goal


def bm25_cases(tm: tilemul.Embedded):
    import bm25s

    tokens = bm25s.tokenize(real_data.entries(), stopwords="en", show_progress=False)
    index = bm25s.BM25(backend="numba")
    index.index(tokens, show_progress=False)
    parts = index.scores
    by_term = scipy.sparse.csr_array(
        (parts["data"], parts["indices"], parts["indptr"]),
        shape=(len(parts["indptr"]) - 1, parts["num_docs"]),
    )
    stored, asked = tm.put(by_term), [ids for ids in tokens.ids[::24] if ids]
    rows = np.repeat(np.arange(len(asked)), list(map(len, asked)))
    queries = scipy.sparse.csr_array(
        (np.ones(len(rows), np.float32), (rows, np.concatenate(asked))), shape=(len(asked), by_term.shape[0])
    )
    words = {number: word for word, number in tokens.vocab.items()}
    texts = [[words[number] for number in ids] for ids in asked]
    ours = functools.partial(tm.topk, queries, stored, _K)
    theirs = functools.partial(index.retrieve, texts, k=_K, n_threads=THREADS, show_progress=False)
    check(np.nan_to_num(ours()[0]), theirs().scores)
    yield (
        f"BM25, {len(asked):,} entries in {parts['num_docs']:,}, top {_K}",
        ours,
        {"bm25s, numba": theirs},
        2,
    )


def sparse_pairs(tm: tilemul.Embedded) -> None:
    heading("Embedded: sparse x sparse, with the right side stored")
    for cases in (name_cases, product_cases, bm25_cases):
        for case, ours, rivals, goal in cases(tm):
            row(case, race(ours, rivals, _ROUNDS), goal)


SUITES = {"sparse_pairs": sparse_pairs}
CONTEXT = functools.partial(tilemul.embedded, threads=THREADS)
