"""Dense operands: one array, or several that make one matrix."""

from itertools import pairwise
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._operands import norms
from tilemul_workers._operands.norms import Norms, Summing
from tilemul_workers._operands.operand import Operand, Segments
from tilemul_workers._operands.side import Conversion, Side, count_of

_MAX_EMPTY_EXTENT = 1 << 31


class DenseSide(Side[Array]):
    """An array with any strides. A stack keeps its leading dimensions."""

    __slots__ = ()
    can_cut_lines = can_cut_depth = True

    @property
    def dense(self) -> Array:
        """Its lines by depth, as a view."""
        return self.matrix.mT if self.transposed else self.matrix

    def cut(self, lines: slice, depth: slice) -> "DenseSide":
        block = self.dense[lines, depth]
        return DenseSide(self.name, Operand(block), block, False, "never", self.zero_point_of(lines))

    def has_lines_of(self, other: Side[Any]) -> bool:
        return (
            isinstance(other, DenseSide) and self.dense.__array_interface__ == other.dense.__array_interface__
        )

    def is_huge_but_empty(self) -> str | None:
        if self.matrix.size or count_of(self.matrix.shape) <= _MAX_EMPTY_EXTENT:
            return None
        return (
            f"is empty, with shape {self.matrix.shape}; "
            f"its other dimensions may multiply to {_MAX_EMPTY_EXTENT:,} at most"
        )

    def read(self, conversion: Conversion, lines: slice, depth: slice) -> Array:
        where = lines if self.picked is None else self.picked[lines]
        return self.converted(conversion, self.dense[..., where, depth], lines)

    def read_all(self, conversion: Conversion) -> Array:
        if self.picked is not None or (conversion.cosine and self.shifts(conversion) is not None):
            return self.read(conversion, slice(None), slice(None))
        return conversion.apply(self.matrix.mT if self.transposed else self.matrix, self.zero_point)

    def values(self) -> Array:
        return self.matrix

    def _norms(self, summing: Summing) -> Norms:
        return norms.of_dense(self.dense if self.picked is None else self.dense[self.picked], summing)

    def centre(self) -> Array:
        return super().centre() if self.picked is not None else self.remembered("centre", super().centre)


class SegmentedSide(Side[Segments]):
    """The rows of `Segments`. Unless some are picked, it is read through its `segments`."""

    __slots__ = ()

    @property
    def segments(self) -> list[Side[Any]]:
        return self._parts() if self.picked is None else [self]

    def _parts(self) -> list[Side[Any]]:
        edges = self.matrix.edges.tolist()
        zeros = (None if self.picked is not None else self.zero_point_of(slice(*x)) for x in pairwise(edges))
        return [
            DenseSide(self.name, part, np.asarray(part.data), False, self.policy, zero)
            for part, zero in zip(self.matrix.parts, zeros, strict=True)
        ]

    def read(self, conversion: Conversion, lines: slice, depth: slice) -> Array:
        rows = np.arange(*lines.indices(self.lines)) if self.picked is None else self.picked[lines]
        return self.converted(conversion, self.matrix.take(rows)[:, depth], lines)

    def values(self) -> Array:
        return self.matrix.take(np.arange(self.matrix.shape[0]))

    def _value_range(self) -> tuple[int, int]:
        lows, highs = zip(*(part.value_range() for part in self._parts()), strict=True)
        return min(lows), max(highs)

    def _norms(self, summing: Summing) -> Norms:
        return norms.joined([part.norms(summing) for part in self._parts()])

    def centre(self) -> Array:
        """The one that it was given, or that of its first segment, so that the side can grow."""
        return self._parts()[0].centre() if self.matrix.centre is None else self.matrix.centre
