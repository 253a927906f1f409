"""Int8 copies of float lines, with norms that bound the top-k scan's error (`_c/multiply/scan.c`)."""

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import address, lib

BOUNDS_PER_LINE = 3
_CHUNK_ELEMENTS = 1 << 15


def quantize(lines: Array, centre: Array | None = None, *, windowed: bool = False) -> tuple[Array, Array]:
    """The copies, and float32 rows: each line's scale, error and length.

    With a centre they are those of the lines less that point, and a fourth row has their sums of squares.
    """
    copies = np.empty(lines.shape, np.int8)
    bounds = np.empty((BOUNDS_PER_LINE + (centre is not None), len(lines)), np.float32)
    each = max(1, _CHUNK_ELEMENTS // max(lines.shape[1], 1))
    for start in range(0, len(lines), each):
        chunk = lines[start : start + each].astype(np.float64, order="C")
        if centre is not None:
            chunk -= centre
        targets = address(copies[start:]), address(bounds[:, start:])
        lib.tm_quantize(address(chunk), *chunk.shape, windowed, *targets, len(lines))
        if centre is not None:
            with np.errstate(all="ignore"):  # a line that is too long has an infinite error, which says all
                squares = np.einsum("ij,ij->i", chunk, chunk)
                bounds[-1, start : start + each] = np.where(
                    np.isfinite(bounds[1, start : start + each]), squares, 0
                )
    return copies, bounds
