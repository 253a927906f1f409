"""Matrices from parsed JSON: nested lists, or an object with `data` and perhaps `shape` and `dtype`."""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilemul._contract import exclusions
from tilemul._contract.collections import items
from tilemul._contract.convert import EXACT, convert, excess
from tilemul._contract.dtypes import DTYPES, Array, DType, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_arrays import EXACT_BELOW, NON_FINITE, LargeNumber, dumps
from tilemul._contract.kinds import in_type
from tilemul._contract.long_json import LongList, LongObject
from tilemul._contract.options import ARRAY_OPTIONS, MASK_OPTIONS, parse_options
from tilemul._contract.raw import check_size, checked_shape
from tilemul._contract.sparse import csr_from_parts
from tilemul_workers._files.scratch import MEMORY, Scratch
from tilemul_workers._operands.operand import Operand

_LISTS, _OBJECTS = (list, LongList), (dict, LongObject)
_NUMBER_TYPES = frozenset({int, float, bool, LargeNumber})
_SPARSE_MEMBERS = frozenset({"data", "indices", "indptr", "shape"})
_MEMBERS = _SPARSE_MEMBERS | {"dtype"}


def from_json(
    value: Any, what: str = "matrix", *, scratch: Scratch = MEMORY, max_bytes: int = sys.maxsize
) -> Operand:
    """The matrix that a value from `long_json.loads` stands for; `what` names it in errors."""
    if not isinstance(value, _OBJECTS):
        return Operand(_array(value, what, None, scratch, max_bytes), typed=False)
    if (unknown := min((name for name in value if name not in _MEMBERS), default=None)) is not None:
        raise InvalidRequestError(
            f"{what} has the unknown member {unknown[:60]!r}; use {', '.join(sorted(_MEMBERS))}"
        )
    sparse = "indices" in value or "indptr" in value
    if missing := sorted((_SPARSE_MEMBERS if sparse else {"data"}) - value.keys()):
        raise InvalidRequestError(f"{what} lacks the member {missing[0]!r}")
    typed = value.get("dtype") is not None
    dtype = supported_dtype(str(value["dtype"]), f"{what}.dtype") if typed else None
    data = _array(value["data"], f"{what}.data", dtype, scratch, max_bytes)
    if sparse:
        indices, indptr, shape = (
            _array(value[part], f"{what}.{part}", DTYPES["int64"], scratch, max_bytes)
            for part in ("indices", "indptr", "shape")
        )
        return Operand(csr_from_parts(_summable(data, what), indices, indptr, shape, what), typed=typed)
    return Operand(data if value.get("shape") is None else _shaped(data, value["shape"], what), typed=typed)


def with_option_arrays(members: Mapping[str, Any], scratch: Scratch, max_bytes: int) -> dict[str, Any]:
    """A request's members, with its masks and long vectors read. A mask is spelt as any matrix is."""
    read = dict(members)
    for name, value in members.items():
        if name == "exclude" and isinstance(value, _LISTS) and _is_ragged(value):
            rows = (from_json(row, name, scratch=scratch, max_bytes=max_bytes).data for row in items(value))
            read[name] = exclusions.from_lists(in_type(row, None, what=name) for row in rows)
        elif name in MASK_OPTIONS and isinstance(value, _LISTS + _OBJECTS):
            mask = from_json(value, name, scratch=scratch, max_bytes=max_bytes).data
            read[name] = in_type(mask, None, what=name, allocate=scratch.empty)
        elif name in ARRAY_OPTIONS and isinstance(value, LongList):
            read[name] = getattr(parse_options({name: value}), name)
    return read


def _is_ragged(value: Any) -> bool:
    """True for a list of lists whose lengths differ."""
    lists = itertools.takewhile(lambda row: isinstance(row, _LISTS), items(value))
    return len(set(map(len, lists))) > 1


def _array(value: Any, what: str, dtype: DType | None, scratch: Scratch, max_bytes: int) -> Array:
    """Turns nested lists into an array. Without a dtype its numbers stay untyped, and count as float64."""
    shape, itemsize = _leading_shape(value), 8 if dtype is None else dtype.itemsize
    try:
        if isinstance(value, LongList):
            # Ragged lists may suggest more numbers than the text has room for, and will prove ragged in time.
            size = min(math.prod(shape), value.text_bytes // 2)
            check_size(size * itemsize, max_bytes, what)
            flat = _long_vector(_blocks(value, shape, 0, 0, what), size, scratch)
        else:
            flat = _vector(_numbers([value], shape, 0, 0, what))
            check_size(flat.size * itemsize, max_bytes, what)
    except OverflowError:
        raise InvalidRequestError(f"{what} holds a number that is out of range for every type") from None
    array = flat.reshape(checked_shape(shape, what))
    return array if dtype is None else convert(array, dtype, what=what, allocate=scratch.empty)


def _leading_shape(value: Any) -> list[int]:
    """The lengths of the first list at each level, which all the others must share."""
    shape = []
    while type(value) in _LISTS:
        shape.append(len(value))
        items = value if type(value) is list else next(value.batches())
        value = items[0] if items else None
    return shape


def _numbers(items: list[Any], shape: list[int], level: int, start: int, what: str) -> list[float]:
    """The numbers in some items that lie `level` lists deep. `start` counts the items before them there."""
    for depth in range(level, len(shape)):
        size = shape[depth]
        for index, item in enumerate(items):
            if type(item) is not list or len(item) != size:
                found = f"has length {len(item)}" if type(item) in _LISTS else "is not a list"
                raise InvalidRequestError(
                    f"{what} is ragged: {_path(start + index, shape[:depth])} {found}, "
                    f"but {_path(0, shape[:depth])} has length {size}"
                )
        items, start = list(itertools.chain.from_iterable(items)), start * size
    if not _NUMBER_TYPES.issuperset(map(type, items)):
        for index, item in enumerate(items):
            if item in NON_FINITE:
                items[index] = float(item)
            elif type(item) not in _NUMBER_TYPES:
                raise InvalidRequestError(
                    f"{what}{_path(start + index, shape)} is {_shown(item)}; expected a number, "
                    'or "NaN", "Infinity" or "-Infinity"'
                )
    return items


def _vector(numbers: list[float]) -> Array:
    """A vector of float64, or of the numbers themselves where float64 might have lost digits."""
    array = np.array(numbers, np.float64)
    large = np.abs(array) >= EXACT_BELOW
    if large.any() and np.isfinite(array[large]).any():
        return np.array(numbers, object)
    return array


def _blocks(value: LongList, shape: list[int], level: int, index: int, what: str) -> Iterator[Array]:
    """A long list's numbers, a vector at a time. It is item `index` among those `level` lists deep."""
    start, inner = index * len(value), shape[level + 1 :]
    for block in value.blocks():
        if isinstance(block, np.ndarray) and list(block.shape[1:]) == inner:
            yield block.ravel()
        elif isinstance(block[0], LongList) and [len(block[0])] == inner[:1]:
            yield from _blocks(block[0], shape, level + 1, start, what)
        else:
            items = block.tolist() if isinstance(block, np.ndarray) else block
            yield _vector(_numbers(items, shape, level + 1, start, what))
        start += len(block)


def _long_vector(blocks: Iterator[Array], size: int, scratch: Scratch) -> Array:
    """The blocks end to end: as float64, or as `EXACT` if that would lose digits of a 64-bit integer."""
    nearest, done, excesses = scratch.empty((size,), DTYPES["float64"]), 0, {}
    for block in blocks:
        nearest[done : done + len(block)] = block
        if block.dtype.kind == "O" and (halves := np.fromiter(map(excess, block), np.int16)).any():
            excesses[done] = halves
        done += len(block)
    if not excesses:
        return nearest
    exact = scratch.empty((size,), EXACT)
    exact["nearest"], exact["excess"] = nearest, 0
    for start, halves in excesses.items():
        exact["excess"][start : start + len(halves)] = halves
    return exact


def _path(index: int, shape: list[int]) -> str:
    steps = (index // math.prod(shape[depth + 1 :]) % size for depth, size in enumerate(shape))
    return "".join(f"[{step}]" for step in steps)


def _shown(item: Any) -> str:
    if isinstance(item, _LISTS + _OBJECTS):
        return "a list" if isinstance(item, _LISTS) else "an object"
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
    """Gives sparse values a type now, since their duplicates are summed at once."""
    if data.dtype == EXACT or (data.dtype.kind == "O" and any(map(excess, data.flat))):
        raise InvalidRequestError(f"{what}.data holds whole numbers that float64 would round; give a dtype")
    return convert(data, None, what=what)
