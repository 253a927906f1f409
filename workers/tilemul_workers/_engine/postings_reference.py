"""Sparse times sparse in plain NumPy, a row at a time: the specification, and what serves without kernels.

NumPy has no fused multiply-add, so its float bits may differ from the kernels'.
"""

from collections.abc import Sequence

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.forms import CsrRows, unpack_shard
from tilemul_workers._engine.kernel_table import Kernel
from tilemul_workers._engine.postings_jobs import as_result
from tilemul_workers._engine.reference import finish_in_any_order, sums_dtype
from tilemul_workers._engine.tile import Tile, TileTooFull
from tilemul_workers._ops.outputs import Arrays
from tilemul_workers._ops.ranking import passing
from tilemul_workers._ops.threshold import Threshold
from tilemul_workers._ops.top_k import BLANK, TopK


class PostingsReferenceJob:
    """A tile of two sparse sides, bound on the NumPy device."""

    def __init__(self, kernel: Kernel, tile: Tile, shards: Sequence[Array], pool: object) -> None:
        self._wide = tile.wide
        self._lists = [unpack_shard(*each) for each in zip(tile.wide, shards, strict=True)]
        self._dtype = sums_dtype(kernel.scheme.sums, tile.epilogue)

    def _sums(self, terms: Array, weights: Array) -> tuple[Array, Array]:
        """The columns that share a term with a row, and their sums."""
        columns, products, first = [], [], 0
        for layout, (listed, lines, values) in zip(self._wide, self._lists, strict=True):
            starts = np.searchsorted(listed, terms)
            counts = np.searchsorted(listed, terms, "right") - starts
            postings = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
            columns.append(lines[postings] + first)
            products.append(
                np.repeat(weights, counts).astype(self._dtype) * values[postings].astype(self._dtype)
            )
            first += layout.lines
        candidates, places = np.unique(np.concatenate(columns), return_inverse=True)
        sums: Array = np.zeros(len(candidates), self._dtype)
        np.add.at(sums, places, np.concatenate(products))
        return candidates, sums

    def _kept(self, tile: Tile, narrow: CsrRows, row: int, kind: TopK | Threshold) -> tuple[Array, Array]:
        """A row's candidates that pass the mask and the threshold, and their scores."""
        entries, own = slice(*narrow.indptr[row : row + 2]), slice(row, row + 1)
        with np.errstate(all="ignore"):
            columns, sums = self._sums(narrow.indices[entries], narrow.data[entries])
        terms, width = entries.stop - entries.start, len(tile.columns)
        scores = finish_in_any_order(sums[None], tile.epilogue.part(own, columns), terms)
        allowed = tile.mask.part(own, slice(0, width)).allowed(1, width)[:, columns] if tile.mask else None
        kept = passing(scores, allowed, kind.threshold, largest=kind.largest)
        return (columns, scores[0]) if kept is None else (columns[kept[0]], scores[kept])

    def run(self, tile: Tile, buffers: Sequence[Array], out: Array | None = None) -> Arrays:
        kind, lines = tile.output_kind, tile.narrow_lines(buffers[0])
        assert isinstance(lines, CsrRows)
        assert isinstance(kind, TopK | Threshold)
        rows = (self._kept(tile, lines, row, kind) for row in range(len(tile.rows)))
        if isinstance(kind, TopK):
            k = kind.kept(len(tile.columns))
            blanks, zeros = np.full(k, BLANK), np.zeros(k, tile.epilogue.out_dtype)
            best = [kind.best(np.append(x, zeros)[None], np.append(at, blanks)[None]) for at, x in rows]
            return {name: np.vstack([row[name][:, :k] for row in best]) for name in ("values", "indices")}
        indptr, parts = [0], []
        for columns, scores in rows:
            indptr.append(indptr[-1] + len(columns))
            parts.append((columns.astype(np.int32), scores))
            if indptr[-1] > tile.room:
                raise TileTooFull(indptr[-1])
        indices, data = map(np.concatenate, zip(*parts, strict=True))
        return as_result(tile, {"indptr": np.array(indptr), "indices": indices, "data": data})
