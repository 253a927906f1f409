"""The packed form of quantized weights, whose groups run along the depth.

Each part is `[panel][step][line]`, with 32 lines to a panel. A step of `panels` is a 32-bit word of codes, as
it lay in its line, and the depth is padded to a multiple of 32. A step of the other parts is a group.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.quantized import Quantized
from tilemul_workers._engine import layouts
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import GROUP_LINES

if TYPE_CHECKING:
    from tilemul_workers._engine.forms import ForEach, PartTypes, ShardLayout

BYTE_GROUP = 32
"""Activations are quantized in groups of so many values, or of the weights' own size if that is smaller."""

_LINES_A_TASK = 16 * GROUP_LINES
_WHOLE_LINE_SHIFT = 60


class Grouping(NamedTuple):
    """All that a kernel must know of quantized weights, beside their sizes."""

    bits: int
    signed: bool
    size: int | None
    types: tuple[tuple[str, str], ...]  # the name and type of each array that has a value for each group

    @classmethod
    def of(cls, weights: Quantized) -> "Grouping":
        types = tuple((name, array.dtype.char) for name, array in weights.arrays.items() if name != "codes")
        return cls(weights.bits, weights.signed, weights.group_size, types)

    def count(self, depth: int) -> int:
        """How many groups a line has."""
        return ceil_div(depth, self.size or depth or 1)

    def native(self) -> tuple[int, int, int, bool]:
        """The fields of a `tm_grouping`."""
        shift = self.size.bit_length() - 1 if self.size else _WHOLE_LINE_SHIFT
        return self.bits, shift, self.signed << (self.bits - 1), dict(self.types)["scales"] == "e"


def groups_parts(layout: "ShardLayout") -> "PartTypes":
    assert layout.grouping
    panels, groups = layout.padded_lines // GROUP_LINES, layout.grouping.count(layout.depth)
    words = round_up(layout.depth, BYTE_GROUP) * layout.grouping.bits // 32
    steps = {"panels": ("uint32", words)} | {name: (dtype, groups) for name, dtype in layout.grouping.types}
    return {name: (dtype, (panels, count, GROUP_LINES, 1)) for name, (dtype, count) in steps.items()}


def _words(codes: Array, count: int) -> Array:
    spare = 4 * count - codes.shape[1]
    return (np.pad(codes, ((0, 0), (0, spare))) if spare else codes).view(np.uint32)


def fill_groups(layout: "ShardLayout", shard: Array, weights: Quantized, each: "ForEach") -> None:
    def fill(start: int) -> None:
        lines = slice(start, start + _LINES_A_TASK)
        for name in layout.parts:
            tiles = layout.view(shard, name)[lines.start // GROUP_LINES : lines.stop // GROUP_LINES]
            rows = (
                _words(weights.codes[lines], tiles.shape[1])
                if name == "panels"
                else weights.arrays[name][lines]
            )
            layouts.pack(rows, (GROUP_LINES, 1), out=tiles)

    each(fill, range(0, layout.lines if layout.depth else 0, _LINES_A_TASK))


def read_groups(layout: "ShardLayout", shard: Array) -> Quantized:
    assert layout.grouping
    bits, signed, size, _ = layout.grouping
    tiles = {name: layout.view(shard, name) for name in layout.parts}
    arrays = {name: layouts.unpack(part, (layout.lines, part.shape[1])) for name, part in tiles.items()}
    codes = arrays.pop("panels").view(np.uint8)[:, : ceil_div(layout.depth * bits, 8)]
    return Quantized._trusted(
        codes=codes, **arrays, bits=bits, signed=signed, group_size=size, inputs=layout.depth
    )
