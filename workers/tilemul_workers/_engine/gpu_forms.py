"""The packed forms of a wide side in a GPU's memory.

    gpu_rows       row-major, with the depth padded
    gpu_fragments  8-bit lines in the order of a warp's registers (`_c/cuda/bytes.cuh`), and their sums
    gpu_scan       the rows, and room for fragments of their int8 copy and for its bounds
    gpu_centred    the same, and the centre that the copy is taken about

The GPU makes the int8 copy itself, when it first scans the shard.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine import layouts
from tilemul_workers._engine.gpu_shapes import BYTE_STAGE_DEPTH, FRAGMENT_LINES, STAGE_DEPTH
from tilemul_workers._engine.rounding import round_up

if TYPE_CHECKING:
    from tilemul_workers._engine.forms import ForEach, Framed, PartTypes, ShardLayout

_PART_BYTES = 4 << 20
# Of four-byte words: fragment, half of its lines, line, 32 of depth, half of that, word in the half.
_INTO_FRAGMENTS = (0, 3, 2, 5, 4, 1)


def row_depth(depth: int) -> int:
    return round_up(max(depth, 1), STAGE_DEPTH)


def fragment_depth(depth: int) -> int:
    return round_up(max(depth, 1), BYTE_STAGE_DEPTH)


def _panel_lines(*_: object) -> int:
    return FRAGMENT_LINES


def _rows_parts(layout: "ShardLayout") -> "PartTypes":
    return {"rows": (layout.dtype, (layout.lines, row_depth(layout.depth)))}


def _fragments_part(layout: "ShardLayout") -> "PartTypes":
    return {"fragments": ("int8", (layout.padded_lines, fragment_depth(layout.depth)))}


def _fragments_parts(layout: "ShardLayout") -> "PartTypes":
    return _fragments_part(layout) | {"sums": ("int32", (layout.lines,))}


def _scan_parts(layout: "ShardLayout") -> "PartTypes":
    return _rows_parts(layout) | _fragments_part(layout) | {"facts": ("float32", (layout.lines, 4))}


def _centred_parts(layout: "ShardLayout") -> "PartTypes":
    return _scan_parts(layout) | {"centre": ("float64", (layout.depth,))}


def _runs_of_lines(target: Array) -> list[slice]:
    each = round_up(_PART_BYTES // target.strides[0] + 1, FRAGMENT_LINES)
    return [slice(start, start + each) for start in range(0, len(target), each)]


def _padded(lines: Array, target: Array) -> Array:
    if lines.size:
        layouts.pack(lines, target.shape, out=target[None, None])
    else:
        target[...] = 0
    return target


def _fill_rows(layout: "ShardLayout", shard: Array, lines: Array, each: "ForEach") -> None:
    rows = layout.view(shard, "rows")
    each(lambda run: _padded(lines[run], rows[run]), _runs_of_lines(rows))


def _fill_centred(layout: "ShardLayout", shard: Array, given: "Framed", each: "ForEach") -> None:
    layout.view(shard, "centre")[:] = given.centre
    _fill_rows(layout, shard, given.lines, each)


def _in_fragment_order(rows: Array) -> Array:
    """A view of padded int8 rows."""
    return rows.view(np.int32).reshape(len(rows) // 16, 2, 8, -1, 2, 4).transpose(_INTO_FRAGMENTS)


def _fill_fragments(layout: "ShardLayout", shard: Array, lines: Array, each: "ForEach") -> None:
    fragments, sums = layout.view(shard, "fragments"), layout.view(shard, "sums")

    def fill(run: slice) -> None:
        words = _in_fragment_order(_padded(lines[run], np.empty_like(fragments[run])))
        fragments[run].view(np.int32).reshape(words.shape)[...] = words
        lines[run].sum(axis=1, dtype=np.int32, out=sums[run])

    each(fill, _runs_of_lines(fragments))


ROWS: dict[str, tuple[Any, ...]] = {
    "gpu_rows": (_rows_parts, _fill_rows, None, _panel_lines),
    "gpu_fragments": (_fragments_parts, _fill_fragments, None, _panel_lines),
    "gpu_scan": (_scan_parts, _fill_rows, None, _panel_lines, 1),
    "gpu_centred": (_centred_parts, _fill_centred, None, _panel_lines, 1),
}
"""The fields of each form's `PackedForm`."""
