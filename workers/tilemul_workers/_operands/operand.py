"""A matrix as it was given or stored."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.kinds import AnyMatrix
from tilemul_workers._operands.mapping import FileMapping


@dataclass(slots=True, eq=False)
class Operand:
    """A matrix from a request, a file or the store. A dense one has any strides, and may be mapped.

    Numbers from JSON or CSV are not `typed`. They wait as float64, or as Python objects where float64 would
    lose digits, until `convert` or `typed_operands` gives them a type.
    """

    data: AnyMatrix
    stored_id: str | None = None  # None for an operand that came with the request
    typed: bool = True
    notes: Sequence[str] = ()  # what its file's reader skipped or assumed
    mappings: Sequence[FileMapping] = ()  # of the stored file that it lies in, to be checked after reading
    statistics: dict[Hashable, Any] | None = field(default=None, init=False)  # see `Side.remembered`


class Segments:
    """A dense matrix as runs of rows, each stored and cached under an id of its own.

    So a matrix can grow without being packed again. Its rows can only be the columns of a product.
    """

    ndim = 2
    mappings: Sequence[FileMapping] = ()  # its collection checks them, with those of its labels

    def __init__(self, parts: Sequence[Operand], centre: Array | None = None) -> None:
        """There is at least one part, and all have the same width and type.

        The Euclidean scan packs them about `centre`, or without one about the first part's.
        """
        self.parts, self.centre = tuple(parts), centre
        self.statistics: dict[Hashable, Any] | None = None
        self.stored_id = " ".join([str(part.stored_id) for part in parts])
        self.edges = np.cumsum([0, *(part.data.shape[0] for part in parts)])
        self.dtype = parts[0].data.dtype
        self.shape: tuple[int, ...] = int(self.edges[-1]), parts[0].data.shape[1]
        self.nbytes = sum(part.data.nbytes for part in parts)

    @property
    def data(self) -> "Segments":
        """Itself, so that it can stand wherever an `Operand` does."""
        return self

    def take(self, rows: Array) -> Array:
        """A copy of some rows, given in rising order."""
        cuts = rows.searchsorted(self.edges).tolist()
        taken = np.empty((len(rows), self.shape[1]), self.dtype)
        for part, edge, start, stop in zip(self.parts, self.edges, cuts, cuts[1:], strict=False):
            if start < stop:  # "clip" spares NumPy a second copy
                np.asarray(part.data).take(rows[start:stop] - edge, 0, taken[start:stop], "clip")
        return taken
