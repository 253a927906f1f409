"""Turns one plan's tiles into its result as they arrive, in any order."""

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._planning.plan import Plan, TileBounds
from tilemul_workers._product.epilogue import finish
from tilemul_workers._product.outputs import Arrays, Extent
from tilemul_workers._product.product import Product


class _SplitSum:
    """One tile's groups of depth, added in order from +0 whenever they come."""

    def __init__(self) -> None:
        self.total: Array | int = 0
        self.added = 0
        self._early: dict[int, Array] = {}

    def add(self, group: int, sums: Array) -> None:
        self._early[group] = sums
        with np.errstate(all="ignore"):
            while self.added in self._early:
                self.total = self.total + self._early.pop(self.added)
                self.added += 1


class Assembly:
    """Adds up the parts of a split depth, and hands whole tiles to the output kind's joiner."""

    def __init__(self, product: Product, plan: Plan, out: Arrays) -> None:
        self._plan, self._epilogue = plan, product.epilogue
        self._joiner = plan.output_kind.joiner(out, product.columns, product.epilogue.out_dtype)
        self._split: dict[Extent, _SplitSum] = {}
        self.finish = self._joiner.finish

    def target(self, bounds: TileBounds) -> Array | None:
        """Where the tile may be written directly, if anywhere."""
        return self._joiner.target(self._plan.extent(bounds)) if self._plan.groups == 1 else None

    def add(self, bounds: TileBounds, arrays: Arrays) -> None:
        top, bottom, left, right = extent = self._plan.extent(bounds)
        if self._plan.groups > 1:
            split = self._split.setdefault(extent, _SplitSum())
            split.add(bounds.group, arrays["result"])
            if split.added < self._plan.groups:
                return
            epilogue = self._epilogue.part(slice(top, bottom), slice(left, right))
            arrays = self._plan.output_kind.select(
                finish(np.asarray(self._split.pop(extent).total), epilogue)
            )
        self._joiner.add(extent, arrays)
