"""Checks the epilogue's options against the product's types, and gives each the type that it computes in."""

import array
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array, DType, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul_workers._ops.epilogue import Epilogue
from tilemul_workers._product.signature import Role, Signature

_INT64 = (-(2**63), 2**63 - 1)
_CHANNELS = ("bias", "scale", "multiplier", "exponent")

Lengths = list[tuple[str, int, int]]
"""The checks add each vector to such a list: its name, its length, and the axis that it must fit."""


def _range_of(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _whole(name: str, values: Array, limits: tuple[int, int], why: str = "") -> Array:
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.rint(values))).all():
        raise InvalidRequestError(f"option {name!r} must hold whole numbers{why}")
    if limits == _INT64 and values.dtype == np.int64:
        return values
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not max(limits[0], _INT64[0]) <= value <= min(limits[1], _INT64[1]):
            raise InvalidRequestError(
                f"option {name!r} holds {value}, outside {limits[0]} to {limits[1]}{why}"
            )
    return values.astype(np.int64, copy=False)


def _real(name: str, values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore"):
        cast = values.astype(dtype)
    if np.isinf(cast).any() and (np.isinf(cast) & np.isfinite(values)).any():
        raise InvalidRequestError(f"option {name!r} holds a value too large for {dtype}")
    return cast


def length_error(name: str, length: int, axis: int, wanted: int) -> InvalidRequestError:
    line = ("row", "column")[axis]
    of_what = f"the result (channel_axis={axis})" if name in _CHANNELS else name[0]
    return InvalidRequestError(
        f"option {name!r} has {length} values; give one, or {wanted}, one for each {line} of {of_what}"
    )


def checked_zero_point(
    signature: Signature, role: Role, given: Mapping[str, Any], lengths: Lengths
) -> Array | None:
    name, metric = f"{role.name}_zero_point", signature.options.metric
    if (values := given.get(name)) is None:
        return None
    if is_float(role.dtype):
        raise InvalidRequestError(
            f"option {name!r} is for an integer operand, and {role.name} is {role.dtype}"
        )
    if signature.sparse_sides:
        raise InvalidRequestError("a product with a sparse operand takes no zero points")
    if metric != "dot":
        raise InvalidRequestError(f"metric={metric!r} takes no zero points; subtract them first")
    if values.size != 1:
        lengths.append((name, values.size, "ab".index(role.name)))
    return _whole(name, values, _range_of(role.dtype), f", as {role.name} is {role.dtype}").reshape(-1)


def _channel(signature: Signature, name: str, values: Array, lengths: Lengths) -> Array:
    """The values as a row, or as a column."""
    axis, size = signature.options.channel_axis, values.size
    if size != 1:
        lengths.append((name, size, axis))
    return values.reshape((1, size) if axis else (size, 1))


def _clamp(low: float | None, high: float | None) -> tuple[float | None, float | None]:
    if low != low or high != high:
        raise InvalidRequestError("option 'clamp' holds NaN; use None or null for no bound")
    if low is not None and high is not None and low > high:
        raise InvalidRequestError(f"option 'clamp' has its low bound {low} above its high bound {high}")
    return None if low == -math.inf else low, None if high == math.inf else high


def rounded(number: float, dtype: DType) -> float:
    """The nearest float32 or float64, which may be infinite."""
    if dtype.itemsize == 8:
        return float(number)
    return array.array("f", (number,))[0]


def float_epilogue(signature: Signature, given: Mapping[str, Any], lengths: Lengths) -> Epilogue:
    options, dtype = signature.options, DTYPES[signature.real_type]
    if "multiplier" in given or "exponent" in given or options.out_zero_point is not None:
        name = next((name for name in ("multiplier", "exponent") if name in given), "out_zero_point")
        raise InvalidRequestError(
            f"option {name!r} is for an integer result, and this one is {signature.dtype}"
        )
    epilogue = Epilogue(signature.score_dtype, signature.sums == "integer")
    epilogue.takes_root = options.metric == "euclidean"
    if "bias" in given:
        epilogue.bias = _channel(signature, "bias", _real("bias", given["bias"], dtype), lengths)
    if "scale" in given:
        epilogue.scale = _channel(signature, "scale", _real("scale", given["scale"], dtype), lengths)
    if "clamp" in given:
        low, high = _clamp(*given["clamp"])
        epilogue.low = None if low is None else rounded(low, dtype)
        epilogue.high = None if high is None else rounded(high, dtype)
    return epilogue


def _check_rescaling(signature: Signature, given: Mapping[str, Any]) -> None:
    options, dtype = signature.options, signature.dtype
    if "scale" in given and "multiplier" in given:
        raise InvalidRequestError("give either 'scale' or 'multiplier', not both")
    if ("multiplier" in given) != ("exponent" in given):
        raise InvalidRequestError("options 'multiplier' and 'exponent' go together; give both")
    if "scale" in given or "multiplier" in given:
        if options.out_dtype is None:
            name = "scale" if "scale" in given else "multiplier"
            raise InvalidRequestError(f"with integer operands, option {name!r} needs out_dtype")
    elif dtype.itemsize < 4:
        raise InvalidRequestError(f"an {dtype} result needs 'scale', or 'multiplier' with 'exponent'")
    elif options.out_zero_point is not None:
        raise InvalidRequestError("option 'out_zero_point' needs 'scale', or 'multiplier' with 'exponent'")
    if "scale" in given and not np.isfinite(given["scale"]).all():
        raise InvalidRequestError("option 'scale' must be finite for an integer result")


def integer_epilogue(signature: Signature, given: Mapping[str, Any], lengths: Lengths) -> Epilogue:
    _check_rescaling(signature, given)
    epilogue = Epilogue(signature.dtype, integer_sums=True)
    if not given:
        return epilogue
    why = f", as the result is {signature.dtype}"
    channels = {name: _channel(signature, name, given[name], lengths) for name in _CHANNELS if name in given}
    epilogue.low, epilogue.high = (
        None if bound is None else int(_whole("clamp", np.array(bound), _INT64, why))
        for bound in _clamp(*given.get("clamp", (None, None)))
    )
    if zero_point := signature.options.out_zero_point:
        least, most = _range_of(signature.dtype)
        if not least <= zero_point <= min(most, _INT64[1]):
            raise InvalidRequestError(
                f"option 'out_zero_point' holds {zero_point}, outside {least} to {most}{why}"
            )
        epilogue.out_zero_point = zero_point
    if "bias" in channels:
        epilogue.bias = _whole("bias", channels["bias"], _INT64, why)
    if "scale" in channels:
        epilogue.scale = channels["scale"].astype(np.float64)
    if "multiplier" in channels:
        epilogue.multiplier = _whole("multiplier", channels["multiplier"], (0, 2**31 - 1)).astype(np.int32)
        epilogue.exponent = _whole("exponent", channels["exponent"], (-31, 30)).astype(np.int32)
    return epilogue
