"""BM25 over shards of word lists: the native search (`_c/multiply/words.c`), and its specification."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.binding import Pool, bind_mask
from tilemul_workers._engine.native import address, ffi, lib
from tilemul_workers._engine.word_lists import WordLists
from tilemul_workers._ops.mask import Mask

K1, B = 1.2, 0.75


class LiveLists:
    """Word lists, and which of their lines count. None stands for all."""

    def __init__(self, lists: WordLists, live: Array | None) -> None:
        self.lists, self.live = lists, live
        self.texts = int(np.count_nonzero(lists.has_text if live is None else lists.has_text & live))
        self.words = int((lists.lengths if live is None else lists.lengths * live).sum(dtype=np.float64))
        if lib:
            self._live_counts = np.zeros(0 if live is None else len(lists.words), np.uint32)
            arrays = lists.directory, lists.words, lists.starts, lists.lines, lists.counts, lists.lengths
            marks = [] if live is None else [live, self._live_counts]
            sizes = len(lists.lengths), lists.shift, lists.common_lines
            pointers = map(address, [*arrays, *lists.peaks, *lists.bitmaps, *marks])
            self.native = ffi.new("tm_word_lists *", [*sizes, *pointers])


class WordShard(NamedTuple):
    lines: LiveLists
    first_column: int
    columns: Array | None = None  # each line's, from the first; without it, they follow each other


class Ranked(NamedTuple):
    """Each query's best scores and their columns, padded with -1, and how many lines were scored."""

    scores: Array
    columns: Array
    scored: int


class Corpus:
    """Shards that are scored as one: by the number and the mean length of all their live texts."""

    def __init__(self, shards: Sequence[WordShard], columns: int) -> None:
        shards = [x if x.columns is None else x._replace(columns=x.columns.astype(np.int64)) for x in shards]
        self._shards, self._columns = shards, columns
        self._texts, words = sum([x.lines.texts for x in shards]), sum([x.lines.words for x in shards])
        self._floor, self._slope = K1 * (1 - B), K1 * B * self._texts / max(words, 1)
        if lib:
            self._native_shards = ffi.new(
                "tm_word_shard[]",
                [(x.native, first, ffi.NULL if own is None else address(own)) for x, first, own in shards],
            )
            self._native = ffi.new(
                "tm_corpus *", (self._native_shards, len(shards), self._texts, self._floor, self._slope)
            )

    def search(
        self, pool: Pool, queries: Sequence[Sequence[int]], k: int, threshold: float, mask: Mask | None
    ) -> Ranked:
        """A query is its words' hashes, as int64. `threshold` is a float32. There is a query, and k > 0."""
        if not lib:
            return self.reference(queries, k, threshold, mask)
        indptr = ffi.new("int64_t[]", list(itertools.accumulate(map(len, queries), initial=0)))
        words = ffi.new("int64_t[]", list(itertools.chain.from_iterable(queries)))
        job = ffi.new("tm_word_queries *", (len(queries), indptr, ffi.cast("void *", words), k, threshold))
        scores, columns = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
        job.scores, job.columns = address(scores), address(columns)
        mask = mask and mask.whole(len(queries), self._columns)
        _in_use = mask and bind_mask(job.mask, mask, len(queries))
        if lib.tm_search_words(pool.native, self._native, job):
            raise MemoryError
        return Ranked(scores, columns, job.scored)

    def reference(
        self, queries: Sequence[Sequence[int]], k: int, threshold: float, mask: Mask | None
    ) -> Ranked:
        """The same in plain NumPy, with no pruning. It also serves without kernels."""
        scores, columns = np.full((len(queries), k), np.nan, np.float32), np.full((len(queries), k), -1)
        scored = 0
        for row, words in enumerate(queries):
            sums = np.zeros(self._columns, np.float32)
            terms = [(*self._postings(word), repeats) for word, repeats in Counter(words).items()]
            for found, weights, repeats in sorted(terms, key=lambda term: len(term[0])):
                idf = math.log1p((self._texts - len(found) + 0.5) / (len(found) + 0.5))
                sums[found] += np.float32(repeats * idf) * weights
            scored += int(np.count_nonzero(sums))
            if mask:
                sums *= mask.part(slice(row, row + 1), slice(0, len(sums))).allowed(1, len(sums))[0]
            hits = np.flatnonzero((sums > 0) & (sums >= threshold))
            best = hits[(-sums[hits]).argsort(kind="stable")[:k]]
            scores[row, : len(best)], columns[row, : len(best)] = sums[best], best
        return Ranked(scores, columns, scored)

    def _postings(self, word: int) -> tuple[Array, Array]:
        """The live columns that hold a word, and its weight in each, before its idf."""
        columns, weights, wanted = [], [], np.uint64(word % 2**64)
        for lines, first, own in self._shards:
            lists, live = lines.lists, lines.live
            keys = lists.words.searchsorted(wanted), lists.words.searchsorted(wanted, "right")
            postings = np.arange(lists.starts[keys[0]], lists.starts[keys[1]])
            postings = postings if live is None else postings[live[lists.lines[postings]]]
            found, counts = lists.lines[postings], lists.counts[postings]
            columns.append((found if own is None else own[found]).astype(np.int64) + first)
            weights.append(counts / (counts + (self._floor + self._slope * lists.lengths[found])))
        return np.concatenate(columns), np.concatenate(weights)
