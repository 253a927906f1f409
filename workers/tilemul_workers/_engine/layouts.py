"""Moves bits between a matrix and its tiled form, on the native routines or on their NumPy reference."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._engine.native import FEATURE_BITS, FEATURES, address, ffi, lib

_ELEMENT_BYTES = (1, 2, 4, 8)


def packed_shape(
    shape: Sequence[int], tile: Sequence[int], *, transpose_inner: bool = False, transpose_outer: bool = False
) -> tuple[int, ...]:
    """The shape that `pack` gives a matrix, so that a caller can weigh the result before it is made."""
    rows, columns = _pair("shape", shape, least=0)
    tile_rows, tile_columns = _pair("tile", tile, least=1)
    grid, edges = (-(-rows // tile_rows), -(-columns // tile_columns)), (tile_rows, tile_columns)
    return (grid[::-1] if transpose_outer else grid) + (edges[::-1] if transpose_inner else edges)


def pack(
    x: Array,
    tile: Sequence[int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    pad: float = 0,
    out: Array | None = None,
    features: frozenset[str] = FEATURES,
) -> Array:
    """The 4-D tiled form of `x`, padded at the bottom and right.

    >>> pack(np.arange(6).reshape(2, 3), (2, 2), pad=9).tolist()
    [[[[0, 1], [3, 4]], [[2, 9], [5, 9]]]]
    """
    _check_source(x, "pack", dimensions=2)
    shape = packed_shape(x.shape, tile, transpose_inner=transpose_inner, transpose_outer=transpose_outer)
    pad_bits = _pad_bits(pad, x.dtype)
    x, out = _source_and_target(x, shape, out)
    tiles = out.transpose(_axes(transpose_inner, transpose_outer))
    layout = _describe(x, tiles, pad_bits, features)
    if layout is None:
        _pack_reference(_bits(x), _bits(tiles), pad_bits)
    else:
        lib.tm_pack(layout)
    return out


def unpack(
    x4: Array,
    shape: Sequence[int],
    *,
    transpose_inner: bool = False,
    transpose_outer: bool = False,
    out: Array | None = None,
    features: frozenset[str] = FEATURES,
) -> Array:
    """The top left `shape` of the matrix that `x4` holds; padding and surplus tiles are dropped.

    >>> unpack(np.array([[[[0, 1], [3, 4]], [[2, 9], [5, 9]]]]), (2, 3)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    _check_source(x4, "unpack", dimensions=4)
    rows, columns = _pair("shape", shape, least=0)
    axes = _axes(transpose_inner, transpose_outer)
    grid_rows, grid_columns, tile_rows, tile_columns = (x4.shape[axis] for axis in axes)
    if rows > grid_rows * tile_rows or columns > grid_columns * tile_columns:
        raise ValueError(
            f"shape {rows} x {columns} is larger than the {grid_rows * tile_rows} x "
            f"{grid_columns * tile_columns} that the tiles hold; give the transpose flags that pack was given"
        )
    x4, out = _source_and_target(x4, (rows, columns), out)
    layout = _describe(out, x4.transpose(axes), 0, features)
    if layout is None:
        _unpack_reference(_bits(x4).transpose(axes), _bits(out))
    else:
        lib.tm_unpack(layout)
    return out


def _pack_reference(matrix: Array, tiles: Array, pad_bits: int) -> None:
    grid_rows, grid_columns, tile_rows, tile_columns = tiles.shape
    padded = np.full((grid_rows * tile_rows, grid_columns * tile_columns), pad_bits, matrix.dtype)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    tiles[...] = padded.reshape(grid_rows, tile_rows, grid_columns, tile_columns).swapaxes(1, 2)


def _unpack_reference(tiles: Array, matrix: Array) -> None:
    grid_rows, grid_columns, tile_rows, tile_columns = tiles.shape
    padded = tiles.swapaxes(1, 2).reshape(grid_rows * tile_rows, grid_columns * tile_columns)
    matrix[...] = padded[: matrix.shape[0], : matrix.shape[1]]


def _describe(matrix: Array, tiles: Array, pad_bits: int, features: frozenset[str]) -> Any:
    """The native routines' parameters, or None if they may not run or a tile is not contiguous."""
    feature_bits, first_tile = _feature_bits(features), tiles[:1, :1].flags
    if feature_bits is None or not (first_tile.c_contiguous or first_tile.f_contiguous):
        return None
    fields = (
        *(address(matrix), *matrix.shape, *matrix.strides),
        *(
            address(tiles),
            *tiles.shape[:2],
            *tiles.strides[:2],
            *tiles.shape[2:],
            not first_tile.c_contiguous,
        ),
        *(matrix.itemsize, pad_bits, feature_bits),
    )
    return ffi.new("tm_layout *", fields)


@functools.cache
def _feature_bits(features: frozenset[str]) -> int | None:
    usable = features & FEATURES & FEATURE_BITS.keys()
    return sum(FEATURE_BITS[name] for name in usable) if usable else None


def _axes(transpose_inner: bool, transpose_outer: bool) -> tuple[int, ...]:
    """Turns (grid row, grid column, tile row, tile column) into the stored order, and back again."""
    return ((1, 0) if transpose_outer else (0, 1)) + ((3, 2) if transpose_inner else (2, 3))


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _pair(name: str, values: Sequence[int], *, least: int) -> tuple[int, int]:
    try:
        first, second = map(operator.index, values)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be two integers, not {values!r}") from None
    if min(first, second) < least or max(first, second) >= 2**63:
        raise ValueError(f"{name} must be two integers from {least} to 2**63 - 1, not {values!r}")
    return first, second


def _check_source(source: Array, operation: str, *, dimensions: int) -> None:
    if source.ndim != dimensions:
        raise ValueError(f"{operation} takes a {dimensions}-D array, not one of shape {source.shape}")
    if source.dtype.hasobject or source.itemsize not in _ELEMENT_BYTES:
        raise ValueError(f"{operation} moves numbers of 1, 2, 4 or 8 bytes, not {source.dtype}")


def _source_and_target(source: Array, shape: tuple[int, ...], out: Array | None) -> tuple[Array, Array]:
    if out is None:
        return source, np.empty(shape, source.dtype)
    if (out.shape, out.dtype) != (shape, source.dtype):
        raise ValueError(f"out must be {source.dtype} of shape {shape}, not {out.dtype} of shape {out.shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    return source.copy() if np.may_share_memory(source, out) else source, out


def _pad_bits(pad: float, dtype: np.dtype[Any]) -> int:
    """A float type may round the pad, but no type may wrap, truncate or overflow it."""
    if isinstance(pad, int) and pad == 0:  # small products pack often enough for the rest to show
        return 0
    try:
        with np.errstate(all="ignore"):
            element = np.array([pad], dtype)
        exact = dtype.kind in "biu"
        fits = element.item() == pad if exact else np.isfinite(element).item() == np.isfinite(float(pad))
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"pad {pad!r} is not a value of {dtype}")
    return int(_bits(element).item())
