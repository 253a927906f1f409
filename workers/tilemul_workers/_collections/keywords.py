"""The keyword index: each segment's word lists, made from its text field on first use, and never stored.

So a new release of Unicode or of a stemmer cannot leave an index that disagrees with its queries.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilemul._contract.collections import CollectionSettings
from tilemul._contract.dtypes import Array
from tilemul_workers._collections.fields import field_runs
from tilemul_workers._collections.segment import LabelledRows, Segment
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._collections.words import words_of
from tilemul_workers._engine.binding import Pool
from tilemul_workers._engine.word_lists import WordLists
from tilemul_workers._engine.word_search import Corpus, LiveLists, WordShard
from tilemul_workers._ops.mask import Mask

_QUERIES_AT_ONCE = 512  # a search can be stopped between such runs


def _text_of(value: Any) -> str | None:
    """A string, or the strings of a list. Any other value is no text."""
    if isinstance(value, list):
        texts = [text for text in map(_text_of, value) if text is not None]
        return "\n".join(texts) if texts else None
    return value if isinstance(value, str) else None


def _indexed(values: list[Any], language: str | None) -> WordLists:
    texts = [value if type(value) is str else _text_of(value) for value in values]
    words = words_of([text or "" for text in texts], language)
    lengths = np.fromiter(map(len, words), np.int64, len(words))
    hashes = np.fromiter(map(hash, itertools.chain.from_iterable(words)), np.int64, lengths.sum())
    return WordLists.of(hashes.view(np.uint64), lengths, np.array([text is not None for text in texts]))


def _lists_of(rows: LabelledRows, live: Array | None, settings: CollectionSettings) -> LiveLists:
    """Some rows' word lists. A segment that has grown has its first rows' lists, and reads the rest."""
    known = rows.known_words
    if known is None or len(known.lists.lengths) < rows.rows:
        with rows.parsing:
            known = rows.known_words
            if (done := len(known.lists.lengths) if known else 0) < rows.rows:
                runs = field_runs(rows, settings.text_field or "", done)
                lists = [*([known.lists] if known else []), *(_indexed(x, settings.language) for x in runs)]
                known = rows.known_words = LiveLists(WordLists.joined(lists), live)
    assert known is not None
    if known.live is not live and (
        known.live is None or live is None or not np.array_equal(known.live, live)
    ):
        known = rows.known_words = LiveLists(known.lists, live)
    return known


def shards_of(part: Part, settings: CollectionSettings, first_column: int = 0) -> list[WordShard]:
    """A part's word lists. A text that has been revised counts in its last revision alone."""
    live, shards = part.live, []
    if part.revisions.touch(settings.text_field or ""):
        live = part.mask().copy()
        for run in reversed(part.revisions.runs):
            rows = run.labels.offsets
            shards.append(WordShard(_lists_of(run, live[rows], settings), first_column, rows))
            live[rows] = False
    return [WordShard(_lists_of(part.segment, live, settings), first_column), *shards]


def carry_over(run: Snapshot, merged: Segment, settings: CollectionSettings) -> None:
    """Gives the segment that a run was merged into its lists, if the run has been searched."""
    if not any(part.segment.known_words for part in run.parts):
        return
    if any(part.revisions.touch(settings.text_field or "") for part in run.parts):
        _lists_of(merged, None, settings)
        return
    lists = [(_lists_of(part.segment, part.live, settings).lists, part.live) for part in run.parts]
    joined = WordLists.joined([own if live is None else own.kept(live) for own, live in lists])
    merged.known_words = LiveLists(joined, None)


def _corpus(snapshot: Snapshot, settings: CollectionSettings) -> Corpus:
    if (corpus := snapshot.derived.get(Corpus)) is None:
        parts = zip(snapshot.parts, snapshot.edges, strict=False)
        shards = [shard for part, at in parts for shard in shards_of(part, settings, at)]
        corpus = snapshot.derived[Corpus] = Corpus(shards, snapshot.edges[-1])
    assert isinstance(corpus, Corpus)
    return corpus


def _least_float32(threshold: float) -> float:
    """Rounds a threshold up to a float32 that is not negative."""
    with np.errstate(over="ignore"):
        rounded = np.float32(max(threshold, 0))
    return float(rounded if float(rounded) >= threshold else np.nextafter(rounded, np.float32(np.inf)))


def best(
    pool: Pool,
    snapshot: Snapshot,
    settings: CollectionSettings,
    texts: Sequence[str],
    k: int,
    threshold: float | None,
    mask: Mask | None,
    check_wanted: Callable[[], None],
) -> tuple[Array, Array]:
    """Each text's best BM25 scores and their positions, padded with -1. The snapshot has a live row."""
    corpus, k = _corpus(snapshot, settings), min(k, snapshot.live_rows)
    least, found = _least_float32(threshold) if threshold else 0, []
    for start in range(0, len(texts), _QUERIES_AT_ONCE):
        check_wanted()
        run = slice(start, min(start + _QUERIES_AT_ONCE, len(texts)))
        queries = [list(map(hash, words)) for words in words_of(texts[run], settings.language)]
        own = mask and (mask if len(queries) == len(texts) else mask.part(run, slice(0, snapshot.edges[-1])))
        found.append(corpus.search(pool, queries, k, least, own))
    if len(found) == 1:
        return found[0].scores, found[0].columns
    return np.concatenate([x.scores for x in found]), np.concatenate([x.columns for x in found])
