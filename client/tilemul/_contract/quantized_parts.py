"""Checks on the arrays that make a `Quantized`, and the packing of its values into bytes."""

from typing import Any

import numpy as np

from tilemul._contract.convert import convert
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.sparse import is_sparse
from tilemul._contract.torch_tensors import from_torch, is_tensor

GROUP_SIZES = (16, 32, 64, 128)
_SIZES_IN_WORDS = "16, 32, 64 or 128 values, or the whole row"


def numbers(value: Any, name: str) -> Array:
    """An array, a list or a tensor as a dense array. `name` is what an error calls it."""
    if np.ma.is_masked(value):
        raise InvalidRequestError(f"{name} has masked values; choose what they count as with filled()")
    if is_tensor(value):
        value = from_torch(value, name)
    if isinstance(value, Csr) or is_sparse(value):
        raise InvalidRequestError(f"{name} is a sparse matrix, and must be dense")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind in "OSU":
        raise InvalidRequestError(f"{name} must be a dense array of numbers, not {repr(value)[:40]}")
    return array.astype(supported_dtype(array.dtype, f"the type of {name}"), copy=False)


def matrix(value: Any, name: str) -> Array:
    array = numbers(value, name)
    if array.ndim != 2:
        raise InvalidRequestError(f"{name} must have the shape (outputs, inputs), not {array.shape}")
    return array


def checked_bits(bits: Any) -> int:
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise InvalidRequestError(f"bits must be 4 or 8, not {repr(bits)[:40]}")
    return int(bits)


def checked_group_size(size: Any, name: str = "group_size") -> int | None:
    if size is not None and (not isinstance(size, int | np.integer) or size not in GROUP_SIZES):
        raise InvalidRequestError(
            f"{name} must be 16, 32, 64, 128, or None for the whole row, not {repr(size)[:40]}"
        )
    return None if size is None else int(size)


def group_count(inputs: int, group_size: int | None) -> int:
    return 1 if group_size is None else -(-inputs // group_size)


def inferred_group_size(scales: Array, outputs: int, inputs: int) -> int | None:
    """The size that gives as many groups as there are scales. With two groups or more, only one size can."""
    groups = scales.shape[1] if scales.ndim == 2 else 1
    if groups == 1:
        return inputs if inputs in GROUP_SIZES else None
    for size in GROUP_SIZES:
        if group_count(inputs, size) == groups:
            return size
    counts = sorted({1, *(group_count(inputs, size) for size in GROUP_SIZES)})
    raise InvalidRequestError(
        f"scales has shape {scales.shape}, but values of shape {(outputs, inputs)} need "
        f"{' or '.join(str((outputs, count)) for count in counts)}: a group is {_SIZES_IN_WORDS}"
    )


def _per_group(array: Array, shape: tuple[int, int], name: str) -> Array:
    if array.shape != shape and (*array.shape, 1) != shape:
        raise InvalidRequestError(
            f"{name} has shape {array.shape}, but needs {shape}: a value for each row and group"
        )
    return array.reshape(shape)


def expect_finite(array: Array, name: str, first_row: int = 0) -> None:
    if not (finite := np.isfinite(array)).all():
        row, column = map(int, np.unravel_index(finite.argmin(), array.shape))
        raise InvalidRequestError(
            f"{name} holds {array[row, column]} at [{first_row + row}, {column}]; it must be finite"
        )


def checked_scales(scales: Array, shape: tuple[int, int]) -> Array:
    scales = _per_group(scales, shape, "scales")
    expect_finite(scales, "scales")
    return scales if scales.dtype == np.float16 else convert(scales, np.float32, what="scales")


def checked_offsets(offsets: Array, shape: tuple[int, int]) -> Array:
    offsets = _per_group(offsets if offsets.ndim else np.broadcast_to(offsets, shape), shape, "offsets")
    expect_finite(offsets, "offsets")
    return convert(offsets, np.float32, what="offsets")


def checked_zero_points(points: Array, shape: tuple[int, int], bits: int) -> Array:
    points = _per_group(points if points.ndim else np.broadcast_to(points, shape), shape, "zero_points")
    points = convert(points, np.int16, what="zero_points")
    _expect_within(points, -(2 ** (bits - 1)), 2**bits - 1, "zero_points", bits)
    return points


def _expect_within(array: Array, low: int, high: int, name: str, bits: int) -> None:
    if int(array.min(initial=0)) < low or int(array.max(initial=0)) > high:
        at = np.unravel_index(((array < low) | (array > high)).argmax(), array.shape)
        raise InvalidRequestError(
            f"{name} holds {array[at]} at {list(map(int, at))}, which is out of range: "
            f"with {bits} bits they run from {low} to {high}"
        )


def codes_of(values: Array, bits: int) -> tuple[Array, bool]:
    """Checks and packs integers. Returns the codes, and whether the integers are signed."""
    if is_float(values.dtype) and values.size:
        raise InvalidRequestError(
            f"values must be integers, not {values.dtype.name}; tilemul.quantize() takes float weights"
        )
    half = 2 ** (bits - 1)
    signed = values.dtype.kind == "i" and bool(values.min(initial=0) < 0 or values.max(initial=0) < half)
    low = -half if signed else 0
    _expect_within(values, low, low + 2 * half - 1, "values", bits)
    codes = values.astype(np.uint8, order="C")
    codes += np.uint8(-low)
    return packed(codes, bits), signed


def packed(codes: Array, bits: int) -> Array:
    """Rows of one code a byte, as rows of `bits` a code. The earlier of a pair is in the low nibble."""
    if bits == 8:
        return codes
    pairs = codes[:, 0::2].copy()
    pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
    return pairs


def unpacked(codes: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each packed row, one a byte, in a new array."""
    if bits == 8:
        return codes[:, :count].copy()
    pairs = codes.astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)[:, :count]
