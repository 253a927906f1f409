"""Changing a matrix's type. Floats are rounded once, and a value that the type cannot hold is an error."""

import dataclasses
import math
from pathlib import Path
from typing import Any, overload

import numpy as np

from tilemul._csr import Csr
from tilemul._dtypes import BFLOAT16, DTYPES, Array, DType, is_float, supported_dtype
from tilemul._errors import InvalidRequestError
from tilemul._wire.json_arrays import LargeNumber
from tilemul._wire.raw import blocks
from tilemul_service._formats.reading import Reading, allocator

_BLOCK_ELEMENTS = 1 << 17
_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]


@overload
def convert(data: Array, dtype: Any, *, what: str = ..., scratch_dir: Path | None = ...) -> Array: ...
@overload
def convert(data: Csr, dtype: Any, *, what: str = ..., scratch_dir: Path | None = ...) -> Csr: ...
def convert(
    data: Array | Csr, dtype: Any, *, what: str = "the matrix", scratch_dir: Path | None = None
) -> Array | Csr:
    """The same values in another type. With None they keep theirs, and untyped numbers become float64."""
    if isinstance(data, Csr):
        return dataclasses.replace(data, data=convert(data.data, dtype, what=what, scratch_dir=scratch_dir))
    if dtype is None and data.dtype.kind != "O":
        return data
    target = _FLOAT64 if dtype is None else supported_dtype(dtype)
    if data.dtype == target:
        return data
    result = allocator(scratch_dir)(data.shape, target)
    done = 0
    for block in blocks(data.shape, _BLOCK_ELEMENTS):
        part = data[block].ravel()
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


def typed_operands(
    a: Reading, b: Reading, a_dtype: str | None, b_dtype: str | None
) -> tuple[Array | Csr, Array | Csr]:
    """Both operands of a product with a type. Untyped numbers take theirs from the option or the other side."""
    a_type, b_type = _declared_type(a, a_dtype, "a"), _declared_type(b, b_dtype, "b")
    return _typed(a, a_type, b_type, "a"), _typed(b, b_type, a_type, "b")


def _declared_type(operand: Reading, option: str | None, side: str) -> DType | None:
    if not operand.typed:
        return None if option is None else supported_dtype(option, f"{side}_dtype")
    if option is not None and option != operand.data.dtype.name:
        raise InvalidRequestError(
            f"{side}_dtype={option} is for JSON and CSV numbers, but {side} is {operand.data.dtype.name} "
            "already; leave the option out, or convert the operand first"
        )
    return operand.data.dtype


def _typed(operand: Reading, own: DType | None, other: DType | None, side: str) -> Array | Csr:
    if operand.typed:
        return operand.data
    if own is None:
        if other is not None and other.itemsize == 1:
            raise InvalidRequestError(
                f"the numbers of {side} carry no type, and beside {other.name} they could be integers or "
                f"floats; set {side}_dtype, for example to int8, uint8 or float32"
            )
        own = _FLOAT32 if other is not None and is_float(other) and other.itemsize <= 4 else _FLOAT64
    return convert(operand.data, own, what=side)


def _to_float(part: Array, target: DType) -> tuple[Array, Array]:
    """The rounded values, and whether each fits."""
    if part.dtype.kind == "O":
        part = part.astype(np.float64)
    elif part.dtype == BFLOAT16:
        part = part.astype(np.float32)
    # ml_dtypes reaches bfloat16 through float32, which would round twice.
    values = (_float32_rounded_to_odd(part) if target == BFLOAT16 else part).astype(target)
    return values, np.isfinite(values) | ~np.isfinite(part)


def _float32_rounded_to_odd(part: Array) -> Array:
    """Rounding to odd keeps a trace of the lost bits, so a later, coarser rounding sees no false tie."""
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
        fits = [math.isfinite(value) and low <= value <= high and value == int(value) for value in exact]
        values = [int(value) if fit else 0 for value, fit in zip(exact, fits, strict=True)]
        return np.array(values, target), np.array(fits, bool)
    if part.dtype.kind in "iu":
        return part.astype(target), (part >= low) & (part <= high)
    # `high + 1` is a power of two, which float64 holds exactly; `high` may not be.
    part = part.astype(np.float64)
    return part.astype(target), (part >= low) & (part < float(high + 1)) & (part == np.trunc(part))
