"""Int8 copies of float lines, with norms that bound the top-k scan's error (`_c/multiply/scan.c`)."""

from collections.abc import Iterator

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import address, lib
from tilemul_workers._machine.blas import NO_FORK

BOUNDS_PER_LINE = 3
_CHUNK_ELEMENTS = 1 << 15


def _in_chunks(lines: Array, centre: Array | None, elements: int) -> Iterator[tuple[slice, Array]]:
    """A few lines at a time, less the centre, as float64."""
    each = max(1, elements // max(lines.shape[1], 1))
    for start in range(0, len(lines), each):
        chunk = lines[start : start + each].astype(np.float64, order="C")
        if centre is not None:
            chunk -= centre
        yield slice(start, start + each), chunk


def quantize(lines: Array, centre: Array | None = None) -> tuple[Array, Array]:
    """The copies, and float32 rows: each line's scale, error and length.

    With a centre they are those of the lines less that point, and a fourth row has their sums of squares.
    """
    copies = np.empty(lines.shape, np.int8)
    bounds = np.empty((BOUNDS_PER_LINE + (centre is not None), len(lines)), np.float32)
    for part, chunk in _in_chunks(lines, centre, _CHUNK_ELEMENTS):
        targets = address(copies[part]), address(bounds[:, part])
        lib.tm_quantize(address(chunk), *chunk.shape, *targets, len(lines))
        if centre is not None:
            with np.errstate(all="ignore"):  # a line that is too long has an infinite error, which says all
                squares = np.einsum("ij,ij->i", chunk, chunk)
                bounds[-1, part] = np.where(np.isfinite(bounds[1, part]), squares, 0)
    return copies, bounds


def quantize_prefixes(lines: Array, centre: Array | None, axes: Array) -> tuple[Array, Array]:
    """As `quantize`, for the lines' coordinates along these axes. A fourth row has the norms of the rest."""
    copies = np.empty((len(lines), len(axes)), np.int8)
    bounds, turn = np.empty((BOUNDS_PER_LINE + 1, len(lines)), np.float32), axes.T.astype(np.float32)
    for part, chunk in _in_chunks(lines, centre, 16 * _CHUNK_ELEMENTS):
        with NO_FORK, np.errstate(all="ignore"):
            prefixes = chunk.astype(np.float32) @ turn
        targets = address(copies[part]), address(bounds[:, part])
        lib.tm_quantize_prefixes(
            address(chunk), address(prefixes), *chunk.shape, len(axes), *targets, len(lines)
        )
    return copies, bounds
