"""The number types that a matrix may have, by name."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilemul._contract.errors import InvalidRequestError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

_INTEGER_NAMES = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
DTYPES: dict[str, DType] = {
    "bfloat16": BFLOAT16,
    **{name: np.dtype(name) for name in ["float16", "float32", "float64", "bool", *_INTEGER_NAMES]},
}


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def quantized_text(bits: int, group_size: int | None) -> str:
    return f"{bits} bits in " + (f"groups of {group_size}" if group_size else "whole rows")


def supported_dtype(spelling: Any, what: str = "dtype") -> DType:
    """The native-order type that a NumPy name, type or dtype stands for; `what` names it in the error."""
    try:
        name = np.dtype(spelling).name
    except (TypeError, ValueError, SyntaxError):
        name = str(spelling)
    if name.startswith("complex"):
        raise InvalidRequestError(
            f"{what} is {name}: complex numbers are not supported; "
            "multiply the real and imaginary parts separately"
        )
    if name not in DTYPES:
        raise InvalidRequestError(f"{what} is {name[:60]!r}; use one of {', '.join(DTYPES)}")
    return DTYPES[name]
