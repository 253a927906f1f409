"""Matrices from parsed JSON: nested lists, or an object with `data` and perhaps `shape` and `dtype`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul._contract.convert import convert
from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.sparse import csr_from_parts
from tilemul._contract.wire.json_arrays import EXACT_BELOW, NON_FINITE, LargeNumber, dumps
from tilemul._contract.wire.raw import checked_shape
from tilemul_workers._product.request import Operand

_NUMBER_TYPES = frozenset({int, float, bool, LargeNumber})
_SPARSE_MEMBERS = frozenset({"data", "indices", "indptr", "shape"})
_MEMBERS = _SPARSE_MEMBERS | {"dtype"}


def from_json(value: Any, what: str = "matrix") -> Operand:
    """The matrix that a value from `json_arrays.loads` stands for; `what` names it in errors."""
    if not isinstance(value, dict):
        return Operand(_array(value, what), typed=False)
    if unknown := sorted(value.keys() - _MEMBERS):
        raise InvalidRequestError(
            f"{what} has the unknown member {unknown[0][:60]!r}; use {', '.join(sorted(_MEMBERS))}"
        )
    sparse = "indices" in value or "indptr" in value
    if missing := sorted((_SPARSE_MEMBERS if sparse else {"data"}) - value.keys()):
        raise InvalidRequestError(f"{what} lacks the member {missing[0]!r}")
    data = _array(value["data"], f"{what}.data")
    if typed := value.get("dtype") is not None:
        data = convert(data, supported_dtype(str(value["dtype"]), f"{what}.dtype"), what=f"{what}.data")
    if sparse:
        indices, indptr, shape = (
            convert(_array(value[part], f"{what}.{part}"), np.int64, what=f"{what}.{part}")
            for part in ("indices", "indptr", "shape")
        )
        return Operand(csr_from_parts(_summable(data, what), indices, indptr, shape, what), typed=typed)
    return Operand(data if value.get("shape") is None else _shaped(data, value["shape"], what), typed=typed)


def untyped_array(numbers: Sequence[float]) -> Array:
    """A vector of float64, or of the numbers themselves where float64 might have lost digits."""
    array = np.array(numbers, np.float64)
    if (np.isfinite(array) & (np.abs(array) >= EXACT_BELOW)).any():
        return np.array(numbers, object)
    return array


def _array(value: Any, what: str) -> Array:
    shape: list[int] = []
    items = [value]
    while items and type(items[0]) is list:
        size = len(items[0])
        for index, item in enumerate(items):
            if type(item) is not list or len(item) != size:
                found = f"has length {len(item)}" if type(item) is list else "is not a list"
                raise InvalidRequestError(
                    f"{what} is ragged: {_path(index, shape)} {found}, "
                    f"but {_path(0, shape)} has length {size}"
                )
        shape.append(size)
        items = list(itertools.chain.from_iterable(items))
    if not _NUMBER_TYPES.issuperset(map(type, items)):
        for index, item in enumerate(items):
            if item in NON_FINITE:
                items[index] = float(item)
            elif type(item) not in _NUMBER_TYPES:
                raise InvalidRequestError(
                    f"{what}{_path(index, shape)} is {_shown(item)}; expected a number, "
                    'or "NaN", "Infinity" or "-Infinity"'
                )
    try:
        return untyped_array(items).reshape(checked_shape(shape, what))
    except OverflowError:
        raise InvalidRequestError(f"{what} holds a number that is out of range for every type") from None


def _path(index: int, shape: list[int]) -> str:
    return "".join(f"[{step}]" for step in np.unravel_index(index, shape))


def _shown(item: Any) -> str:
    if isinstance(item, list | dict):
        return "a list" if isinstance(item, list) else "an object"
    return f"the text {item[:40]!r}" if isinstance(item, str) else dumps(item).decode()


def _shaped(data: Array, sizes: Any, what: str) -> Array:
    if isinstance(sizes, list):
        sizes = [int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes]
    shape = checked_shape(sizes, what)
    # Nested lists cannot show the sizes that follow an empty dimension.
    if data.size != math.prod(shape) or (data.ndim > 1 and data.shape != shape[: data.ndim]):
        raise InvalidRequestError(f"{what}.shape is {shape}, but {what}.data has shape {data.shape}")
    return data.reshape(shape)


def _summable(data: Array, what: str) -> Array:
    """Duplicates are summed at once, so sparse values cannot wait for a type as Python numbers."""
    if data.dtype.kind == "O" and any(
        abs(value) <= 2**64 and getattr(value, "exact", value) != float(value) for value in data.flat
    ):
        raise InvalidRequestError(f"{what}.data holds whole numbers that float64 would round; give a dtype")
    return convert(data, None, what=what)
