"""Other libraries' arrays that are read or written by slices, and so need not fit in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemul._contract.quantized import Quantized
from tilemul._contract.sparse import is_sparse


@dataclass(frozen=True, eq=False)
class Sliced:
    """Marks an operand that is to be read a block at a time, and not converted whole."""

    array: Any


def is_sliceable(value: Any) -> bool:
    """True for another library's array that has a shape, a NumPy type and slices, such as Zarr's."""
    return (
        not isinstance(value, np.ndarray | np.generic | Quantized)
        and isinstance(getattr(value, "dtype", None), np.dtype)
        and isinstance(getattr(value, "shape", None), tuple)
        and hasattr(value, "__getitem__")
        and not is_sparse(value)
    )


def is_fillable(value: Any) -> bool:
    """True for such an array that can be written by slices too."""
    return is_sliceable(value) and hasattr(value, "__setitem__")
