"""Where readers and conversions put what they make."""

from collections.abc import Iterable

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.raw import Buffer, Shape


class Scratch:
    """Room for new data, in plain memory. The server's subclass keeps large data on its disk."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An array to fill in."""
        return np.empty(shape, dtype)

    def join(self, pieces: Iterable[Buffer]) -> Buffer:
        """The pieces end to end, for data whose size is not known beforehand."""
        joined = bytearray()
        for piece in pieces:
            joined += piece
        return joined


MEMORY = Scratch()
