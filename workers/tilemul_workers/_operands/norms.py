"""What a cosine needs of each line: its inverse norm, its cosine with itself, and a scale if it is extreme.

A norm's squares are added in float64, from the first value to the last. A product's sum has another order,
so a line's cosine with itself may fall just short of 1. A cosine that reaches those of both its lines is 1.

A line whose norm is so large or small that a sum could overflow or vanish is read times a power of two.
That depends on the line alone, and leaves its direction as it is.
"""

import math
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul_workers._engine.binding import type_code
from tilemul_workers._engine.native import FEATURE_BITS, FEATURES, address, ffi, lib

_CHUNK_ELEMENTS = 1 << 16
_LEAST_INVERSE, _MOST_INVERSE = 2.0**-56, 2.0**40  # no sparse line that pruning takes lies outside these
_AVX2 = FEATURE_BITS["avx2"] if "avx2" in FEATURES else 0


class Summing(NamedTuple):
    """How a cosine's products are added up."""

    dtype: str
    in_runs: bool  # if not, in one chain, as beside a sparse operand


class Norms(NamedTuple):
    """One value for each line, as it is read."""

    inverses: Array  # rounded once: 0 for a zero line, and NaN for one that is not finite
    selves: Array  # its cosine with itself, and at most 1
    shifts: Array | None = None  # it is read times 2 to this power. None where all are 0

    def of(self, lines: Array) -> "Norms":
        shifts = None if self.shifts is None else self.shifts[lines]
        return Norms(self.inverses[lines], self.selves[lines], shifts)


def joined(parts: list[Norms]) -> Norms:
    inverses, selves = np.concatenate([x.inverses for x in parts]), np.concatenate([x.selves for x in parts])
    if all(x.shifts is None for x in parts):
        return Norms(inverses, selves)
    shifts = [np.zeros(len(x.selves), np.int16) if x.shifts is None else x.shifts for x in parts]
    return Norms(inverses, selves, np.concatenate(shifts))


def shifted(values: Array, shifts: Array) -> Array:
    """The floats times 2 to these powers, in their own type."""
    with np.errstate(all="ignore"):
        wide = values if values.itemsize > 2 else values.astype(np.float32)
        scaled: Array = np.ldexp(wide, shifts).astype(values.dtype, copy=False)
    return scaled


def of_dense(lines: Array, summing: Summing) -> Norms:
    """The norms along the last axis."""
    if lines.ndim > 2:
        flat = of_dense(lines.reshape(math.prod(lines.shape[:-1]), lines.shape[-1]), summing)
        return flat.of(np.arange(len(flat.selves)).reshape(lines.shape[:-1]))
    dtype, count, shifts = DTYPES[summing.dtype], len(lines), None
    inverses, selves = np.empty(count, dtype), np.empty(count, dtype)
    each = _CHUNK_ELEMENTS // (lines.shape[1] or 1) or 1
    for start in range(0, count, each):
        own = slice(start, start + each)
        chunk, out = lines[own], (inverses[own], selves[own])
        if _measure(chunk, None, summing, *out) and is_float(lines.dtype):
            odd = np.flatnonzero(_is_unusual(out[0]))
            if (found := _shifts(_sizes(chunk[odd]).max(axis=1, initial=0))).any():
                shifts = np.zeros(count, np.int16) if shifts is None else shifts
                shifts[start + odd] = found
                _measure(shifted(chunk, shifts[own, None]), None, summing, *out)
    return Norms(inverses, selves, shifts)


def of_entries(values: Array, line_of: Array, count: int, summing: Summing) -> Norms:
    """The norms of `count` sparse lines. Each line's entries come in the order of their indices."""
    inverses, selves = np.empty((2, count), summing.dtype)
    if _measure(values, line_of, summing, inverses, selves) and is_float(values.dtype):
        odd, peaks = _is_unusual(inverses)[line_of], np.zeros(count)
        with np.errstate(invalid="ignore"):
            np.maximum.at(peaks, line_of[odd], _sizes(values[odd]))
        if peaks.any() and (shifts := _shifts(peaks)).any():
            _measure(shifted(values, shifts[line_of]), line_of, summing, inverses, selves)
            return Norms(inverses, selves, shifts)
    return Norms(inverses, selves)


def _is_unusual(inverses: Array) -> Array:
    return ~((inverses >= _LEAST_INVERSE) & (inverses <= _MOST_INVERSE))


def _sizes(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        sizes: Array = np.abs(values.astype(np.float64))
    return sizes


def _shifts(peaks: Array) -> Array:
    """The powers of two that bring these sizes just under 1. A size that is 0 or not finite has none."""
    shifts: Array = -np.frexp(np.where(np.isfinite(peaks), peaks, 0))[1].astype(np.int16)
    return shifts


def _measure(values: Array, line_of: Array | None, summing: Summing, inverses: Array, selves: Array) -> bool:
    """Fills the last two, for dense lines or for entries. True if any norm is unusual."""
    dtype: DType = inverses.dtype
    if not (values.dtype == dtype and values.flags.c_contiguous and values.flags.aligned):
        values = values.astype(dtype, order="C")
    if not lib:
        return _measure_in_numpy(values, line_of, inverses, selves)
    sizes = len(inverses), values.shape[-1], values.size, summing.in_runs, _LEAST_INVERSE, _MOST_INVERSE
    job = ffi.new("tm_measuring *", (address(values), address(inverses), address(selves), *sizes))
    job.type, job.features = type_code(dtype), _AVX2
    if line_of is not None:
        line_of, squares = np.require(line_of, np.int32, ("C", "A")), np.zeros(len(inverses))
        job.line_of, job.squares = address(line_of), address(squares)
    return bool(lib.tm_measure(job))


def _measure_in_numpy(values: Array, line_of: Array | None, inverses: Array, selves: Array) -> bool:
    """The specification of the inverses. Without compiled kernels, only the NumPy reference sums."""
    if line_of is None:
        line_of = np.arange(len(values)).repeat(values.shape[1])
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.bincount(line_of, np.square(values.ravel(), dtype=np.float64), len(inverses)))
        inverses[:] = np.where(norms == 0, 0, np.where(np.isinf(norms), np.nan, 1 / norms))
    selves[:] = 1
    return bool(_is_unusual(inverses).any())
