"""Checks the epilogue's options against the product's types, and gives each the type that it computes in."""

import dataclasses
import math

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.options import Options
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._product.product import Sums

_INT64 = (-(2**63), 2**63 - 1)
_INTEGER_ONLY = ("multiplier", "exponent", "out_zero_point")


def _range_of(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _whole(name: str, values: Array, limits: tuple[int, int], why: str = "") -> Array:
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.rint(values))).all():
        raise InvalidRequestError(f"option {name!r} must hold whole numbers{why}")
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not max(limits[0], _INT64[0]) <= value <= min(limits[1], _INT64[1]):
            raise InvalidRequestError(
                f"option {name!r} holds {value}, outside {limits[0]} to {limits[1]}{why}"
            )
    return values.astype(np.int64, copy=False)


def _real(name: str, values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    if (np.isinf(cast) & np.isfinite(values)).any():
        raise InvalidRequestError(f"option {name!r} holds a value too large for {dtype}")
    return cast


def _check_length(name: str, values: Array, length: int, of_what: str) -> None:
    if values.size not in (1, length):
        raise InvalidRequestError(
            f"option {name!r} has {values.size} values; give one, or {length}, one for each {of_what}"
        )


def checked_zero_point(side: str, values: Array | str, dtype: DType, lines: int) -> Array:
    assert not isinstance(values, str)
    name = f"{side}_zero_point"
    if is_float(dtype):
        raise InvalidRequestError(f"option {name!r} is for an integer operand, and {side} is {dtype}")
    _check_length(name, values, lines, "row of a" if side == "a" else "column of b")
    return _whole(name, values, _range_of(dtype), f", as {side} is {dtype}").reshape(-1)


def _channel(options: Options, name: str, shape: tuple[int, int]) -> Array | None:
    values: Array | None = getattr(options, name)
    if values is None:
        return None
    axis = options.channel_axis
    _check_length(name, values, shape[axis], f"{('row', 'column')[axis]} of the result (channel_axis={axis})")
    return values.reshape((1, values.size) if axis else (values.size, 1))


def _clamp(options: Options) -> tuple[float | None, float | None]:
    low, high = options.clamp or (None, None)
    if any(bound is not None and math.isnan(bound) for bound in (low, high)):
        raise InvalidRequestError("option 'clamp' holds NaN; use None or null for no bound")
    if low is not None and high is not None and low > high:
        raise InvalidRequestError(f"option 'clamp' has its low bound {low} above its high bound {high}")
    return None if low == -math.inf else low, None if high == math.inf else high


def _float_result(options: Options, sums: Sums, out_dtype: DType, shape: tuple[int, int]) -> Epilogue:
    for name in _INTEGER_ONLY:
        if getattr(options, name) is not None:
            raise InvalidRequestError(
                f"option {name!r} is for an integer result, and this one is {out_dtype}"
            )
    dtype = DTYPES["float64" if sums == "integer" else sums]
    bias, scale = (
        None if (values := _channel(options, name, shape)) is None else _real(name, values, dtype)
        for name in ("bias", "scale")
    )
    low = high = None
    if options.clamp:
        with np.errstate(over="ignore"):
            low, high = (None if bound is None else float(dtype.type(bound)) for bound in _clamp(options))
    takes_root = options.metric == "euclidean"
    return Epilogue(
        out_dtype, sums == "integer", bias=bias, scale=scale, low=low, high=high, takes_root=takes_root
    )


def _check_rescaling(options: Options, out_dtype: DType) -> None:
    if options.scale is not None and options.multiplier is not None:
        raise InvalidRequestError("give either 'scale' or 'multiplier', not both")
    if (options.multiplier is None) != (options.exponent is None):
        raise InvalidRequestError("options 'multiplier' and 'exponent' go together; give both")
    if options.scale is not None or options.multiplier is not None:
        if options.out_dtype is None:
            name = "multiplier" if options.scale is None else "scale"
            raise InvalidRequestError(f"with integer operands, option {name!r} needs out_dtype")
    elif out_dtype.itemsize < 4:
        raise InvalidRequestError(f"an {out_dtype} result needs 'scale', or 'multiplier' with 'exponent'")
    elif options.out_zero_point is not None:
        raise InvalidRequestError("option 'out_zero_point' needs 'scale', or 'multiplier' with 'exponent'")
    if options.scale is not None and not np.isfinite(np.asarray(options.scale)).all():
        raise InvalidRequestError("option 'scale' must be finite for an integer result")


def _integer_result(options: Options, out_dtype: DType, shape: tuple[int, int]) -> Epilogue:
    _check_rescaling(options, out_dtype)
    why = f", as the result is {out_dtype}"
    bias, scale, multiplier, exponent = (
        _channel(options, name, shape) for name in ("bias", "scale", "multiplier", "exponent")
    )
    low, high = (
        None if bound is None else int(_whole("clamp", np.array(bound), _INT64, why))
        for bound in _clamp(options)
    )
    zero_point, (least, most) = options.out_zero_point or 0, _range_of(out_dtype)
    if not least <= zero_point <= min(most, _INT64[1]):
        raise InvalidRequestError(
            f"option 'out_zero_point' holds {zero_point}, outside {least} to {most}{why}"
        )
    return Epilogue(
        out_dtype,
        integer_sums=True,
        bias=None if bias is None else _whole("bias", bias, _INT64, why),
        scale=None if scale is None else scale.astype(np.float64),
        multiplier=None
        if multiplier is None
        else _whole("multiplier", multiplier, (0, 2**31 - 1)).astype(np.int32),
        exponent=None if exponent is None else _whole("exponent", exponent, (-31, 30)).astype(np.int32),
        out_zero_point=zero_point,
        low=low,
        high=high,
    )


def checked_epilogue(options: Options, sums: Sums, default_dtype: DType, shape: tuple[int, int]) -> Epilogue:
    out_dtype = default_dtype if options.out_dtype is None else DTYPES[options.out_dtype]
    if is_float(out_dtype):
        return _float_result(options, sums, out_dtype, shape)
    if sums != "integer":
        raise InvalidRequestError(
            f"out_dtype is {out_dtype}, but a product with a float operand gives floats"
        )
    if out_dtype.kind == "b":
        raise InvalidRequestError("out_dtype cannot be bool: take the counts, and compare them with zero")
    return _integer_result(options, out_dtype, shape)


def unrounded(epilogue: Epilogue, sums: Sums) -> Epilogue:
    """The epilogue without its last rounding to a narrower float, which would make false ties."""
    dtype = DTYPES["float64" if sums == "integer" else sums]
    return dataclasses.replace(epilogue, out_dtype=dtype) if is_float(epilogue.out_dtype) else epilogue
