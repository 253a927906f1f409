"""A checked product, in the user's terms. Everything after `validate` trusts it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.options import Options
from tilemul_workers._operands.side import Side
from tilemul_workers._operands.source import Reader, SourceSide
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._ops.mask import Mask
from tilemul_workers._ops.outputs import Arrays, ArrayType, OutputKind, Result
from tilemul_workers._product.signature import Signature

# Real sparse lines share some 100 times the terms of evenly spread ones, and each costs 100 dense terms.
_SPARSE_PAIR_WEIGHT = 10_000


@dataclass(slots=True, eq=False)
class Product:
    """Two sides that fit, the steps after their sums, and what to keep of the scores."""

    signature: Signature
    options: Options  # without the values, which are in the other fields
    a: Side[Any]
    b: Side[Any]
    batch: tuple[int, ...]  # the leading dimensions of a stack
    shape: tuple[int, ...]  # of all the scores, as the user would get them
    epilogue: Epilogue  # without zero points and norms, whose form depends on the kernel
    output_kind: OutputKind
    mask: Mask | None
    max_result_bytes: int
    facts: Any = field(default=None, init=False)  # `_planning.facts` keeps its findings here

    @property
    def items(self) -> int:
        """How many products a stack holds."""
        return math.prod(self.batch)

    @property
    def readers(self) -> list[Reader]:
        """Those of its sources."""
        return [*dict.fromkeys(x.matrix.reader for x in (self.a, self.b) if isinstance(x, SourceSide))]

    @property
    def outputs(self) -> dict[str, ArrayType]:
        return self.output_kind.arrays(self.shape, self.signature.dtype)

    @property
    def result_bytes(self) -> int:
        """For a sparse result, the least that it can take."""
        return sum([output.nbytes for output in self.outputs.values()])

    @property
    def terms(self) -> float:
        """How many multiplications go into one score, on average."""
        a, b = self.a, self.b
        if not b.is_sparse:
            return a.terms
        if not a.is_sparse:
            return b.terms
        guess = _SPARSE_PAIR_WEIGHT * a.terms * b.terms / max(a.depth, 1)  # the planner counts them
        return min(a.terms, b.terms, guess)

    @property
    def operations(self) -> int:
        a, terms = self.a, self.terms if self.signature.sparse_sides else self.a.depth
        return int(2 * math.prod(self.batch) * a.lines * self.b.lines * terms)

    def allocate(self) -> Arrays:
        """Room for the outputs whose size is known."""
        return {name: np.empty(x.shape, x.dtype) for name, x in self.outputs.items() if not x.sparse}

    def as_matrices(self, out: Arrays) -> Arrays:
        """Views of room for its outputs, with the items of a stack one under another."""
        return {name: array.reshape(self.items * self.a.lines, -1) for name, array in out.items()}

    def shaped(self, matrices: Result) -> Result:
        """Its result in the shapes that were asked for, from the same values as matrices."""
        outputs = self.outputs
        return {
            name: x if isinstance(x, Csr) else x.reshape(outputs[name].shape) for name, x in matrices.items()
        }

    def with_sides(
        self,
        a: Side[Any],
        b: Side[Any],
        shape: tuple[int, ...],
        epilogue: Epilogue,
        mask: Mask | None,
        batch: tuple[int, ...] = (),
    ) -> "Product":
        """The same kind of product for other operands."""
        kind, max_bytes = self.output_kind, self.max_result_bytes
        return Product(self.signature, self.options, a, b, batch, shape, epilogue, kind, mask, max_bytes)
