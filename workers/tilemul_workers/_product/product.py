"""A checked product, in the user's terms. Everything after `validate` trusts it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, DType
from tilemul._contract.options import CachePolicy, Options
from tilemul_workers._operands.operand import Segments
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, ArrayType, OutputKind, Result

Sums = Literal["float32", "float64", "integer"]

# Real sparse lines share some 100 times the terms of evenly spread ones, and each costs 100 dense terms.
_SPARSE_PAIR_WEIGHT = 10_000


@dataclass(frozen=True, eq=False)
class Side:
    """An operand seen as lines by depth: `a`'s lines are its rows, and `b`'s are its columns."""

    name: Literal["a", "b"]
    matrix: Array | Csr | Segments  # with two dimensions or more
    transposed: bool  # the lines are the columns of `matrix`
    stored_id: str | None
    policy: CachePolicy
    zero_point: Array | None = None  # int64: one value, or one a line
    item: tuple[int, ...] = ()  # its place in the stored stack that it was taken from
    picked: Array | None = None  # if it has only some of the matrix's lines: those

    @property
    def lines(self) -> int:
        return (
            int(self.matrix.shape[-1 if self.transposed else -2]) if self.picked is None else len(self.picked)
        )

    @property
    def depth(self) -> int:
        return int(self.matrix.shape[-2 if self.transposed else -1])

    @property
    def batch(self) -> tuple[int, ...]:
        return self.matrix.shape[:-2]

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.matrix, Csr)

    @property
    def is_reused(self) -> bool:
        return self.stored_id is not None if self.policy == "auto" else self.policy != "never"

    @property
    def dense(self) -> Array:
        """A plain array's lines by depth, as a view."""
        assert isinstance(self.matrix, np.ndarray)
        return self.matrix.swapaxes(-1, -2) if self.transposed else self.matrix

    def lines_at(self, lines: slice) -> Array:
        """Some lines of a dense side that is one segment, counted among the picked ones."""
        if isinstance(self.matrix, Segments) and self.picked is not None:
            return self.matrix[self.picked[lines], :]
        return self.dense[lines if self.picked is None else self.picked[lines]]

    @property
    def plain(self) -> Array | Csr:
        """The matrix of a side that is one segment."""
        assert not isinstance(self.matrix, Segments)
        return self.matrix

    @property
    def segments(self) -> "list[Side]":
        """Its runs of lines that are cached apart. A plain matrix has one, and picked lines make one."""
        if not isinstance(self.matrix, Segments) or self.picked is not None:
            return [self]
        return [dataclasses.replace(self, matrix=rows, stored_id=id) for id, rows in self.matrix.parts]


@dataclass(frozen=True, eq=False)
class Product:
    """Two sides that fit, the steps after their sums, and what to keep of the scores."""

    a: Side
    b: Side
    batch: tuple[int, ...]
    sums: Sums
    epilogue: Epilogue  # without zero points, whose form depends on the kernel
    output_kind: OutputKind
    options: Options
    outputs: dict[str, ArrayType]
    mask: Mask | None
    max_result_bytes: int
    items: int = 1  # small products side by side: see `Tile.items`
    item_columns: int = 0  # then, how many of each item's padded lines of `b` are real

    @property
    def columns(self) -> int:
        return self.item_columns or self.b.lines

    @property
    def matrices(self) -> dict[str, Array | Csr | Segments]:
        """By the names that the request gave them."""
        return {self.a.name: self.a.matrix, self.b.name: self.b.matrix}

    @property
    def real_type(self) -> str:
        """The float type in which the steps after a sum are computed."""
        return "float64" if self.sums == "integer" else self.sums

    @property
    def dtype(self) -> DType:
        """The type of the result's values."""
        return next(iter(self.outputs.values())).dtype

    @property
    def is_sparse(self) -> bool:
        """Whether its result is."""
        return next(iter(self.outputs.values())).sparse

    @property
    def result_bytes(self) -> int:
        """For a sparse result, the least that it can take."""
        return sum([output.nbytes for output in self.outputs.values()])

    @property
    def terms(self) -> float:
        """How many multiplications go into one score, on average."""
        terms = [len(x.matrix.data) / max(x.lines, 1) for x in (self.a, self.b) if isinstance(x.matrix, Csr)]
        if len(terms) == 2:  # a guess, without a pass over them: the planner counts
            terms.append(_SPARSE_PAIR_WEIGHT * math.prod(terms) / max(self.a.depth, 1))
        return min(terms, default=self.a.depth)

    @property
    def operations(self) -> int:
        return int(2 * math.prod(self.batch) * self.a.lines * self.columns * self.terms)

    def allocate(self) -> Arrays:
        """Room for the outputs whose size is known."""
        return {
            name: np.empty(shape, dtype)
            for name, (shape, dtype, sparse) in self.outputs.items()
            if not sparse
        }

    def shaped(self, matrices: Result) -> Result:
        """Its result in the shapes that were asked for, from the same values as matrices."""
        return {
            name: x if isinstance(x, Csr) else x.reshape(self.outputs[name].shape)
            for name, x in matrices.items()
        }

    def with_sides(self, a: Side, b: Side, **changes: Any) -> "Product":
        """The same kind of product for two plain matrices."""
        outputs = self.output_kind.arrays((a.lines, b.lines), self.dtype)
        return dataclasses.replace(self, a=a, b=b, batch=(), outputs=outputs, **changes)
