"""Inverse norms, for cosines. A line's squares are added in float64, from its first value to its last."""

import math

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul_workers._engine.binding import type_code
from tilemul_workers._engine.native import address, lib

_CHUNK_ELEMENTS = 1 << 16


def of_squares(squares: Array, dtype: str) -> Array:
    """The inverse norms of lines with these sums of squares. It is the specification of `norms.c`."""
    with np.errstate(all="ignore"):
        norms = np.sqrt(squares)
        inverses: Array = np.where(norms == 0, 0, np.where(np.isinf(norms), np.nan, 1 / norms))
        return inverses.clip(max=np.finfo(dtype).max).astype(dtype)


def of_dense(lines: Array, dtype: str) -> Array:
    """The inverse norm of each line, along the last axis."""
    if lines.ndim > 2:
        return of_dense(lines.reshape(math.prod(lines.shape[:-1]), lines.shape[-1]), dtype).reshape(
            lines.shape[:-1]
        )
    inverses, depth = np.zeros(len(lines), DTYPES[dtype]), lines.shape[1]
    exact_type = DTYPES["float32" if lines.dtype == np.float32 or lines.itemsize <= 2 else "float64"]
    each = max(1, _CHUNK_ELEMENTS // (depth or 1))
    for start in range(0, len(lines) if depth else 0, each):
        chunk, out = lines[start : start + each].astype(exact_type, order="C"), inverses[start : start + each]
        if lib:
            lib.tm_inverse_norms(
                address(chunk), type_code(exact_type), *chunk.shape, address(out), type_code(out.dtype)
            )
        else:  # `sum` has an order of its own
            with np.errstate(all="ignore"):
                out[:] = of_squares(np.square(chunk, dtype=np.float64).cumsum(axis=1)[:, -1], dtype)
    return inverses
