"""Int8 copies of float lines, with the norms that bound the error of the top-k scan (see `_c/scan.c`)."""

import numpy as np

from tilemul_workers._native import address, lib
from tilemul_workers._types import Array

BOUNDS_PER_LINE = 3


def quantize(lines: Array, largest: int) -> tuple[Array, Array]:
    """Copies within ±`largest`, and three float32 rows: each line's scale, error and length."""
    if lines.dtype.name not in ("float32", "float64"):
        lines = lines.astype(np.float32)
    lines = np.ascontiguousarray(lines)
    copies = np.empty(lines.shape, np.int8)
    bounds = np.empty((BOUNDS_PER_LINE, len(lines)), np.float32)
    is_double = lines.dtype.itemsize == 8
    lib.tm_quantize(address(lines), is_double, *lines.shape, largest, address(copies), address(bounds))
    return copies, bounds
