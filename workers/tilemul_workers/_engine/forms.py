"""A shard: some lines of one side over one group of depth, in the form that kernels read, as flat bytes.

No form depends on the instruction set or on the other side, so a shard can be cached and sent anywhere.

    rows     the narrow side of a dense product: row-major
    csr      the sparse side
    panels   the wide side of a dense product (see `Panel`); 8-bit lines carry their sums, for zero points
    scan     int8 panels with error bounds, and the row-major originals for exact rescoring
    columns  a sparse matrix's dense partner: `[panel][depth][line]`
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tilemul_workers import _layouts
from tilemul_workers._engine.quantize import BOUNDS_PER_LINE, quantize
from tilemul_workers._engine.schemes import PANELS
from tilemul_workers._types import Array, DType, ceil_div, round_up

Form = Literal["rows", "csr", "panels", "scan", "columns"]
ForEach = Callable[[Callable[[Any], object], Sequence[Any]], None]
_ALIGNMENT = 64
_CHUNK_BYTES = 16 << 20


class CsrRows(NamedTuple):
    """Some rows of a checked CSR matrix. `indptr` points into the whole `data` and `indices`."""

    data: Array
    indices: Array
    indptr: Array


class Part(NamedTuple):
    offset: int
    dtype: DType
    shape: tuple[int, ...]


class ShardLayout(NamedTuple):
    """A tuple, because it is hashed and pickled many times in every small request."""

    form: Form
    dtype: str
    lines: int
    depth: int
    panel_lines: int = 1
    nonzeros: int = 0

    @property
    def padded_lines(self) -> int:
        return round_up(self.lines, self.panel_lines)

    @property
    def parts(self) -> dict[str, Part]:
        return _arrange(self)[0]

    @property
    def nbytes(self) -> int:
        return _arrange(self)[1]

    def view(self, shard: Array, name: str) -> Array:
        offset, dtype, shape = self.parts[name]
        return np.ndarray(shape, dtype, shard, offset)


def _contents(layout: ShardLayout) -> dict[str, tuple[str, tuple[int, ...]]]:
    lines, depth, padded = layout.lines, layout.depth, layout.padded_lines
    if layout.form == "rows":
        return {"rows": (layout.dtype, (lines, depth))}
    if layout.form == "csr":
        entries = (layout.nonzeros,)
        return {
            "data": (layout.dtype, entries),
            "indices": ("int32", entries),
            "indptr": ("int64", (lines + 1,)),
        }
    if layout.form == "columns":
        return {"panels": (layout.dtype, (padded // layout.panel_lines, depth, 1, layout.panel_lines))}
    packed = "int8" if layout.form == "scan" else layout.dtype
    contents: dict[str, tuple[str, tuple[int, ...]]] = {
        "panels": (packed, (padded * round_up(depth, PANELS[packed].step_depth),))
    }
    if packed == "int8":
        contents["sums"] = "int32", (lines,)
    if layout.form == "scan":
        contents |= {"bounds": ("float32", (BOUNDS_PER_LINE, lines)), "rows": (layout.dtype, (lines, depth))}
    return contents


@functools.lru_cache(maxsize=4096)
def _arrange(layout: ShardLayout) -> tuple[dict[str, Part], int]:
    parts, offset = {}, 0
    for name, (dtype, shape) in _contents(layout).items():
        parts[name] = Part(offset, np.dtype(dtype), shape)
        offset += round_up(math.prod(shape) * np.dtype(dtype).itemsize, _ALIGNMENT)
    return parts, max(offset, _ALIGNMENT)


def aligned_bytes(size: int) -> Array:
    """Uninitialised bytes that start on a cache line, so that no vector load straddles two."""
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spare.__array_interface__["data"][0] % _ALIGNMENT
    return spare[start : start + size]


def copy_rows(source: Array, target: Array) -> Array:
    """A copy between equal shapes, by the native transpose where the two differ in order."""
    if source.size and source.dtype == target.dtype and abs(source.strides[0]) < abs(source.strides[1]):
        _layouts.pack(source, source.shape, out=target[None, None])
    else:
        target[...] = source
    return target


def _slabs(layout: ShardLayout, panels: Array) -> list[tuple[slice, Array]]:
    """Each slab's share of the depth, and its tiles."""
    panel, slabs = PANELS[panels.dtype.name], []
    for start in range(0, layout.depth, panel.slab_depth):
        stop = min(start + panel.slab_depth, layout.depth)
        flat = panels[start * layout.padded_lines : round_up(stop, panel.step_depth) * layout.padded_lines]
        tiles = flat.reshape(layout.padded_lines // panel.lines, -1, panel.lines, panel.step_depth)
        slabs.append((slice(start, stop), tiles))
    return slabs


def _chunks(length: int, nbytes: int) -> list[slice]:
    """Large ones are written past the caches, but even a small shard gets a few, for threads to share."""
    each = ceil_div(max(length, 1), max(1, ceil_div(nbytes, _CHUNK_BYTES), min(4, nbytes >> 20)))
    return [slice(start, start + each) for start in range(0, length, each)]


def _fill_panels(layout: ShardLayout, shard: Array, lines: Array, each: ForEach) -> None:
    slabs = _slabs(layout, layout.view(shard, "panels"))
    each(lambda slab: _layouts.pack(lines[:, slab[0]], slab[1].shape[2:], out=slab[1]), slabs)
    if "sums" in layout.parts:
        lines.sum(axis=1, dtype=np.int32, out=layout.view(shard, "sums"))


def _fill_scan(layout: ShardLayout, shard: Array, lines: Array, each: ForEach) -> None:
    rows, bounds, copies = (
        layout.view(shard, "rows"),
        layout.view(shard, "bounds"),
        np.empty(lines.shape, np.int8),
    )

    def fill(part: slice) -> None:
        copies[part], bounds[:, part] = quantize(copy_rows(lines[part], rows[part]))

    each(fill, _chunks(layout.lines, layout.nbytes))
    _fill_panels(layout, shard, copies, each)


def in_turn(function: Callable[[Any], object], parts: Sequence[Any]) -> None:
    for part in parts:
        function(part)


def pack_shard(
    layout: ShardLayout, lines: Array | CsrRows, shard: Array | None = None, each: ForEach = in_turn
) -> Array:
    """Packs lines by depth into `shard`, or into new memory. Dense lines already have the layout's type.

    `each` may spread the parts over threads: they write apart, and release the GIL.
    """
    shard = aligned_bytes(layout.nbytes) if shard is None else shard[: layout.nbytes]
    if isinstance(lines, CsrRows):
        entries = slice(lines.indptr[0], lines.indptr[-1])
        layout.view(shard, "data")[:] = lines.data[entries]
        layout.view(shard, "indices")[:] = lines.indices[entries]
        layout.view(shard, "indptr")[:] = lines.indptr - lines.indptr[0]
    elif layout.form == "rows":
        rows = layout.view(shard, "rows")
        each(lambda part: copy_rows(lines[part], rows[part]), _chunks(layout.lines, layout.nbytes))
    elif layout.form == "columns":
        panels, tile = layout.view(shard, "panels"), (1, layout.panel_lines)
        each(
            lambda part: _layouts.pack(lines.T[part], tile, transpose_outer=True, out=panels[:, part]),
            _chunks(layout.depth, layout.nbytes),
        )
    else:
        (_fill_scan if layout.form == "scan" else _fill_panels)(layout, shard, lines, each)
    return shard


def unpack_shard(layout: ShardLayout, shard: Array) -> Array:
    """A dense shard's lines by depth."""
    if "rows" in layout.parts:
        return layout.view(shard, "rows")
    panels = layout.view(shard, "panels")
    lines = np.empty((layout.lines, layout.depth), panels.dtype)
    if layout.form == "columns":
        _layouts.unpack(panels, lines.T.shape, transpose_outer=True, out=lines.T)
    else:
        for depth, tiles in _slabs(layout, panels):
            _layouts.unpack(tiles, lines[:, depth].shape, out=lines[:, depth])
    return lines


def panel_layout(dtype: str, lines: int, depth: int) -> ShardLayout:
    return ShardLayout("panels", dtype, lines, depth, PANELS[dtype].lines)
