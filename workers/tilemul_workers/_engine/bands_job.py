"""The native job of a few vectors against a sparse side in bands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul_workers._engine import layouts
from tilemul_workers._engine.binding import NativeJob
from tilemul_workers._engine.native import address
from tilemul_workers._engine.tile import Tile


class BandsJob(NativeJob):
    """Each band is one block. One, two, four or eight columns of a plain array are read where they lie."""

    def _set_up(self, tile: Tile) -> None:
        blocks, edge = [], -tile.columns.start
        for index, layout in enumerate(tile.wide):
            for line in range(0, layout.lines, layout.panel_lines):
                if 0 <= edge + line < len(tile.columns):
                    lines = min(layout.panel_lines, layout.lines - line)
                    blocks.append((0, len(tile.rows), edge + line, lines, index, line))
            edge += layout.lines
        # Shards hold equal numbers of entries, so the bands of the shortest take longest. They go first.
        blocks.sort(key=lambda block: -block[3] * tile.wide[block[4]].nonzeros / tile.wide[block[4]].lines)
        self._set_blocks(np.array(blocks, np.int64))

    def _set_operands(self, tile: Tile, buffers: Sequence[Any]) -> object:
        lines = tile.narrow_lines(buffers[0])
        vectors, lanes = lines.T, 1 << (len(lines) - 1).bit_length()
        if lanes != len(lines) or not (vectors.flags.c_contiguous and vectors.flags.aligned):
            vectors = layouts.pack(vectors, (1, lanes))
        self.struct.narrow, self.struct.depth_stride = address(vectors), lanes * lines.itemsize
        return vectors
