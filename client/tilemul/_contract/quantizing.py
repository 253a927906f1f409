"""From float weights to a `Quantized`. Each step is one IEEE operation, so every CPU gives the same bits."""

from typing import Any

import numpy as np

from tilemul._contract import quantized_parts as parts
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.quantized import Quantized, grouped, row_blocks

_LARGEST_WEIGHT = 1e38  # half a step beyond it is still a float32
_HALF = np.finfo(np.float16)


@in_default_mode
def quantize(
    weights: Any, bits: int = 4, group_size: int | None = 32, *, symmetric: bool = True
) -> Quantized:
    """Round weights of shape (outputs, inputs) to 4 or 8 bits, with a scale for each group of inputs.

        q = tilemul.quantize(weights, bits=4, group_size=32)

    A group is 16, 32, 64 or 128 values, or with `None` the whole row. Each weight moves by at most half its
    group's scale, and zero stays zero. `symmetric=False` gives each group a zero point too.
    """
    bits, group_size = parts.checked_bits(bits), parts.checked_group_size(group_size)
    if not isinstance(symmetric, bool | np.bool_):
        raise InvalidRequestError(f"symmetric must be True or False, not {repr(symmetric)[:40]}")
    weights = parts.matrix(weights, "weights")
    outputs, inputs = weights.shape
    codes = np.empty((outputs, -(-inputs * bits // 8)), np.uint8)
    scales = np.zeros((outputs, parts.group_count(inputs, group_size)), np.float32)
    zero_points = None if symmetric else np.zeros(scales.shape, np.int16)
    for rows in row_blocks(outputs, inputs):
        with np.errstate(over="ignore", invalid="ignore"):
            groups = grouped(weights[rows], group_size)
            low, high = _bounds(groups)
        if not (high - low <= _LARGEST_WEIGHT).all():
            _expect_in_range(weights[rows], rows.start)
        scales[rows] = (_symmetric_scales if symmetric else _asymmetric_scales)(low, high, bits)
        divisors = np.where(scales[rows] == 0, np.float32(1), scales[rows])
        np.rint(np.divide(groups, divisors[..., None], out=groups), out=groups)
        if zero_points is None:
            groups += 2 ** (bits - 1)
        else:
            zero_points[rows] = np.rint(-low / divisors)
            groups += zero_points[rows, :, None].astype(np.float32)
        levels = groups.clip(0, 2**bits - 1, out=groups).astype(np.uint8)
        codes[rows] = parts.packed(levels.reshape(len(levels), -1)[:, :inputs], bits)
    with np.errstate(over="ignore", under="ignore"):
        halves = scales.astype(np.float16)
    return Quantized._trusted(
        codes=codes,
        scales=halves if np.array_equal(halves, scales) else scales,
        zero_points=zero_points,
        bits=bits,
        signed=bool(symmetric),
        group_size=group_size,
        inputs=inputs,
    )


def _bounds(groups: Array) -> tuple[Array, Array]:
    """Each group's range, widened to hold zero, as float64."""
    axis = 2
    if groups.shape[2] <= parts.GROUP_SIZES[-1]:  # NumPy is slow to reduce a short last axis
        groups, axis = np.ascontiguousarray(groups.transpose(2, 0, 1)), 0
    low, high = groups.min(axis, initial=0), groups.max(axis, initial=0)
    return low.astype(np.float64), high.astype(np.float64)


def _expect_in_range(block: Array, first_row: int) -> None:
    parts.expect_finite(block, "weights", first_row)
    if (sizes := np.abs(block.astype(np.float64))).max() > _LARGEST_WEIGHT:
        row, column = np.unravel_index(sizes.argmax(), block.shape)
        raise InvalidRequestError(
            f"weights holds {block[row, column]} at [{first_row + row}, {column}]; "
            f"the most that can be quantized is {_LARGEST_WEIGHT}"
        )


def _symmetric_scales(low: Array, high: Array, bits: int) -> Array:
    larger, smaller = np.maximum(-low, high), np.minimum(-low, high)
    if bits == 8:
        return _rounded_up(larger / 127)
    # The scale's sign gives the larger side the level -8, which has no opposite.
    sizes = _rounded_up(np.maximum(larger / 8, smaller / 7.5))
    return np.where(high > -low, -sizes, sizes)


def _asymmetric_scales(low: Array, high: Array, bits: int) -> Array:
    return _rounded_up((high - low) / (2**bits - 1))


def _rounded_up(sizes: Array) -> Array:
    """The next float16 within its normal range, and elsewhere the next float32. So no weight is clipped."""
    sizes = np.abs(sizes)  # which zero NumPy's minimum gives depends on the CPU
    with np.errstate(under="ignore"):
        nearest = sizes.astype(np.float32)
    patterns = nearest.view(np.uint32) + (nearest < sizes)
    spare = np.uint32(2 ** (np.finfo(np.float32).nmant - _HALF.nmant) - 1)
    fits = (sizes >= float(_HALF.smallest_normal)) & (sizes <= float(_HALF.max))
    return np.where(fits, (patterns + spare) & ~spare, patterns).view(np.float32)
