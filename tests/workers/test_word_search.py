"""The native keyword search gives its NumPy specification's bits, and skips most lines."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilemul._contract.csr import Csr
from tilemul_workers._engine.binding import Pool
from tilemul_workers._engine.word_lists import WordLists
from tilemul_workers._engine.word_search import Corpus, LiveLists, WordShard
from tilemul_workers._ops.mask import Mask

HASHES = np.random.default_rng(0).integers(-(2**63), 2**63, 5000)
HASHES[1:4] = 0, -1, HASHES[4] + 1


def words(rng, count):
    return HASHES[rng.zipf(1.15, count) % len(HASHES)]


def lists_of(rng, lines, longest):
    lengths = rng.integers(longest + 1, size=lines)
    has_text = (lengths > 0) | (rng.random(lines) < 0.5)
    return WordLists.of(words(rng, lengths.sum()).view(np.uint64), lengths, has_text)


@pytest.mark.parametrize("seed", range(6))
def test_pruning_changes_no_bit(seed):
    rng, shards, columns = np.random.default_rng(seed), [], 0
    for lines, longest in rng.permutation([(1, 0), (1, 3000), (64, 5), (700, 200), (9001, 20)]):
        lists, live = lists_of(rng, lines, longest), rng.random(lines) < 0.8 if rng.random() < 0.5 else None
        order = rng.permutation(lines)
        shards.append(
            WordShard(LiveLists(lists, live), columns, [None, order, order.astype(np.int32)][seed % 3])
        )
        columns += lines
    queries = [words(rng, count).tolist() for count in (0, 1, 1, 2, 2, 3, 5, 5, 8, 30, 400)] + [[12345]]
    ruled_out = np.tile(np.arange(0, columns, 7, np.int32), len(queries))
    indptr = np.arange(len(queries) + 1) * (len(ruled_out) // len(queries))
    exclude = Csr(np.ones(len(ruled_out), bool), ruled_out, indptr, (len(queries), columns))
    masks = Mask((rng.random(columns) < 0.02, None), np.arange(len(queries)) % 2, exclude)
    corpus, pool = Corpus(shards, columns), Pool(1 + seed % 2)
    for k, threshold, mask in [
        (1, 0, None),
        (10, 0, None),
        (10, 0, masks),
        (300, 1.5, None),
        (columns, 0, None),
    ]:
        found, expected = (
            corpus.search(pool, queries, k, threshold, mask),
            corpus.reference(queries, k, threshold, mask),
        )
        assert_array_equal(found.columns, expected.columns)
        assert_array_equal(found.scores, expected.scores)


def test_the_lists_of_common_words_are_left_unread():
    rng = np.random.default_rng(1)
    corpus = Corpus([WordShard(LiveLists(lists_of(rng, 20_000, 30), None), 0)], 20_000)
    queries = [[*HASHES[1:3].tolist(), int(rare)] for rare in HASHES[100:120]]
    assert (
        50 * corpus.search(Pool(1), queries, 10, 0, None).scored
        < corpus.reference(queries, 10, 0, None).scored
    )


def test_lists_that_are_cut_and_joined_equal_those_made_at_once():
    rng = np.random.default_rng(2)
    lengths, live = rng.integers(9, size=300), rng.random(300) < 0.6
    given, edges = words(rng, lengths.sum()).view(np.uint64), np.append(0, lengths.cumsum())
    live[100:110] = False
    parts = [
        WordLists.of(given[edges[a] : edges[b]], lengths[a:b], lengths[a:b] > 0).kept(live[a:b])
        for a, b in [(0, 100), (100, 110), (110, 300)]
    ]
    expected = WordLists.of(given[live.repeat(lengths)], lengths[live], lengths[live] > 0)
    for name, array in vars(WordLists.joined(parts)).items():
        assert_array_equal(array, getattr(expected, name), strict=True)
