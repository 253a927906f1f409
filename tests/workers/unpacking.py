"""Reads back the packed forms that only C and CUDA read in the product."""

from typing import NamedTuple

import numpy as np

from tilemul_workers._engine import forms
from tilemul_workers._engine.gpu_forms import _in_fragment_order
from tilemul_workers._engine.native import lib
from tilemul_workers._engine.postings import _line_of_entries, term_shift
from tilemul_workers._engine.rounding import ceil_div

_HEADER = np.dtype([("kind", "u1"), ("is_uniform", "u1"), ("line", "u2"), ("index", "i4"), ("count", "i8")])


class Piece(NamedTuple):
    """Some entries of a band, as a kernel meets them."""

    is_diagonal: bool
    lines: np.ndarray
    indices: np.ndarray
    values: np.ndarray  # only one, if all are equal


def pieces(layout, shard):
    """A shard's pieces that hold entries, in order."""
    for band, first in enumerate(range(0, layout.lines, layout.panel_lines)):
        at = int(np.frombuffer(shard, np.int64, 1, 8 * band)[0])
        while (header := np.frombuffer(shard, _HEADER, 1, at)[0])["kind"] != lib.TM_END:
            kind, is_uniform, line, index, count = header.item()
            at += _HEADER.itemsize
            if kind == lib.TM_CLEAR:
                continue
            values = np.frombuffer(shard, layout.dtype, 1 if is_uniform else count, at)
            places = np.frombuffer(shard, np.uint16, 2 * count * (kind == lib.TM_SCATTER), at + values.nbytes)
            at += ceil_div(values.nbytes + places.nbytes, 8) * 8
            lines, indices = (
                places.reshape(-1, 2).T.astype(np.int64) if places.size else [np.arange(count)] * 2
            )
            yield Piece(kind == lib.TM_DIAGONAL, first + line + lines, index + indices, values)


def _read_bands(layout, shard):
    """The lines' values, indices and `indptr`."""
    found = [np.broadcast_arrays(*piece[1:]) for piece in pieces(layout, shard)]
    nothing = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, layout.dtype)
    lines, indices, values = map(np.concatenate, zip(nothing, *found, strict=True))
    order = np.argsort(lines, kind="stable")
    return (
        values[order],
        indices[order].astype(np.int32),
        lines[order].searchsorted(np.arange(layout.lines + 1)),
    )


def _read_ranked(layout, shard):
    """Each entry's term, line and value, in order of line."""
    entries = layout.view(shard, "entries")
    terms = layout.view(shard, "terms")[entries["f0"]] if term_shift(layout) else entries["f0"]
    return terms, _line_of_entries(layout.view(shard, "indptr")), entries["f1"]


def _read_rows(layout, shard):
    return layout.view(shard, "rows")[:, : layout.depth]


def _read_fragments(layout, shard):
    fragments = layout.view(shard, "fragments")
    words = _in_fragment_order(rows := np.empty_like(fragments))
    words[...] = fragments.view(np.int32).reshape(words.shape)
    return rows[: layout.lines, : layout.depth]


_READERS = {
    "bands": _read_bands,
    "ranked": _read_ranked,
    "unit_ranked": _read_ranked,
    "gpu_rows": _read_rows,
    "gpu_scan": _read_rows,
    "gpu_fragments": _read_fragments,
}


def unpack_shard(layout, shard):
    return _READERS.get(layout.form, forms.unpack_shard)(layout, shard)
