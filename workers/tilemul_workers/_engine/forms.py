"""The packed-form seam: how lines lie in a shard, which is flat bytes that a kernel reads as they are.

    rows     the narrow side of a dense product: row-major
    csr      the sparse side
    panels   the wide side of a dense product (see `Panel`); 8-bit lines carry their sums, for zero points
    unpacked the same side where it lies, as an array of any strides. The kernel packs it on the way
    scan     int8 panels with error bounds, and the row-major originals for exact scores. With a `prefix`, the
             panels hold coordinates along so many principal axes, and the whole copies are row-major
    centred  the same, with copies of the lines less one centre, since distances ignore it
    columns  a sparse matrix's dense partner: `[panel][depth][line]`

`postings.py` has the forms for the wide side of two sparse ones, `bands.py` that of one beside vectors,
`groups.py` that of quantized weights, and `gpu_forms.py` those in a GPU's memory.

No form depends on the instruction set or on the other side, so any node can read any shard. Only the panel
widths of `columns` and `bands` depend on a CPU: the planner's, by the sizes of its caches.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.quantized import Quantized
from tilemul_workers._engine import bands, gpu_forms, groups, layouts, postings
from tilemul_workers._engine.block_map import cache_sizes
from tilemul_workers._engine.quantize import BOUNDS_PER_LINE, quantize, quantize_prefixes
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import GROUP_LINES, PANELS, SPARSE_PANEL_LINES

ForEach: TypeAlias = Callable[[Callable[[Any], object], Sequence[Any]], None]
PartTypes: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]

_ALIGNMENT = 64
_CHUNK_BYTES = 16 << 20
_SHARED_BYTES = 2 << 20  # a smaller shard is packed before other threads could help


class CsrRows(NamedTuple):
    """Some rows of a checked CSR matrix. `indptr` points into the whole `data` and `indices`."""

    data: Array
    indices: Array
    indptr: Array


Lines: TypeAlias = Array | CsrRows | Quantized
"""Part of a side, as lines by depth."""


class Framed(NamedTuple):
    """Lines, with what their whole side shares: a point among its lines, and its principal axes."""

    lines: Array
    centre: Array | None = None
    axes: Array | None = None


class Part(NamedTuple):
    """One array within a shard."""

    offset: int
    dtype: DType
    shape: tuple[int, ...]


class ShardLayout(NamedTuple):
    """A shard's form and sizes. A tuple, because it is hashed and pickled many times in a small request."""

    form: str
    dtype: str
    lines: int
    depth: int
    panel_lines: int = 1
    nonzeros: int = 0
    prefix: int = 0
    grouping: groups.Grouping | None = None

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


class PackedForm(NamedTuple):
    """A row of `FORMS`: how to size, pack and read one form."""

    parts: Callable[[ShardLayout], PartTypes]
    fill: Callable[[ShardLayout, Array, Any, ForEach], None]
    read: Callable[[ShardLayout, Array], Any] | None = None  # undoes `fill`, for the forms that NumPy takes
    # From the type, the side's lines, the bytes of one line, and those of a shard.
    panel_lines: Callable[[str, int, int, int], int] = lambda *_: 1
    copy_bytes: int = 0  # what it keeps of each element beside the element itself
    optional: bool = False  # a kernel can also read the side where it lies, unpacked
    as_packed: Callable[[ShardLayout, Any], Array | None] = lambda *_: None  # its own bytes, if they will do


@functools.lru_cache(maxsize=4096)
def _arrange(layout: ShardLayout) -> tuple[dict[str, Part], int]:
    parts, offset = {}, 0
    for name, (dtype, shape) in FORMS[layout.form].parts(layout).items():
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
        layouts.pack(source, source.shape, out=target[None, None])
    else:
        target[...] = source
    return target


def in_turn(function: Callable[[Any], object], parts: Sequence[Any]) -> None:
    for part in parts:
        function(part)


def pack_shard(
    layout: ShardLayout, lines: Lines | Framed, shard: Array | None = None, each: ForEach = in_turn
) -> Array:
    """Packs lines by depth into `shard`, or into new memory. Dense lines already have the layout's type.

    `each` may spread the parts over threads: they write apart, and release the GIL.
    """
    shard = aligned_bytes(layout.nbytes) if shard is None else shard[: layout.nbytes]
    FORMS[layout.form].fill(layout, shard, lines, each if layout.nbytes > _SHARED_BYTES else in_turn)
    return shard


def pack_loose(layout: ShardLayout, lines: Lines | Framed, each: ForEach) -> Array:
    """As `pack_shard`, for a shard that serves one product. It may be the lines' own memory."""
    own = FORMS[layout.form].as_packed(layout, lines)
    return pack_shard(layout, lines, None, each) if own is None else own


def unpack_shard(layout: ShardLayout, shard: Array) -> Any:
    """A shard's lines by depth: an array, `CsrRows` or `Quantized`."""
    read = FORMS[layout.form].read
    assert read is not None
    return read(layout, shard)


def panel_layout(dtype: str, lines: int, depth: int) -> ShardLayout:
    return ShardLayout("panels", dtype, lines, depth, PANELS[dtype].lines)


def _chunks(length: int, nbytes: int) -> list[slice]:
    """Cuts packing into parts. Large ones bypass the caches; even a small shard gets a few, for threads."""
    each = ceil_div(max(length, 1), max(1, ceil_div(nbytes, _CHUNK_BYTES), min(4, nbytes >> 20)))
    return [slice(start, start + each) for start in range(0, length, each)]


def _rows_parts(layout: ShardLayout) -> PartTypes:
    return {"rows": (layout.dtype, (layout.lines, layout.depth))}


def _fill_rows(layout: ShardLayout, shard: Array, lines: Array, each: ForEach) -> None:
    rows = layout.view(shard, "rows")
    each(lambda part: copy_rows(lines[part], rows[part]), _chunks(layout.lines, layout.nbytes))


def _read_rows(layout: ShardLayout, shard: Array) -> Array:
    return layout.view(shard, "rows")


def _csr_parts(layout: ShardLayout) -> PartTypes:
    entries, pointers = (layout.nonzeros,), (layout.lines + 1,)
    return {"data": (layout.dtype, entries), "indices": ("int32", entries), "indptr": ("int64", pointers)}


def _fill_csr(layout: ShardLayout, shard: Array, lines: CsrRows, each: ForEach) -> None:
    entries, packed = slice(lines.indptr[0], lines.indptr[-1]), _read_csr(layout, shard)
    packed.data[:], packed.indices[:] = lines.data[entries], lines.indices[entries]
    packed.indptr[:] = lines.indptr - lines.indptr[0]


def _read_csr(layout: ShardLayout, shard: Array) -> CsrRows:
    return CsrRows(*(layout.view(shard, name) for name in CsrRows._fields))


def _panels_parts(layout: ShardLayout) -> PartTypes:
    elements = layout.padded_lines * round_up(layout.depth, PANELS[layout.dtype].step_depth)
    sums: PartTypes = {"sums": ("int32", (layout.lines,))} if layout.dtype == "int8" else {}
    return {"panels": (layout.dtype, (elements,)), **sums}


def _slabs(layout: ShardLayout, shard: Array) -> list[tuple[slice, Array]]:
    """Each slab's share of the depth, and its tiles."""
    panels, slabs = layout.view(shard, "panels"), []
    panel = PANELS[panels.dtype.name]
    for start in range(0, layout.depth, panel.slab_depth):
        stop = min(start + panel.slab_depth, layout.depth)
        flat = panels[start * layout.padded_lines : round_up(stop, panel.step_depth) * layout.padded_lines]
        tiles = flat.reshape(layout.padded_lines // panel.lines, -1, panel.lines, panel.step_depth)
        slabs.append((slice(start, stop), tiles))
    return slabs


def _fill_panels(layout: ShardLayout, shard: Array, lines: Array, each: ForEach) -> None:
    each(lambda slab: layouts.pack(lines[:, slab[0]], slab[1].shape[2:], out=slab[1]), _slabs(layout, shard))
    if "sums" in layout.parts:
        lines.sum(axis=1, dtype=np.int32, out=layout.view(shard, "sums"))


def _read_panels(layout: ShardLayout, shard: Array) -> Array:
    lines = np.empty((layout.lines, layout.depth), layout.dtype)
    for depth, tiles in _slabs(layout, shard):
        layouts.unpack(tiles, lines[:, depth].shape, out=lines[:, depth])
    return lines


def _inner_panels(layout: ShardLayout, name: str) -> ShardLayout:
    """A part of a scan's shard that is laid out as a shard of panels."""
    if name == "axes":
        return panel_layout("float16", layout.prefix, layout.depth)
    return panel_layout("int8", layout.lines, layout.prefix or layout.depth)


def _scan_parts(layout: ShardLayout) -> PartTypes:
    lines, is_centred = layout.lines, layout.form == "centred"
    parts = _panels_parts(_inner_panels(layout, "copies"))
    if layout.prefix:
        parts = {f"prefix_{name}": part for name, part in parts.items()} | {
            "prefix_bounds": ("float32", (BOUNDS_PER_LINE + 1, lines)),
            "axes": ("uint8", (_inner_panels(layout, "axes").nbytes,)),
            "copies": ("int8", (lines, layout.depth)),
            "sums": ("int32", (lines,)),
        }
    parts |= {"bounds": ("float32", (BOUNDS_PER_LINE + is_centred, lines))} | _rows_parts(layout)
    return parts | ({"centre": ("float64", (layout.depth,))} if is_centred else {})


def _fill_scan(layout: ShardLayout, shard: Array, given: Array | Framed, each: ForEach) -> None:
    lines, centre, axes = given if isinstance(given, Framed) else Framed(given)
    parts, inner = {name: layout.view(shard, name) for name in layout.parts}, _inner_panels(layout, "copies")
    first_pass = np.empty((inner.lines, inner.depth), np.int8)
    copies = parts.get("copies", first_pass)

    def fill(part: slice) -> None:
        rows = copy_rows(lines[part], parts["rows"][part])
        copies[part], parts["bounds"][:, part] = quantize(rows, centre)
        if layout.prefix and axes is not None:
            first_pass[part], parts["prefix_bounds"][:, part] = quantize_prefixes(rows, centre, axes)
            copies[part].sum(axis=1, dtype=np.int32, out=parts["sums"][part])

    each(fill, _chunks(layout.lines, layout.nbytes))
    pack_shard(inner, first_pass, shard, each)  # those panels and their sums come first
    if centre is not None:
        parts["centre"][:] = centre
    if layout.prefix and axes is not None:
        pack_shard(_inner_panels(layout, "axes"), axes, parts["axes"])


def _columns_parts(layout: ShardLayout) -> PartTypes:
    width = layout.panel_lines
    return {"panels": (layout.dtype, (layout.padded_lines // width, layout.depth, 1, width))}


def _fill_columns(layout: ShardLayout, shard: Array, lines: Array, each: ForEach) -> None:
    panels, tile = layout.view(shard, "panels"), (1, layout.panel_lines)
    each(
        lambda part: layouts.pack(lines.T[part], tile, transpose_outer=True, out=panels[:, part]),
        _chunks(layout.depth, layout.nbytes),
    )


def _read_columns(layout: ShardLayout, shard: Array) -> Array:
    return layouts.unpack(layout.view(shard, "panels"), (layout.depth, layout.lines), transpose_outer=True).T


def _vector_bytes(layout: ShardLayout, lines: Array) -> Array | None:
    is_plain = layout.padded_lines == 1 and lines.size and lines.flags.c_contiguous and lines.flags.aligned
    return lines[0].view(np.uint8) if is_plain else None


def _columns_panel_lines(dtype: str, lines: int, line_bytes: int, shard_bytes: int) -> int:
    # A sparse sum cannot be split along depth, so a deep side takes narrower panels to fit a shard.
    fitting = [width for width in SPARSE_PANEL_LINES if width == 1 or width * line_bytes <= 4 * shard_bytes]
    width = next((width for width in fitting if width >= lines), fitting[-1])
    # Entries pick from all over a panel, so a second pass is cheap if it keeps the panel cached.
    halve = width == SPARSE_PANEL_LINES[-1] and 1 < width * line_bytes / cache_sizes().last_level_bytes <= 2
    return width // 2 if halve else width


_SCAN = PackedForm(_scan_parts, _fill_scan, _read_rows, lambda *_: PANELS["int8"].lines, copy_bytes=1)

FORMS = {
    "rows": PackedForm(_rows_parts, _fill_rows, _read_rows, optional=True),
    "csr": PackedForm(_csr_parts, _fill_csr, _read_csr),
    "panels": PackedForm(_panels_parts, _fill_panels, _read_panels, lambda dtype, *_: PANELS[dtype].lines),
    "unpacked": PackedForm(
        _rows_parts,
        _fill_rows,
        lambda _, lines: lines,
        lambda dtype, *_: PANELS[dtype].lines,
        optional=True,
        as_packed=lambda _, lines: lines,
    ),
    "groups": PackedForm(groups.groups_parts, groups.fill_groups, groups.read_groups, lambda *_: GROUP_LINES),
    "scan": _SCAN,
    "centred": _SCAN,
    "columns": PackedForm(
        _columns_parts, _fill_columns, _read_columns, _columns_panel_lines, as_packed=_vector_bytes
    ),
    "bands": PackedForm(bands.bands_parts, bands.fill_bands),
    "postings": PackedForm(postings.postings_parts, postings.fill_postings, postings.read_postings),
    "ranked": PackedForm(postings.ranked_parts, postings.fill_ranked),
    "unit_ranked": PackedForm(postings.ranked_parts, functools.partial(postings.fill_ranked, unit=True)),
    **{name: PackedForm(*row) for name, row in gpu_forms.ROWS.items()},
}
