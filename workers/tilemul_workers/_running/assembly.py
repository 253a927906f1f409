"""Writes tiles into the result as they arrive, in any order."""

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.tile import Tile
from tilemul_workers._planning.plan import Schedule
from tilemul_workers._planning.tiling import PlannedTile
from tilemul_workers._product.epilogue import Epilogue, finish
from tilemul_workers._product.outputs import best, worst_value
from tilemul_workers._running.run import Extent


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
    def __init__(self, schedule: Schedule, out: dict[str, Array]) -> None:
        self._schedule, self._work, self._out = schedule, schedule.work, out
        self._groups = len(schedule.wide.sharding.groups)
        self._split: dict[Extent, _SplitSum] = {}
        self._top_k = top_k = self._work.product.top_k
        self._merges = top_k is not None and len(schedule.tiles) > 1
        if top_k and self._merges:
            out["values"][...] = worst_value(out["values"].dtype, top_k)
            out["indices"][...] = np.iinfo(np.int64).max

    def _epilogue(self, planned: PlannedTile) -> Epilogue:
        rows, columns = planned.rows, planned.columns
        return self._work.epilogue.part(slice(rows.start, rows.stop), slice(columns.start, columns.stop))

    def tile(self, planned: PlannedTile, narrow: ShardLayout | None, threads: int) -> Tile:
        """What the engine is to do. Without a layout, the narrow buffer holds just the tile's rows."""
        work, product, wide = self._work, self._work.product, self._schedule.wide.sharding
        top = planned.rows.start - self._schedule.narrow.sharding.edges[planned.narrow] if narrow else 0
        left = planned.columns.start - wide.edges[planned.wide.start]
        epilogue = self._epilogue(planned)
        if self._groups > 1:
            epilogue = epilogue.sums_only(DTYPES["int64" if product.sums == "integer" else product.sums])
        return Tile(
            scheme=work.kernel.scheme.name,
            narrow=narrow,
            wide=wide.layouts[planned.group][planned.wide.start : planned.wide.stop],
            rows=range(top, top + len(planned.rows) // product.items),
            columns=range(left, left + (product.item_columns or len(planned.columns))),
            epilogue=epilogue,
            transposed=work.transposed and self._groups == 1,
            top_k=self._top_k if self._groups == 1 else None,
            items=product.items,
            family=product.options.kernel,
            traversal=product.options.traversal,
            expected_seconds=planned.core_seconds / threads,
        )

    def target(self, planned: PlannedTile) -> Array | None:
        """Where the tile may be written directly, if anywhere."""
        if self._top_k or self._groups > 1:
            return None
        top, bottom, left, right = self._schedule.extent(planned)
        return self._out["result"][top:bottom, left:right]

    def _whole(self, planned: PlannedTile, sums: Array) -> dict[str, Array] | None:
        extent = self._schedule.extent(planned)
        split = self._split.setdefault(extent, _SplitSum())
        split.add(planned.group, sums)
        if split.added < self._groups:
            return None
        result = finish(np.asarray(self._split.pop(extent).total), self._epilogue(planned))
        result = result.T if self._work.transposed else result
        return best(result, np.arange(result.shape[1]), self._top_k) if self._top_k else {"result": result}

    def add(self, planned: PlannedTile, arrays: dict[str, Array]) -> None:
        whole = self._whole(planned, arrays["result"]) if self._groups > 1 else arrays
        if whole is None:
            return
        top, bottom, left, right = self._schedule.extent(planned)
        if self._top_k is None:
            self._out["result"][top:bottom, left:right] = whole["result"]
            return
        if self._merges:
            values = np.hstack([self._out["values"][top:bottom], whole["values"]])
            indices = np.hstack([self._out["indices"][top:bottom], whole["indices"] + left])
            whole = best(values, indices, self._top_k)
        for name, array in whole.items():
            self._out[name][top:bottom] = array
