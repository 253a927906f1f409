"""What the metrics need of a side: its lines' norms for cosine, and its centre for the Euclidean scan."""

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import address, lib
from tilemul_workers._product.product import Side

_CHUNK_ELEMENTS = 1 << 16
_CENTRE_SAMPLE = 1024


def _squares(side: Side) -> Array:
    """Each line's sum of squares, added in float64 from its first value to its last."""
    matrix = side.matrix
    if isinstance(matrix, Csr):
        lines = (
            matrix.indices if side.transposed else np.repeat(np.arange(side.lines), np.diff(matrix.indptr))
        )
        return np.bincount(lines, np.square(matrix.data.astype(np.float64)), side.lines)
    sums, each = np.zeros(side.lines), max(1, _CHUNK_ELEMENTS // max(side.depth, 1))
    for start in range(0, side.lines if side.depth else 0, each):
        squares = np.square(side.lines_at(slice(start, start + each)), dtype=np.float64)
        sums[start : start + each] = squares.cumsum(axis=1, out=squares)[
            :, -1
        ]  # `sum` has an order of its own
    return sums


def inverse_norms(side: Side, dtype: str) -> Array:
    """One over each line's norm, rounded once: 0 for a zero line, and NaN for one that is not finite."""
    with np.errstate(all="ignore"):
        norms = np.sqrt(_squares(side))
        inverses: Array = np.where(norms == 0, 0, np.where(np.isinf(norms), np.nan, 1 / norms))
        return inverses.clip(max=np.finfo(dtype).max).astype(dtype)


def write_inverse_norms(lines: Array, out: Array) -> None:
    """The same for a replay's few lines, into a contiguous column. NumPy's calls would cost far more."""
    if lib and lines.dtype == out.dtype == np.float32 and lines.flags.c_contiguous and lines.flags.aligned:
        lib.tm_inverse_norms(address(lines), *lines.shape, address(out))
    else:
        out[:, 0] = inverse_norms(Side("a", lines, False, None, "never"), out.dtype.name)


def centre(side: Side) -> Array:
    """A point among the side's lines: the median of a sample, which no outlier moves far."""
    sample = side.lines_at(slice(None, None, 1 + side.lines // _CENTRE_SAMPLE)).astype(np.float64)
    middle: Array = (
        np.median(np.where(np.isfinite(sample), sample, 0), axis=0) if len(sample) else np.zeros(side.depth)
    )
    return middle
