"""One side of a product, as the request gave it."""

from dataclasses import dataclass

from tilemul._csr import Csr
from tilemul._dtypes import Array


@dataclass(frozen=True, eq=False)
class Operand:
    """A typed matrix in native byte order. A dense one has any strides, and is often a mapped file."""

    data: Array | Csr
    stored_id: str | None = None  # None for an operand that came with the request
