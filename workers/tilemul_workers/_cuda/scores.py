"""The plain product: all of a tile's scores, a piece at a time, in the GPU's memory."""

from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, is_float
from tilemul_workers._cuda.arguments import TYPE_CODES, struct
from tilemul_workers._cuda.operands import Fields, NarrowRows, WideLines, WideRun, epilogue_fields, lines_at
from tilemul_workers._cuda.workspace import Workspace
from tilemul_workers._engine import gpu_shapes as shapes
from tilemul_workers._engine.gpu_forms import fragment_depth, row_depth
from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import RUN_DEPTH, SCHEMES
from tilemul_workers._engine.tile import Tile
from tilemul_workers._generator.cuda import sums_name
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._ops.epilogue import SumOverflowError

_MOST_FEW_ROWS = 16  # four passes over the wide lines cost less than spreading them and a panel's arithmetic
_MOST_RUNS_AT_ONCE = 8
_SQUARISH_ROWS = 2048
_WARPS = shapes.THREADS // 32


class Piece(NamedTuple):
    """Some scores on the GPU, as they lie in the result."""

    address: int
    pitch: int
    rows: range
    columns: range


def byte_block_rows(rows: int) -> int:
    """The height of the 8-bit blocks that serve so many rows. Two passes of a short one beat a tall one."""
    short, tall = shapes.BYTE_BLOCK_ROWS
    return short if rows <= 2 * short else tall


def cut(lines: range, most: int) -> list[range]:
    return [lines[start : start + most] for start in range(0, len(lines), most)]


class Scores:
    """Computes one tile's scores. It also holds what the scan shares with the plain product."""

    def __init__(self, space: Workspace, tile: Tile, narrow: Array, wide: WideLines) -> None:
        self.space, self.tile, scheme = space, tile, SCHEMES[tile.scheme]
        self.wide, self.narrow = wide, NarrowRows(space, tile, narrow)
        self.epilogue = epilogue_fields(space, tile.epilogue)
        self.sums_dtype = self.narrow.dtype if scheme.kind == "scan" else DTYPES[scheme.sums]
        self.sums = "float64" if self.sums_dtype.itemsize == 8 else "float32"
        self.variant = sums_name(self.sums, differences=scheme.differences)
        self._overflowed = 0 if is_float(tile.epilogue.out_dtype) else space.zeros("overflowed", 4)
        self._spread: dict[str, range] = {}  # which lines of each side are in panels now

    def pieces(self, rows: range, most_result_rows: int) -> tuple[list[range], list[WideRun]]:
        """Cuts these rows, and all the wide lines, into pieces whose pairs `compute` can take."""
        piece_bytes, unit = self.space.piece_bytes, shapes.BLOCK_LINES
        by_depth = 2 * piece_bytes // (row_depth(self.tile.depth) * self.sums_dtype.itemsize)
        scores, widest = piece_bytes // 8, round_up(max(len(run.columns) for run in self.wide.runs), unit)
        height = min(by_depth, max(min(_SQUARISH_ROWS, scores // unit), scores // widest))
        height = max(height // shapes.PANEL_LINES, 1) * shapes.PANEL_LINES
        width = scores // min(height, len(rows))
        if len(rows) > _MOST_FEW_ROWS:
            width = min(by_depth, scores // round_up(min(height, len(rows)), shapes.PANEL_LINES))
        if self.tile.transposed:
            width = min(width, most_result_rows)
        else:
            height = min(height, most_result_rows)
        return cut(rows, height), [
            piece for run in self.wide.runs for piece in run.pieces(max(width // unit, 1) * unit)
        ]

    def compute(self, rows: range, wide: WideRun, name: str) -> Piece:
        """Queues the scores of some narrow lines with some wide ones, into the scratch of this name."""
        tile, columns, is_bytes = self.tile, wide.columns, self.sums_dtype.kind == "i"
        is_few = not is_bytes and len(rows) <= _MOST_FEW_ROWS
        pitch = round_up(
            len(columns), 1 if is_few else shapes.BLOCK_LINES if is_bytes else shapes.PANEL_LINES
        )
        are_final = self._changes_nothing and not tile.transposed and 4 * pitch <= 5 * len(columns)
        height = len(rows) if is_few or is_bytes else round_up(len(rows), shapes.PANEL_LINES)
        sums = self.space.scratch(name if are_final else "sums", height * pitch * self.sums_dtype.itemsize)
        shape = {"sums": sums, "pitch": pitch, "rows": len(rows), "columns": len(columns)}
        line_sums = (self._sum_bytes if is_bytes else self._sum_few if is_few else self._sum_panels)(
            rows, wide, shape
        )
        if are_final:
            return Piece(sums, pitch, rows, columns)
        out = self.space.scratch(name, len(rows) * len(columns) * tile.epilogue.out_dtype.itemsize)
        finishing = struct(
            "Finishing",
            epilogue=self.epilogue,
            sums=lines_at(sums, self.sums_dtype, len(rows), len(columns), pitch),
            out=out,
            overflowed=self._overflowed,
            row_stride=1 if tile.transposed else len(columns),
            column_stride=len(rows) if tile.transposed else 1,
            first_row=rows.start,
            first_column=columns.start,
            depth=tile.depth,
            **line_sums,
            **(
                {"narrow": self.narrow.lines(rows), "wide": self._lines(wide)}
                if tile.epilogue.takes_root
                else {}
            ),
        )
        self.space.launch("finish", finishing, ceil_div(len(rows) * len(columns), shapes.THREADS))
        return (
            Piece(out, len(rows), columns, rows)
            if tile.transposed
            else Piece(out, len(columns), rows, columns)
        )

    def check(self) -> None:
        """Raises if an integer sum overflowed. Call it after the last piece."""
        if self._overflowed and self.space.fetch((self._overflowed, 4))()[0].any():
            raise SumOverflowError

    def widened(self, rows: range) -> int:
        """The address of these rows in the type of the sums, padded as the wide lines are."""
        depth = row_depth(self.tile.depth)
        to = self.space.scratch("widened", len(rows) * depth * self.sums_dtype.itemsize)
        conversion = struct("Conversion", source=self.narrow.lines(rows), to=to, padded_depth=depth)
        self.space.launch(f"widen_{self.sums}", conversion, ceil_div(len(rows) * depth, shapes.THREADS))
        return to

    def fragments(self, kernel: str, rows: range, by_line_bytes: int, centre: int = 0) -> tuple[int, int]:
        """Runs `quantize` or `interleave` on these rows. Gives their fragments, and what it found of each."""
        depth, lines = fragment_depth(self.tile.depth), round_up(len(rows), shapes.FRAGMENT_LINES)
        fragments = self.space.scratch("fragments", lines * depth)
        by_line = self.space.scratch("by line", len(rows) * by_line_bytes)
        fields = {"fragments": fragments, "by_line": by_line, "centre": centre, "padded_depth": depth}
        arguments = struct("Fragmenting", source=self.narrow.lines(rows), is_narrow=True, **fields)
        self.space.launch(kernel, arguments, lines // _WARPS)
        return fragments, by_line

    @cached_property
    def _changes_nothing(self) -> bool:
        """True if the kernel's sums are the scores."""
        epilogue, steps = self.tile.epilogue, self.tile.epilogue.channels()
        if epilogue.out_dtype != self.sums_dtype or epilogue.low is not None or epilogue.high is not None:
            return False
        if self.sums_dtype.kind == "i":  # int8 rows were moved up by 128, and `interleave` moves them back
            return steps.keys() == {"row_zero"} and bool(np.all(steps["row_zero"] == 128))
        return steps.keys() <= {"column_zero"} and not epilogue.takes_root and not epilogue.integer_sums

    def _lines(self, wide: WideRun) -> Fields:
        depth = row_depth(self.tile.depth)
        return lines_at(wide.part("rows"), DTYPES[wide.layout.dtype], len(wide.columns), depth, depth)

    def _wide_zero(self, wide: WideRun) -> Fields:
        zero = self.epilogue.get("column_zero")
        return zero | {"values": zero["values"] + 8 * zero["by_column"] * wide.columns.start} if zero else {}

    def _sum_few(self, rows: range, wide: WideRun, shape: Fields) -> Fields:
        depth = row_depth(self.tile.depth)
        at_once = min(_MOST_RUNS_AT_ONCE, 1 << (ceil_div(depth, RUN_DEPTH) - 1).bit_length())
        arguments = struct(
            "Multiplication",
            narrow=self.widened(rows),
            wide=wide.part("rows"),
            wide_type=TYPE_CODES[DTYPES[wide.layout.dtype]],
            wide_zero=self._wide_zero(wide),
            padded_depth=depth,
            runs_at_once=at_once,
            **shape,
        )
        blocks = ceil_div(len(rows), shapes.FEW_ROWS) * ceil_div(len(wide.columns), shapes.THREADS // at_once)
        self.space.launch(f"multiply_few_{self.variant}", arguments, blocks)
        return {}

    def _panels(self, name: str, which: range, lines: Fields, zero: Fields) -> int:
        depth, panels = row_depth(self.tile.depth), ceil_div(len(which), shapes.PANEL_LINES)
        to = self.space.scratch(name, panels * shapes.PANEL_LINES * depth * self.sums_dtype.itemsize)
        if self._spread.get(name) != which:
            conversion = struct("Conversion", source=lines, zero=zero, to=to, padded_depth=depth)
            self.space.launch(f"spread_{self.sums}", conversion, panels * depth // shapes.STAGE_DEPTH)
            self._spread[name] = which
        return to

    def _sum_panels(self, rows: range, wide: WideRun, shape: Fields) -> Fields:
        depth, columns = row_depth(self.tile.depth), wide.columns
        arguments = struct(
            "Multiplication",
            wide=self._panels("wide panels", columns, self._lines(wide), self._wide_zero(wide)),
            narrow=self._panels("narrow panels", rows, self.narrow.lines(rows), {}),
            padded_depth=depth,
            **shape,
        )
        grid = (ceil_div(len(side), shapes.PANEL_LINES) for side in (columns, rows))
        self.space.launch(f"multiply_{self.variant}", arguments, *grid)
        return {}

    def _sum_bytes(self, rows: range, wide: WideRun, shape: Fields) -> Fields:
        """Queues an 8-bit product. Returns the addresses of the sums of each side's lines."""
        (narrow, row_sums), height = self.fragments("interleave", rows, 4), byte_block_rows(len(rows))
        depth, name = fragment_depth(self.tile.depth), f"multiply_bytes_{height}"
        arguments = struct(
            "Multiplication", narrow=narrow, wide=wide.part("fragments"), padded_depth=depth, **shape
        )
        tiles = ceil_div(len(rows), height) * ceil_div(len(wide.columns), shapes.BLOCK_LINES)
        self.space.launch(name, arguments, self.space.resident_blocks(name, tiles))
        return {"row_sums": row_sums, "column_sums": wide.part("sums")}
