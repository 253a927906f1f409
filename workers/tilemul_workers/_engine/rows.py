"""Row functions: what a neural network does between its products, in float32.

No result depends on the other rows, the threads or the kernel family. The C code is in `_c/rows/`.
"""

import math
from typing import Any

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import Error, InvalidRequestError
from tilemul_workers._engine.binding import Pool
from tilemul_workers._engine.native import FEATURE_BITS, LOAD_FAILURE, address, ffi, lib

MAPS = ("exp", "log", "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_tanh", "sin", "cos", "sqrt", "rsqrt")
"""The functions of one value."""

_CODES = {name: getattr(lib, f"TM_{name.upper()}") for name in MAPS if lib}
_FLOAT32 = DTYPES["float32"]
_FLOATS = ffi and ffi.typeof("float[]")
_ATTENTION = ffi and ffi.typeof("tm_attention *")


def _floats(array: Array) -> Any:
    """A pointer to its values in row-major order, which keeps them alive."""
    return ffi.from_buffer(_FLOATS, np.ascontiguousarray(array, _FLOAT32))


def _strided(array: Array) -> tuple[Any, tuple[int, ...]]:
    return address(array), array.strides


def _check(status: int) -> None:
    if status:
        raise MemoryError


class RowFunctions:
    """One kernel family's row functions, on a pool's threads. They take float32 arrays with any strides."""

    def __init__(self, pool: Pool, family: str) -> None:
        if LOAD_FAILURE:
            raise Error(LOAD_FAILURE)
        self._pool, self._family = pool.native, FEATURE_BITS[family]

    def map(self, name: str, x: Array) -> Array:
        """One of `MAPS`, for each value."""
        out = np.empty(x.shape, _FLOAT32)
        lib.tm_map(self._pool, self._family, _CODES[name], _floats(x), _floats(out), x.size)
        return out

    def power(self, bases: Array, exponents: Array) -> Array:
        bases, exponents = np.broadcast_arrays(bases, exponents)
        out = np.empty(bases.shape, _FLOAT32)
        lib.tm_power(self._pool, self._family, _floats(bases), _floats(exponents), _floats(out), out.size)
        return out

    def normalize(
        self,
        x: Array,
        shape: tuple[int, ...],
        weight: Array | None,
        bias: Array | None,
        epsilon: float,
        *,
        centres: bool,
    ) -> Array:
        """Layer normalization over the last axes, which have this shape. RMS, unless it `centres`."""
        if x.shape[-len(shape) :] != shape:
            raise InvalidRequestError(f"a norm over {shape} does not fit an input of {x.shape}")
        if (weight is not None and weight.shape != shape) or (bias is not None and bias.shape != shape):
            raise InvalidRequestError(f"a norm over {shape} needs a weight and a bias of that shape")
        out, width = np.empty(x.shape, _FLOAT32), math.prod(shape)
        lib.tm_normalize(
            self._pool,
            self._family,
            _floats(x),
            _floats(out),
            width and x.size // width,
            width,
            ffi.NULL if weight is None else _floats(weight),
            ffi.NULL if bias is None else _floats(bias),
            epsilon,
            centres,
        )
        return out

    def softmax(self, x: Array, *, takes_log: bool = False) -> Array:
        """Along the last axis. Entries of `-inf` change no other, wherever they are."""
        out, width = np.empty(x.shape, _FLOAT32), math.prod(x.shape[-1:])
        rows = width and x.size // width
        lib.tm_softmax(self._pool, self._family, _floats(x), _floats(out), rows, width, takes_log)
        return out

    def sum(self, x: Array, axes: tuple[int, ...], *, averages: bool = False) -> Array:
        """The sum or mean over rising axes, in float64 and in order. So zeros change no sum."""
        first = axes[0] if axes else 0
        stop = first + len(axes)
        x = np.moveaxis(x, axes, range(first, stop))
        before, length, after = x.shape[:first], math.prod(x.shape[first:stop]), x.shape[stop:]
        out, sizes = np.empty(before + after, _FLOAT32), (math.prod(before), length, math.prod(after))
        lib.tm_sum(self._pool, self._family, _floats(x), _floats(out), *sizes, length if averages else 1)
        return out

    def matmul(self, a: Array, b: Array) -> Array:
        """As NumPy's, but each sum is one chain of fused multiply-adds. So zeros change no sum."""
        left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        if not (a.ndim and b.ndim) or left.shape[-1] != right.shape[-2]:
            raise InvalidRequestError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
        (rows, depth), columns = left.shape[-2:], right.shape[-1]
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        items = math.prod(batch[:-1]), math.prod(batch[-1:])
        left, right = (
            np.broadcast_to(x, batch + x.shape[-2:]).reshape(items + x.shape[-2:]) for x in (left, right)
        )
        out = np.empty(batch + a.shape[-2:-1] + (columns,) * (b.ndim > 1), _FLOAT32)
        fields = _strided(left), _strided(right), address(out), *items, rows, depth, columns
        _check(lib.tm_chain_product(self._pool, self._family, ffi.new("tm_chained *", fields)))
        return out

    def attend(
        self, query: Array, key: Array, value: Array, mask: Array | None, scale: float, *, is_causal: bool
    ) -> Array:
        """Scaled dot-product attention of arrays that are batch x heads x positions x features.

        Neighbouring heads of `query` may share one of `key` and `value`. The mask has bools that allow a key,
        or floats that are added to its score. A query that may see no key gives zeros.
        """
        (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = query.shape, value.shape
        if (
            key.shape != (batch, key_heads, keys, depth)
            or len(value) != batch
            or not key_heads
            or heads % key_heads
        ):
            raise InvalidRequestError(
                f"attention's query {query.shape}, key {key.shape} and value {value.shape} do not fit"
            )
        if value.strides[3] != value.itemsize:
            value = value.copy()
        if mask is not None:
            mask = np.broadcast_to(mask, (batch, heads, queries, keys))
        out = np.empty((batch, queries, heads, value_depth), _FLOAT32)  # as the next layer reads it
        by_head = out.swapaxes(1, 2)
        fields = (
            *(_strided(query), _strided(key), _strided(value), (address(out), by_head.strides)),
            () if mask is None else _strided(mask),
            *(batch, heads, key_heads, queries, keys, depth, value_depth, scale),
            *(mask is not None and mask.dtype.kind == "b", is_causal),
        )
        _check(lib.tm_attend(self._pool, self._family, ffi.new(_ATTENTION, fields)))
        return by_head
