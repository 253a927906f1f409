"""How a product's rows and columns map to the axes of a result that is written by chunks."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._machine.threads import Task
from tilemul_workers._operands.source import runs
from tilemul_workers._ops.outputs import Extent
from tilemul_workers._product.product import Product

_T = TypeVar("_T")
_WRITTEN_AT_ONCE_BYTES = 4 << 20

WriteSlices = Callable[[tuple[slice, ...], Array], None]


class ResultAxes:
    """A matrix has both, and a vector only one."""

    def __init__(self, product: Product) -> None:
        if product.output_kind.selects or product.output_kind.sparse:
            raise InvalidRequestError(
                "only a dense result is written by chunks; for top_k, a threshold or two sparse operands, "
                "leave out= out"
            )
        if product.batch or not product.shape:
            raise InvalidRequestError(
                f"only a matrix or a vector is written by chunks, and this result has shape {product.shape}"
            )
        self._kept = [0, 1] if len(product.shape) == 2 else [int(product.b.lines != 1)]

    def own(self, pair: Sequence[_T]) -> tuple[_T, ...]:
        """Of something for the rows and for the columns, what the result's axes have."""
        return tuple(pair[axis] for axis in self._kept)

    def both(self, sizes: Sequence[int]) -> tuple[int, int]:
        """The reverse of `own`."""
        by_axis = dict(zip(self._kept, sizes, strict=True))
        return by_axis.get(0, 1), by_axis.get(1, 1)

    def tasks(
        self, write: WriteSlices, extent: Extent, scores: Array, own_chunks: Sequence[int]
    ) -> list[Task]:
        """Tasks that write a tile. Each takes one chunk or a few small ones, to bound the memory."""
        (top, bottom, left, right), chunks, tasks = extent, self.both(own_chunks), list[Task]()
        count = max(1, _WRITTEN_AT_ONCE_BYTES // (chunks[0] * chunks[1] * scores.itemsize))
        across = min(count, -(-(right - left) // chunks[1]))
        bands = runs(range(bottom - top), chunks[0] * (count // across))
        for rows, columns in itertools.product(bands, runs(range(right - left), chunks[1] * across)):
            where = slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop)
            values = scores[rows.start : rows.stop, columns.start : columns.stop]
            tasks.append(functools.partial(write, self.own(where), values.reshape(self.own(values.shape))))
        return tasks
