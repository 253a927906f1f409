"""Turns one plan's tiles into its result as they arrive, in any order."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.raw import Allocate
from tilemul_workers._engine.tile import PASSES
from tilemul_workers._operands.side import Conversion, Side
from tilemul_workers._ops.distances import distances
from tilemul_workers._ops.epilogue import Epilogue, finish
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, ArrayType, Extent, Joiner, OutputKind, Result, ResultSpace
from tilemul_workers._planning.plan import ExecutionPlan, TileBounds
from tilemul_workers._product.product import Product


@dataclass
class _SplitSum:
    total: Array | int = 0
    added: int = 0
    early: dict[int, Array] = field(default_factory=dict)


class SplitSums:
    """Adds each tile's groups of depth in order from +0, whenever they come."""

    def __init__(self, groups: int) -> None:
        self._groups, self._tiles = groups, defaultdict[Extent, _SplitSum](_SplitSum)

    def add(self, extent: Extent, group: int, sums: Array) -> Array | None:
        """The tile's whole sums, once it has all its groups."""
        tile = self._tiles[extent]
        tile.early[group] = sums
        with np.errstate(all="ignore"):
            while tile.added in tile.early:
                tile.total = tile.total + tile.early.pop(tile.added)
                tile.added += 1
        return np.asarray(self._tiles.pop(extent).total) if tile.added == self._groups else None


def output_of(sums: Array, epilogue: Epilogue, mask: Mask | None, kind: OutputKind) -> Arrays:
    """A tile's output, from its whole sums and its own part of the epilogue and the mask."""
    scores = finish(sums, epilogue)
    return kind.select(scores, mask.allowed(*scores.shape) if mask else None)


def _distances(product: Product, sums: Array, top: int, left: int) -> Array:
    """The distances for the sums of a tile whose first row and column are these."""

    def line(side: Side[Any], at: int) -> Array:
        picked = side.narrowed_to(np.array([at]) if side.picked is None else side.picked[[at]])
        return np.ravel(np.asarray(picked.read_all(Conversion(sums.dtype.name))))

    return distances(sums, lambda row, column: line(product.a, top + row) - line(product.b, left + column))


def joiner_of(product: Product, out: Arrays, allocate: Allocate, expected_entries: int = 0) -> Joiner:
    rows, first = product.items * product.a.lines, next(iter(product.outputs.values()))
    first = first._replace(shape=(rows, *first.shape[-1:]))
    space = ResultSpace(
        product.as_matrices(out),
        first,
        allocate,
        product.max_result_bytes,
        product.b.picked,
        expected_entries,
    )
    return product.output_kind.joiner(ArrayType((rows, product.b.lines), product.epilogue.out_dtype), space)


def from_one_tile(product: Product, arrays: Arrays, out: Arrays | None) -> Result:
    """A product's result, from a tile that covers all of it."""
    kind = product.output_kind
    if out is None and not kind.sparse and product.b.picked is None:
        return kind.whole(arrays, product.shape, product.signature.dtype)  # type: ignore[return-value]
    if out is None or kind.selects or kind.mirrored:  # every score was written to `out` already
        joiner = joiner_of(product, out := out or product.allocate(), np.empty)
        joiner.add((0, product.items * product.a.lines, 0, product.b.lines), arrays)
        return {**out, **joiner.finish()}
    return {**out}


class Assembly:
    """Adds up the parts of a split depth, and hands whole tiles to the output kind's joiner."""

    def __init__(self, plan: ExecutionPlan, out: Arrays, allocate: Allocate) -> None:
        entries = int(plan.row_work.held[-1]) if plan.row_work else 0
        self._plan, self._joiner = plan, joiner_of(plan.product, out, allocate, entries)
        self._split = SplitSums(plan.groups)
        self.passes: Array | None = None  # of all the tiles of a scan
        self.expect, self.finish = self._joiner.expect, self._joiner.finish

    def target(self, bounds: TileBounds) -> Array | None:
        """Where the tile may be written directly, if anywhere."""
        return self._joiner.target(self._plan.extent(bounds)) if self._plan.groups == 1 else None

    def add(self, bounds: TileBounds, arrays: Arrays) -> None:
        top, bottom, left, right = extent = self._plan.extent(bounds)
        if (passes := arrays.pop(PASSES, None)) is not None:
            self.passes = passes if self.passes is None else self.passes + passes
        if self._plan.groups > 1:
            if (sums := self._split.add(extent, bounds.group, arrays["result"])) is None:
                return
            epilogue = self._plan.epilogue.transposed() if self._plan.transposed else self._plan.epilogue
            if epilogue.takes_root:
                sums = _distances(self._plan.product, sums, top, left)
            epilogue = epilogue.part(slice(top, bottom), slice(left, right))
            arrays = output_of(sums, epilogue, self._plan.mask_of(bounds), self._plan.product.output_kind)
        self._joiner.add(extent, arrays)
