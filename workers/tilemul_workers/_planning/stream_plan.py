"""The plan of a product that has a source or a sink: its steps, what each reads, and who takes which.

A step multiplies one block of each side, in memory. Each group of depth has a sum of its own, which the steps
within it hand on.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilemul_workers._engine.rounding import ceil_div, round_up
from tilemul_workers._engine.schemes import GROUP_DEPTH
from tilemul_workers._operands.source import Source, SourceSide
from tilemul_workers._ops.outputs import Extent
from tilemul_workers._planning.cost import NETWORK_BYTES_PER_SECOND
from tilemul_workers._product.product import Product

OPERATIONS_PER_THREAD_SECOND = 50e9
STEP_SECONDS = 0.001
_CHUNK_BYTES, _CHUNK_EDGE = 4 << 20, 1024
_PIECE_SECONDS, _MOST_PIECE_SECONDS = 30, 300
_FIRST_LOAD_SHARE = 0.02
RETURNED_BYTES = 32 << 20  # from one piece to the service


class Bounds(NamedTuple):
    """Where a step lies."""

    rows: range
    columns: range
    depth: range

    @property
    def group(self) -> int:
        return self.depth.start // GROUP_DEPTH

    @property
    def extent(self) -> Extent:
        return self.rows.start, self.rows.stop, self.columns.start, self.columns.stop


class Room(NamedTuple):
    """How a worker shares out its memory."""

    block_bytes: int  # later steps' blocks are read ahead if they fit in this beside the present ones
    steps_ahead: int  # at most
    kernel_bytes: int  # for packing and converting, within a step
    readers: int  # threads that decode chunks; as many others encode them
    slab_bytes: int  # how much each of them decodes at a time, if chunks are small


class Workers(NamedTuple):
    """Who runs the steps."""

    number: int
    threads: int
    memory_bytes: int  # for each
    are_here: bool  # in this process, so that an operand in memory need not be sent


@dataclass(frozen=True, eq=False)
class StreamPlan:
    product: Product
    workers: Workers
    steps: Sequence[Bounds]  # in order
    depths: Sequence[range]  # of one tile's steps
    edges: tuple[int, int]  # a tile's rows and columns
    room: Room
    memory_bytes: int
    is_written: bool

    @property
    def tiles(self) -> int:
        return len(self.steps) // len(self.depths)

    @property
    def versions(self) -> list[str]:
        return [reader.version for reader in self.product.readers]

    @property
    def chunks(self) -> tuple[int, int]:
        """The chunks for a result that has none yet. A tile is made of whole ones."""
        (height, width), product = self.edges, self.product
        columns = _chunk_edge(width, product.b.lines, _CHUNK_EDGE * (1 if height > 1 else _CHUNK_EDGE))
        if product.output_kind.mirrored:
            return columns, columns
        rows = _CHUNK_BYTES // (columns * product.signature.dtype.itemsize)
        return _chunk_edge(height, product.a.lines, max(rows, 1)), columns

    def blocks(self, step: Bounds) -> set[Source]:
        """What a step reads of the sources."""
        sides = (self.product.a, step.rows), (self.product.b, step.columns)
        return {
            side.window(slice(lines.start, lines.stop), slice(step.depth.start, step.depth.stop))
            for side, lines in sides
            if isinstance(side, SourceSide)
        }

    def read_bytes(self, piece: Sequence[Bounds]) -> Iterator[int]:
        """What each of one worker's steps reads, beyond the blocks of the step before."""
        held: set[Source] = set()
        for step in piece:
            blocks = self.blocks(step)
            yield sum(block.read_bytes for block in blocks - held)
            held = blocks

    def written_bytes(self, step: Bounds) -> int:
        """What is written once this step's tile is whole."""
        is_twice = self.product.output_kind.mirrored and step.rows != step.columns
        nbytes = len(step.rows) * len(step.columns) * self.product.signature.dtype.itemsize
        return nbytes * (1 + is_twice) * self.is_written

    def seconds(self, step: Bounds) -> float:
        """A step's time to multiply."""
        terms = self.product.terms if len(self.depths) == 1 else len(step.depth)
        operations = 2 * len(step.rows) * len(step.columns) * terms
        return STEP_SECONDS + operations / (OPERATIONS_PER_THREAD_SECOND * self.workers.threads)

    def has_whole_tiles(self, steps: Sequence[Bounds]) -> bool:
        """True unless one of the tiles that these steps touch has a step elsewhere."""
        return len(steps) == len({step.extent for step in steps}) * len(self.depths)

    def pieces(self, steps: Sequence[Bounds]) -> list[Sequence[Bounds]]:
        """These steps as runs for one worker each: whole tiles, or if those are few or long, groups."""
        if self.workers.are_here or not steps:
            return [steps] if steps else []
        first, workers = steps[0], self.workers.number
        # Nothing hides the reading of a piece's first blocks, so large ones call for a long piece.
        loads = [nbytes / NETWORK_BYTES_PER_SECOND for nbytes in self.read_bytes(steps[:2])]
        piece_seconds = min(max(_PIECE_SECONDS, loads[0] / _FIRST_LOAD_SHARE), _MOST_PIECE_SECONDS)
        step_seconds = max(self.seconds(first), loads[-1])
        tiles = [at for at, step in enumerate(steps) if step.depth.start == 0]
        groups = [at for at, step in enumerate(steps) if step.depth.start % GROUP_DEPTH == 0]
        is_by_tiles = self.has_whole_tiles(steps) and (
            tiles == groups
            or (len(tiles) >= 2 * workers and len(self.depths) * step_seconds <= _MOST_PIECE_SECONDS)
        )
        starts = tiles if is_by_tiles else groups
        most = int(piece_seconds / step_seconds * len(starts) / len(steps))
        if not (is_by_tiles and self.is_written):
            kept = self.product.output_kind.kept(len(first.columns)) if is_by_tiles else len(first.columns)
            most = min(most, RETURNED_BYTES // (16 * len(first.rows) * max(kept, 1)))
        count = min(len(starts), round_up(ceil_div(len(starts), max(most, 1)), workers))
        edges = [*(starts[len(starts) * at // count] for at in range(count)), len(steps)]
        return [steps[start:stop] for start, stop in itertools.pairwise(edges)]


def _chunk_edge(tile: int, length: int, wanted: int) -> int:
    if tile >= length:
        return max(1, min(length, wanted))
    divisors = {
        each for low in range(1, math.isqrt(tile) + 1) if tile % low == 0 for each in (low, tile // low)
    }
    return min(divisors, key=lambda edge: (abs(math.log(edge / wanted)), edge))
