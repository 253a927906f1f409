"""A checked product, in the user's terms. Everything after `validate` trusts it."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, DType
from tilemul._contract.options import CachePolicy, Options
from tilemul_workers._product.epilogue import Epilogue
from tilemul_workers._product.outputs import TopK

Sums = Literal["float32", "float64", "integer"]


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Side:
    """An operand seen as lines by depth: `a`'s lines are its rows, and `b`'s are its columns."""

    name: Literal["a", "b"]
    matrix: Array | Csr  # with two dimensions or more
    flipped: bool  # the lines run along its last axis
    stored_id: str | None
    policy: CachePolicy
    zero_point: Array | None = None  # int64: one value, or one a line
    item: tuple[int, ...] = ()  # its place in the stored stack that it was taken from

    @property
    def lines(self) -> int:
        return int(self.matrix.shape[-1 if self.flipped else -2])

    @property
    def depth(self) -> int:
        return int(self.matrix.shape[-2 if self.flipped else -1])

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape[:-2])

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.matrix, Csr)

    @property
    def is_reused(self) -> bool:
        return self.stored_id is not None if self.policy == "auto" else self.policy != "never"

    @property
    def dense(self) -> Array:
        assert not isinstance(self.matrix, Csr)
        return self.matrix.swapaxes(-1, -2) if self.flipped else self.matrix


@dataclass(frozen=True, eq=False)
class Product:
    a: Side
    b: Side
    batch: tuple[int, ...]
    sums: Sums
    epilogue: Epilogue  # without zero points, whose form depends on the kernel
    top_k: TopK | None
    options: Options
    outputs: dict[str, Output]
    items: int = 1  # small products side by side: see `Tile.items`
    item_columns: int = 0  # then, how many of each item's padded lines of `b` are real

    @property
    def columns(self) -> int:
        return self.item_columns or self.b.lines

    @functools.cached_property
    def result_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.outputs.values())

    @property
    def terms(self) -> float:
        """How many products go into a result's element, on average."""
        for side in (self.a, self.b):
            if isinstance(side.matrix, Csr):
                return len(side.matrix.data) / max(side.lines, 1)
        return self.a.depth

    @property
    def operations(self) -> int:
        return int(2 * math.prod(self.batch) * self.a.lines * self.columns * self.terms)

    def with_sides(self, a: Side, b: Side, epilogue: Epilogue | None = None) -> "Product":
        """The same kind of product for two plain matrices."""
        width = min(self.top_k.k, b.lines) if self.top_k else b.lines
        outputs = {name: Output((a.lines, width), output.dtype) for name, output in self.outputs.items()}
        return Product(a, b, (), self.sums, epilogue or self.epilogue, self.top_k, self.options, outputs)


def turned(epilogue: Epilogue) -> Epilogue:
    """The epilogue of the transposed product."""
    channels = {name: values.T for name, values in epilogue.channels().items()}
    return dataclasses.replace(epilogue, **channels) if channels else epilogue  # type: ignore[arg-type]
