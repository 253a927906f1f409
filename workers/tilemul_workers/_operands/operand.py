"""A matrix as it was given or stored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array


class Segments:
    """A dense matrix as runs of rows, each stored and cached under an id of its own.

    So a matrix can grow without being packed again. Its rows can only be the columns of a product.
    """

    ndim = 2

    def __init__(self, parts: Sequence[tuple[str, Array]], centre: Array | None = None) -> None:
        """There is at least one part, and all have the same width and type.

        The Euclidean scan packs them about `centre`, or without one about the first part's.
        """
        self.parts, self.centre = tuple(parts), centre
        self.joined_norms: dict[str, Array] = {}  # by type: the planner keeps them here
        self.id = " ".join(id for id, _ in parts)
        self.dtype = parts[0][1].dtype
        self.shape: tuple[int, ...] = sum(len(rows) for _, rows in parts), parts[0][1].shape[1]
        self.nbytes = sum(rows.nbytes for _, rows in parts)

    def __getitem__(self, where: tuple[Array, slice]) -> Array:
        """A copy of some rows, given in rising order, over a run of the columns."""
        picked, columns = where
        edges = np.cumsum([0, *(len(rows) for _, rows in self.parts)])
        cuts = picked.searchsorted(edges).tolist()
        taken = np.empty((len(picked), self.shape[1]), self.dtype)
        for (_, rows), edge, start, stop in zip(self.parts, edges, cuts, cuts[1:], strict=False):
            if start < stop:  # "clip" spares NumPy a second copy
                rows.take(picked[start:stop] - edge, axis=0, out=taken[start:stop], mode="clip")
        return taken[:, columns]


@dataclass(frozen=True, eq=False)
class Operand:
    """A matrix as a request, a file or the store gave it. A dense one has any strides, and may be mapped.

    Numbers from JSON or CSV are not `typed`. They wait as float64, or as Python objects where float64 would
    lose digits, until `convert` or `typed_operands` gives them a type.
    """

    data: Array | Csr
    stored_id: str | None = None  # None for an operand that came with the request
    typed: bool = True
    notes: Sequence[str] = ()  # what its file's reader skipped or assumed
