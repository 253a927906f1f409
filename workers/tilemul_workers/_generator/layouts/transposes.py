"""Tile functions for moves whose target is contiguous along axis 0, and whose source along axis 1.

Lay a cell of R x C elements, both powers of two, row after row across a few vectors. Zipping vector i of the
first half with vector i of the second is a perfect shuffle: it rotates the bits of each element's position
left by one. After log2(R) of them the row bits have passed the column bits, and the cell is transposed. That
one network serves square cells, interleaves (R small) and their inverses (C small). A wide vector holds one
cell in each 16-byte lane, and the loads and stores do all the crossing of lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilemul_workers._generator.layouts.function import ELEMENT_BYTES, TileFunction, loop
from tilemul_workers._generator.layouts.vectors import LANE_BYTES, Vectors


@dataclass(frozen=True)
class _Side:
    """Where one side keeps its cells: `lines` lines of `line_bytes` each."""

    pointer: str
    lines: int
    line_bytes: int
    stride: str | None
    """None if the lines follow each other without a gap."""
    cells_share_lines: bool
    """The cells of one vector lie side by side along the lines, rather than on lines of their own."""

    def pieces(self, vector: int, cells: int) -> list[str]:
        """The address of each contiguous piece of a vector."""
        piece_bytes = min(LANE_BYTES, self.line_bytes) if self.stride else LANE_BYTES
        addresses = []
        for cell in range(1 if self.cells_share_lines else cells):
            first = cell * self.lines * self.line_bytes + vector * LANE_BYTES
            for start in range(first, first + LANE_BYTES, piece_bytes):
                offset = f"{start // self.line_bytes}*{self.stride}" if self.stride else start
                addresses.append(f"{self.pointer} + {offset}")
        return addresses


def transposes(vectors: Vectors) -> Iterator[TileFunction]:
    for size in ELEMENT_BYTES:
        edge = LANE_BYTES // size
        yield _transpose(vectors, size, edge, edge, stack_rows=True)
        if vectors.bytes > LANE_BYTES:
            yield _transpose(vectors, size, edge, edge, stack_rows=False)
        for narrow in (count for count in (8, 4, 2) if count < edge):
            yield _transpose(vectors, size, narrow, edge, stack_rows=False)
            yield _transpose(vectors, size, edge, narrow, stack_rows=True)
        if vectors.bytes == LANE_BYTES and edge >= 8:
            yield _transpose(vectors, size, edge // 2, edge // 2, stack_rows=True)


def _transpose(vectors: Vectors, size: int, rows: int, columns: int, *, stack_rows: bool) -> TileFunction:
    """`rows` x `columns` is one cell of the source. A vector's cells lie below or else beside each other."""
    cells = vectors.bytes // LANE_BYTES
    source = _Side("source", rows, columns * size, None if columns < rows else "from0", not stack_rows)
    target = _Side("target", columns, rows * size, None if rows < columns else "to1", stack_rows)
    steps = (rows * cells, columns) if stack_rows else (rows, columns * cells)
    body = [
        f"const tm_sweep sweep = tm_plan_sweep(move, {steps[0]}, {steps[1]});",
        *loop("k", "count2", 1, _sweep(_shuffle(vectors, size, source, target))),
    ]
    accepts: dict[str, int | str] = {
        "unit_bytes": size,
        "pattern": "TM_TO_ALONG_0 | TM_FROM_ALONG_1",
        "least_counts": f"{{{steps[0]}, {steps[1]}}}",
    }
    if not target.stride:
        accepts["to_line_bytes"] = target.line_bytes
    if not source.stride:
        accepts["from_line_bytes"] = source.line_bytes
    name = f"transpose_u{8 * size}_{steps[0]}x{steps[1]}_{vectors.family}"
    return TileFunction(name, vectors.family, tuple(body), accepts)


def _sweep(body: list[str]) -> list[str]:
    corner = [
        "const int64_t target = to + i*sweep.inner.to_stride + j*sweep.outer.to_stride + k*to2;",
        "const int64_t source = from + i*sweep.inner.from_stride + j*sweep.outer.from_stride + k*from2;",
    ]
    inner = loop("i", "sweep.inner.count", "sweep.inner_step", [*corner, *body])
    return loop("j", "sweep.outer.count", "sweep.outer_step", inner)


def _shuffle(vectors: Vectors, size: int, source: _Side, target: _Side) -> list[str]:
    cells = vectors.bytes // LANE_BYTES
    count = source.lines * source.line_bytes // LANE_BYTES
    stages = source.lines.bit_length() - 1
    lines = []
    for index in range(count):
        pieces = source.pieces(index, cells)
        value = vectors.load_pieces(pieces) if len(pieces) > 1 else vectors.load.format(*pieces)
        lines.append(f"const {vectors.type} v0_{index} = {value};")
    for stage in range(stages):
        for index in range(count):
            pair = f"v{stage}_{index // 2}", f"v{stage}_{(index + count) // 2}"
            lines.append(
                f"const {vectors.type} v{stage + 1}_{index} = {vectors.zip(size, index % 2 == 1, *pair)};"
            )
    for index in range(count):
        pieces, value = target.pieces(index, cells), f"v{stages}_{index}"
        lines += (
            vectors.store_pieces(pieces, value) if len(pieces) > 1 else [vectors.store.format(*pieces, value)]
        )
    return lines
