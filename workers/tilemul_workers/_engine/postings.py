"""The packed forms of sparse times sparse: for each term, which is an index of depth, a list of its lines.

    postings     each list rises by line, and holds the values
    ranked       each list falls by the bound of `_c/multiply/prune.inc`; the lines follow, for exact scores
    unit_ranked  the same, with the bounds of lines scaled to unit length, for a cosine

`starts` says where each term's list begins. In a shard far deeper than it has entries, as with hashed
features, 2**shift terms share a start, and `terms` tells their postings apart. So no size follows the depth.
"""

from typing import TYPE_CHECKING

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.sparse import transposed
from tilemul_workers._engine.native import address, lib

if TYPE_CHECKING:
    from tilemul_workers._engine.forms import CsrRows, ForEach, PartTypes, ShardLayout

_SPARE_POSTINGS = 32  # pruning reads whole batches: TM_POSTING_BATCH


def term_shift(layout: "ShardLayout") -> int:
    return (layout.depth // max(layout.nonzeros, 4096)).bit_length()


def _directory_parts(layout: "ShardLayout") -> "PartTypes":
    shift = term_shift(layout)
    terms: PartTypes = {"terms": ("int32", (layout.nonzeros,))} if shift else {}
    return {"starts": ("int64", ((layout.depth >> shift) + 2,)), **terms}


def _own_entries(lines: "CsrRows") -> tuple[Array, Array, Array]:
    entries = slice(lines.indptr[0], lines.indptr[-1])
    return lines.data[entries], lines.indices[entries], lines.indptr - lines.indptr[0]


def _line_of_entries(indptr: Array) -> Array:
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))


def _fill_directory(layout: "ShardLayout", shard: Array, terms: Array) -> Array | None:
    """Fills `starts`. Where terms share a start, returns the entries' order by term and line."""
    starts, shift = layout.view(shard, "starts"), term_shift(layout)
    starts[0], starts[1:] = 0, np.bincount(terms >> shift, minlength=len(starts) - 1).cumsum()
    if not shift:
        return None
    keys = np.sort(terms.astype(np.int64) << 32 | np.arange(len(terms)))
    layout.view(shard, "terms")[:] = keys >> 32
    return keys & 0xFFFF_FFFF


def postings_parts(layout: "ShardLayout") -> "PartTypes":
    entries = (layout.nonzeros,)
    return _directory_parts(layout) | {"lines": ("int32", entries), "values": (layout.dtype, entries)}


def fill_postings(layout: "ShardLayout", shard: Array, lines: "CsrRows", each: "ForEach") -> None:
    values, terms, indptr = _own_entries(lines)
    order = _fill_directory(layout, shard, terms)
    if order is None:
        by_term = transposed(Csr(values, terms, indptr, (layout.lines, layout.depth)))
        listed, values = by_term.indices, by_term.data
    else:
        listed, values = _line_of_entries(indptr)[order], values[order]
    layout.view(shard, "lines")[:], layout.view(shard, "values")[:] = listed, values


def read_postings(layout: "ShardLayout", shard: Array) -> tuple[Array, Array, Array]:
    """Reads each posting's term, line and value, in order of term."""
    terms = (
        layout.view(shard, "terms") if term_shift(layout) else _line_of_entries(layout.view(shard, "starts"))
    )
    return terms, layout.view(shard, "lines"), layout.view(shard, "values")


def ranked_parts(layout: "ShardLayout") -> "PartTypes":
    padded = layout.nonzeros + _SPARE_POSTINGS
    return _directory_parts(layout) | {
        "peaks": ("float32", (layout.nonzeros if term_shift(layout) else layout.depth,)),
        "lines": ("int32", (padded,)),
        "rounded": ("float32", (padded,)),
        "rests": ("float32", (padded,)),
        "signatures": ("uint32", (2, padded)),
        "indptr": ("int64", (layout.lines + 1,)),
        "entries": (f"int32,{layout.dtype}", (layout.nonzeros,)),
    }


def fill_ranked(
    layout: "ShardLayout", shard: Array, lines: "CsrRows", each: "ForEach", *, unit: bool = False
) -> None:
    values, keys, indptr = _own_entries(lines)
    count, peaks, entries = len(keys), layout.view(shard, "peaks"), layout.view(shard, "entries")
    by_term = _fill_directory(layout, shard, keys)
    if by_term is not None:  # a list's key is then where it starts
        terms, keys = layout.view(shard, "terms"), np.empty(count, np.int32)
        keys[by_term] = np.searchsorted(terms, terms)
    keys = np.require(keys, requirements=("C", "A"))
    entries["f0"], entries["f1"], layout.view(shard, "indptr")[:] = keys, values, indptr

    listed, reals = _line_of_entries(indptr), entries["f1"].astype(np.float64)
    if unit:
        norms = np.sqrt(np.bincount(listed, np.square(reals), layout.lines))
        reals /= np.where(norms > 0, norms, 1)[listed]
    lengths, scratch = np.bincount(keys, minlength=len(peaks)), np.empty(np.diff(indptr).max(), np.uint64)
    rounded, rests, signatures = (
        reals.astype(np.float32),
        np.empty(count, np.float32),
        np.empty(count, np.uint64),
    )
    arrays = indptr, keys, reals, lengths, scratch, rests, signatures
    lib.tm_describe_postings(layout.lines, *map(address, arrays))

    # The bits of a positive float order as it does.
    order = (keys.astype(np.int64) << 32 | ~(rounded * rounded + rests * rests).view(np.uint32)).argsort()
    low, high = layout.view(shard, "signatures")
    targets = [low, high, *(layout.view(shard, name) for name in ("lines", "rounded", "rests"))]
    sources = [signatures.astype(np.uint32), (signatures >> 32).astype(np.uint32), listed, rounded, rests]

    def fill(part: int) -> None:
        targets[part][:count], targets[part][count:] = sources[part][order], 0

    each(fill, range(len(targets)))
    peaks[:], used = 0, np.flatnonzero(lengths)
    peaks[used] = np.maximum.reduceat(np.abs(targets[3][:count]), (lengths.cumsum() - lengths)[used])
