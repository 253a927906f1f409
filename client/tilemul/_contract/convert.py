"""Changing a matrix's type. Floats are rounded once, and a value that the type cannot hold is an error.

An array of Python numbers (dtype object) converts too, which keeps 64-bit integers exact. So does one of
`EXACT`, which holds the same in a fraction of the memory.
"""

import dataclasses
import math
import sys
from decimal import Decimal
from typing import Any, overload

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import BFLOAT16, DTYPES, Array, DType, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.json_arrays import EXACT_BELOW, LargeNumber
from tilemul._contract.raw import Allocate, blocks

_BLOCK_ELEMENTS = 1 << 17
_PYTHON_BLOCK_ELEMENTS = 1 << 12  # making Python numbers holds the GIL

EXACT = np.dtype([("nearest", np.float64), ("excess", np.int16)])
"""A number as the nearest float64, and what it has beyond that in halves. An odd excess means a fraction."""


@overload
def convert(data: Array, dtype: Any, *, what: str = ..., allocate: Allocate = ...) -> Array: ...
@overload
def convert(data: Csr, dtype: Any, *, what: str = ..., allocate: Allocate = ...) -> Csr: ...
@in_default_mode
def convert(
    data: Array | Csr, dtype: Any, *, what: str = "the matrix", allocate: Allocate = np.empty
) -> Array | Csr:
    """Converts a matrix to another type. With None it keeps its own, and Python numbers become float64."""
    if isinstance(data, Csr):
        return dataclasses.replace(data, data=convert(data.data, dtype, what=what, allocate=allocate))
    if dtype is None and data.dtype.kind != "O" and data.dtype != EXACT:
        return data
    target = DTYPES["float64"] if dtype is None else supported_dtype(dtype)
    if data.dtype == target:
        return data
    if data.dtype == EXACT and is_float(target):
        data = data["nearest"]
    result = allocate(data.shape, target)
    done = 0
    for block in blocks(data.shape, _PYTHON_BLOCK_ELEMENTS if data.dtype == EXACT else _BLOCK_ELEMENTS):
        part = data[block].ravel()
        if part.dtype == EXACT:
            part = _python_numbers(part) if part["excess"].any() else part["nearest"]
        with np.errstate(over="ignore", invalid="ignore"):
            values, fits = _to_float(part, target) if is_float(target) else _to_integer(part, target)
        if not fits.all():
            first = int(fits.argmin())
            position = [int(index) for index in np.unravel_index(done + first, data.shape)]
            shown = str(getattr(part[first], "exact", part[first]))[:40]
            raise InvalidRequestError(f"{what} holds {shown} at {position}, which {target.name} cannot hold")
        result[block] = values.reshape(result[block].shape)
        done += part.size
    return result


def excess(number: float) -> int:
    """A Python number's `excess` in `EXACT`. Beyond every integer type it does not matter, and is 0."""
    if not EXACT_BELOW <= abs(nearest := float(number)) <= 2**64:
        return 0
    exact = getattr(number, "exact", number)
    return math.floor(exact) + math.ceil(exact) - 2 * int(nearest)


def _python_numbers(part: Array) -> Array:
    numbers = (int(near) + Decimal(halves) / 2 if halves else near for near, halves in part.tolist())
    return np.fromiter(numbers, object, len(part))


def _to_float(part: Array, target: DType) -> tuple[Array, Array]:
    """The rounded values, and whether each fits."""
    if part.dtype.kind == "O":
        in_range = np.array(
            [not isinstance(value, int) or abs(value) <= sys.float_info.max for value in part], bool
        )
        values, fits = _to_float(np.where(in_range, part, 0).astype(np.float64), target)
        return values, fits & in_range
    if part.dtype == BFLOAT16:
        part = part.astype(np.float32)
    # ml_dtypes reaches bfloat16 through float32, which would round twice.
    values = (_float32_rounded_to_odd(part) if target == BFLOAT16 else part).astype(target)
    return values, np.isfinite(values) | ~np.isfinite(part)


def _float32_rounded_to_odd(part: Array) -> Array:
    """Rounds to odd, which keeps a trace of the lost bits, so that a coarser rounding sees no false tie."""
    if np.can_cast(part.dtype, np.float32):
        return part.astype(np.float32, copy=False)
    if part.dtype.kind in "iu" and part.itemsize == 8:
        odd = (part | ((part & 0x7FF) + 0x7FF)) >> 11 << 11
        part = np.where(np.abs(part.astype(np.float64)) < 2.0**53, part, odd)
    exact = part.astype(np.float64, copy=False)
    nearest = exact.astype(np.float32)
    toward_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact))
    rounded: Array = toward_zero | (nearest != exact)
    return rounded.view(np.float32)


def _to_integer(part: Array, target: DType) -> tuple[Array, Array]:
    """The values, and whether each is whole and in range."""
    low, high = (0, 1) if target.kind == "b" else (np.iinfo(target).min, np.iinfo(target).max)
    if part.dtype.kind == "O":
        exact = [value.exact if isinstance(value, LargeNumber) else value for value in part]
        fits = [low <= value <= high and value == int(value) for value in exact]
        values = [int(value) if fit else 0 for value, fit in zip(exact, fits, strict=True)]
        return np.array(values, target), np.array(fits, bool)
    if part.dtype.kind in "iu":
        return part.astype(target), (part >= low) & (part <= high)
    # `high + 1` is a power of two, which float64 holds exactly; `high` may not be.
    part = part.astype(np.float64)
    return part.astype(target), (part >= low) & (part < float(high + 1)) & (part == np.trunc(part))
