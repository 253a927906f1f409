"""A tile's sides, epilogue and mask as the GPU finds them. What is still on the host is sent first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, is_float
from tilemul_workers._cuda.arguments import SCANNED_SHARD, TYPE_CODES
from tilemul_workers._cuda.workspace import Workspace
from tilemul_workers._engine.forms import ShardLayout
from tilemul_workers._engine.gpu_shapes import BLOCK_LINES
from tilemul_workers._engine.rounding import ceil_div
from tilemul_workers._engine.tile import Tile
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask

Fields = dict[str, Any]
"""Of a struct in `arguments.cuh`."""

_INT64 = np.iinfo(np.int64)
_LASTING = ("column_norm", "column_self")  # a stored matrix gives the same arrays each time


class Resident(np.ndarray[Any, Any]):
    """A shard in a GPU's memory. It is an empty array, so that it can go wherever a shard's bytes do."""

    address: int
    is_quantized = False

    @classmethod
    def at(cls, address: int) -> "Resident":
        resident = cls((0,), np.uint8)
        resident.address = address
        return resident


class WideRun(NamedTuple):
    """Neighbouring lines of one wide shard."""

    layout: ShardLayout
    shard: Resident
    line: int  # the first, within the shard
    columns: range  # within the tile

    def part(self, name: str) -> int:
        """The address of what that part of the shard holds for its first line."""
        offset, dtype, shape = self.layout.parts[name]
        return self.shard.address + offset + self.line * dtype.itemsize * (shape[1] if shape[1:] else 1)

    def pieces(self, most_lines: int) -> "list[WideRun]":
        return [
            self._replace(line=self.line + at, columns=self.columns[at : at + most_lines])
            for at in range(0, len(self.columns), most_lines)
        ]


class WideLines:
    """The tile's columns, in runs. If they `are_resident`, they serve its next use too."""

    def __init__(self, space: Workspace, tile: Tile, shards: Sequence[Array]) -> None:
        self.runs: list[WideRun] = []
        self.are_resident, first = all(isinstance(shard, Resident) for shard in shards), -tile.columns.start
        for index, (layout, shard) in enumerate(zip(tile.wide, shards, strict=True)):
            if columns := range(max(first, 0), min(first + layout.lines, len(tile.columns))):
                if not isinstance(shard, Resident):
                    shard = Resident.at(space.copy(f"wide {index}", shard[: layout.nbytes]))
                self.runs.append(WideRun(layout, shard, columns.start - first, columns))
            first += layout.lines

    @cached_property
    def scanned(self) -> tuple[Array, int]:
        """A `ScannedShard` for each run, and how many blocks they have in all."""
        table, blocks = [], 0
        for run in self.runs:
            parts = run.part("rows"), run.part("fragments"), run.part("facts")
            table.append((*parts, run.columns.start, len(run.columns), blocks, 0))
            blocks += ceil_div(len(run.columns), BLOCK_LINES)
        return np.array(table, SCANNED_SHARD), blocks


class NarrowRows:
    """The tile's rows. Those on the host are sent when first asked for, while earlier ones multiply."""

    def __init__(self, space: Workspace, tile: Tile, buffer: Array) -> None:
        self._space, self._depth, self._sent = space, tile.depth, 0
        if isinstance(buffer, Resident):
            assert tile.narrow is not None
            self.dtype, self._host, self._sent = DTYPES[tile.narrow.dtype], np.empty(0), len(tile.rows)
            self._address = buffer.address + tile.rows.start * tile.depth * self.dtype.itemsize
        else:
            self._host = np.asarray(tile.narrow_lines(buffer))
            self.dtype, self._address = self._host.dtype, space.scratch("narrow", self._host.nbytes)

    def lines(self, rows: range) -> Fields:
        row_bytes = self._depth * self.dtype.itemsize
        if rows.stop > self._sent:
            self._space.send(self._host[self._sent : rows.stop], self._address + self._sent * row_bytes)
            self._sent = rows.stop
        return lines_at(
            self._address + rows.start * row_bytes, self.dtype, len(rows), self._depth, self._depth
        )


def lines_at(address: int, dtype: np.dtype[Any], lines: int, depth: int, pitch: int) -> Fields:
    return {"values": address, "type": TYPE_CODES[dtype], "lines": lines, "depth": depth, "pitch": pitch}


def epilogue_fields(space: Workspace, epilogue: Epilogue) -> Fields:
    low, high = epilogue.low, epilogue.high
    fields: Fields = {
        "out_type": TYPE_CODES[epilogue.out_dtype],
        "integer_sums": epilogue.integer_sums,
        "takes_root": epilogue.takes_root,
    }
    if is_float(epilogue.out_dtype):
        fields |= {"low": -np.inf if low is None else low, "high": np.inf if high is None else high}
    else:
        fields |= {"integer_low": _INT64.min if low is None else low, "integer_high": high or 0}
        fields |= {"out_zero_point": epilogue.out_zero_point, "unbounded": high is None}
    for name, values in epilogue.channels().items():
        flat = (values.astype(np.int64) if name.endswith("_zero") else values).reshape(-1)
        address = space.lasting_copy(name, flat) if name in _LASTING else space.copy(name, flat)
        fields[name] = {"values": address, "by_row": values.shape[0] > 1, "by_column": values.shape[1] > 1}
    return fields


def mask_fields(space: Workspace, mask: Mask | None, rows: int, columns: int) -> Fields:
    if mask is None:
        return {}
    fields, arrays = {}, {"start": mask.start, "skip": mask.skip}
    if given := [allow for allow in mask.allow if allow is not None]:
        fields["allow"] = space.scratch("allow", len(given) * columns)
        for index, allow in enumerate(given):
            space.send(allow, fields["allow"] + index * columns)
        is_given = np.array([allow is not None for allow in mask.allow])
        starts = np.where(is_given, (is_given.cumsum() - 1) * columns, -1)
        arrays["allow_starts"] = (
            starts[:1].repeat(rows) if mask.allow_of_row is None else starts[mask.allow_of_row]
        )
    if mask.exclude is not None:
        arrays["exclude_indptr"] = mask.exclude.indptr
        fields["exclude"] = space.copy("exclude", mask.exclude.indices.astype(np.int32, copy=False))
    return fields | {
        name: space.copy(name, values.astype(np.int64, copy=False))
        for name, values in arrays.items()
        if values is not None
    }
