"""Posting lists of words: which lines hold each word, and how often. They hold no weight, so none goes stale.

A word is its 64-bit hash. A posting costs 8 bytes, a distinct word about 32, and a line 5. A common word
also has a bitmap, at two bits a line, so that a search finds a line in its list at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._machine.cached import cached_property

_COMMON_SHARE, _LEAST_COMMON_LINES = 1 / 64, 64


@dataclass(frozen=True, eq=False)
class WordLists:
    """Word i is in `lines[starts[i]:starts[i + 1]]`, which rise, as often as `counts` says beside them."""

    words: Array  # uint64, rising
    starts: Array
    lines: Array  # int32
    counts: Array  # float32
    lengths: Array  # float32: each line's number of words
    has_text: Array  # for each line. One without is no text of the corpus, but an empty one is

    @classmethod
    def of(cls, words: Array, lengths: Array, has_text: Array) -> Self:
        """Indexes some lines' words, given end to end."""
        distinct, keys = np.unique(words, return_inverse=True)
        postings, counts = np.unique(keys << 32 | np.arange(len(lengths)).repeat(lengths), return_counts=True)
        starts = postings.searchsorted(np.arange(len(distinct) + 1) << 32)
        lines, counts = postings.astype(np.int32), counts.astype(np.float32)
        return cls(distinct, starts, lines, counts, lengths.astype(np.float32), has_text)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The lines of these parts, one after another."""
        if len(parts) == 1:
            return parts[0]
        words, keys = np.unique(np.concatenate([part.words for part in parts]), return_inverse=True)
        sizes = [np.diff(part.starts) for part in parts]
        starts = np.append(0, np.bincount(keys, np.concatenate(sizes)).astype(np.int64).cumsum())
        lines, counts = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
        free, first_line = starts[:-1].copy(), 0
        for part, size in zip(parts, sizes, strict=True):
            own, keys = keys[: len(size)], keys[len(size) :]
            places = (free[own] - part.starts[:-1]).repeat(size) + np.arange(len(part.lines))
            lines[places], counts[places] = part.lines + first_line, part.counts
            free[own] += size
            first_line += len(part.lengths)
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(words, starts, lines, counts, lengths, np.concatenate([part.has_text for part in parts]))

    def kept(self, live: Array) -> Self:
        """The marked lines alone."""
        is_kept = live[self.lines]
        sizes = np.add.reduceat(is_kept, self.starts[:-1], dtype=np.int64)
        return type(self)(
            self.words[sizes > 0],
            np.append(0, sizes[sizes > 0].cumsum()),
            (live.cumsum(dtype=np.int32) - 1)[self.lines[is_kept]],
            self.counts[is_kept],
            self.lengths[live],
            self.has_text[live],
        )

    @property
    def shift(self) -> int:
        return 64 - max(1, len(self.words).bit_length() - 1)

    @cached_property
    def directory(self) -> Array:
        """Where the words begin that have each value of `word >> shift`."""
        sizes = np.bincount((self.words >> self.shift).view(np.int64), minlength=2 ** (64 - self.shift))
        return np.append(0, sizes.cumsum()).astype(np.uint32)

    @cached_property
    def peaks(self) -> tuple[Array, Array]:
        """Each list's greatest count, and its least length per count. They bound its weights for any mean."""
        ratios, firsts = self.lengths[self.lines], self.starts[:-1]
        ratios /= self.counts
        return np.maximum.reduceat(self.counts, firsts), np.minimum.reduceat(ratios, firsts)

    @property
    def common_lines(self) -> int:
        """A word that so many lines hold is common."""
        return max(_LEAST_COMMON_LINES, int(len(self.lengths) * _COMMON_SHARE))

    @cached_property
    def bitmaps(self) -> tuple[Array, Array]:
        """Each common word's number, and by number, each 64 lines' bits with how many are set before them."""
        is_common, padded = np.diff(self.starts) >= self.common_lines, -(-len(self.lengths) // 64) * 64
        bitmaps = np.empty((np.count_nonzero(is_common), padded // 64, 2), np.uint64)
        for bitmap, key in zip(bitmaps, np.flatnonzero(is_common), strict=True):
            marks = np.zeros(padded, bool)
            marks[self.lines[self.starts[key] : self.starts[key + 1]]] = True
            bitmap[:, 0] = np.packbits(marks, bitorder="little").view("<u8")
        set_bits = np.bitwise_count(bitmaps[..., 0])
        bitmaps[..., 1] = set_bits.cumsum(axis=1) - set_bits
        return is_common.cumsum(dtype=np.int32) - 1, bitmaps
