"""Matrices from parsed JSON: nested lists, or an object with `data` and perhaps `shape` and `dtype`."""

import itertools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tilemul._contract import exclusions
from tilemul._contract.collections import LISTS, items
from tilemul._contract.convert import EXACT, convert, excess
from tilemul._contract.dtypes import DTYPES, Array, DType, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_arrays import NON_FINITE, LargeNumber, dumps
from tilemul._contract.kinds import in_type
from tilemul._contract.long_json import LongList, LongObject
from tilemul._contract.options import ARRAY_OPTIONS, MASK_OPTIONS, parse_options
from tilemul._contract.raw import check_size, checked_shape
from tilemul._contract.sparse import csr_from_parts
from tilemul_workers._files.conversion import exact_vector, joined
from tilemul_workers._files.scratch import MEMORY, Scratch
from tilemul_workers._operands.operand import Operand

_OBJECTS = (dict, LongObject)
_NUMBER_TYPES = frozenset({int, float, bool, LargeNumber})
_MEMBERS = frozenset({"data", "dtype", "indices", "indptr", "shape"})
_LISTED = ", ".join(sorted(_MEMBERS))


def from_json(
    value: Any, what: str = "matrix", *, scratch: Scratch = MEMORY, max_bytes: int = sys.maxsize
) -> Operand:
    """The matrix that a value from `long_json.loads` stands for; `what` names it in errors."""
    if not isinstance(value, _OBJECTS):
        return Operand(_array(value, what, None, scratch, max_bytes), typed=False)
    if (unknown := min((name for name in value if name not in _MEMBERS), default=None)) is not None:
        raise InvalidRequestError(f"{what} has the unknown member {unknown[:60]!r}; use {_LISTED}")
    sparse = "indices" in value or "indptr" in value
    if missing := sorted((_MEMBERS - {"dtype"} if sparse else {"data"}) - value.keys()):
        raise InvalidRequestError(f"{what} lacks the member {missing[0]!r}")
    typed = value.get("dtype") is not None
    dtype = supported_dtype(str(value["dtype"]), f"{what}.dtype") if typed else None
    data = _array(value["data"], f"{what}.data", dtype, scratch, max_bytes)
    if sparse:
        indices, indptr, shape = (
            _array(value[part], f"{what}.{part}", DTYPES["int64"], scratch, max_bytes)
            for part in ("indices", "indptr", "shape")
        )
        if data.dtype == EXACT or (data.dtype.kind == "O" and any(map(excess, data.flat))):
            raise InvalidRequestError(f"{what}.data holds integers that float64 would round; give a dtype")
        values = convert(data, None, what=what)  # they need a type now, since duplicates are summed at once
        return Operand(csr_from_parts(values, indices, indptr, shape, what), typed=typed)
    return Operand(data if value.get("shape") is None else _shaped(data, value["shape"], what), typed=typed)


def matrix_rows(lists: list[Any], width: int, first_row: int, what: str) -> Array:
    """Consecutive rows of a matrix, from a list of numbers for each."""
    lists = [list(items(row)) if isinstance(row, LongList) else row for row in lists]
    return exact_vector(_numbers(lists, [sys.maxsize, width], 1, first_row, what)).reshape(len(lists), width)


def with_option_arrays(members: Mapping[str, Any], scratch: Scratch, max_bytes: int) -> dict[str, Any]:
    """A request's members, with its masks and long vectors read. A mask is spelt as any matrix is."""
    read = dict(members)
    for name, value in members.items():
        if name == "exclude" and isinstance(value, LISTS) and _is_ragged(value):
            rows = (from_json(row, name, scratch=scratch, max_bytes=max_bytes).data for row in items(value))
            read[name] = exclusions.from_lists(in_type(row, None, what=name) for row in rows)
        elif name in MASK_OPTIONS and isinstance(value, LISTS + _OBJECTS):
            mask = from_json(value, name, scratch=scratch, max_bytes=max_bytes).data
            read[name] = in_type(mask, None, what=name, allocate=scratch.empty)
        elif name in ARRAY_OPTIONS and isinstance(value, LongList):
            read[name] = getattr(parse_options({name: value}), name)
    return read


def _is_ragged(value: Any) -> bool:
    """True for a list of lists whose lengths differ."""
    return len(set(map(len, itertools.takewhile(lambda row: isinstance(row, LISTS), items(value))))) > 1


def _array(value: Any, what: str, dtype: DType | None, scratch: Scratch, max_bytes: int) -> Array:
    """Turns nested lists into an array. Without a dtype its numbers stay untyped, and count as float64."""
    shape, itemsize = _leading_shape(value), 8 if dtype is None else dtype.itemsize
    if isinstance(value, LongList):
        # Ragged lists may suggest more numbers than the text has room for, and will prove ragged in time.
        check_size(min(math.prod(shape), value.text_bytes // 2) * itemsize, max_bytes, what)
        flat = joined(_blocks(value, shape, 0, 0, what), DTYPES["float64"], scratch)
    else:
        flat = exact_vector(_numbers([value], shape, 0, 0, what))
        check_size(flat.size * itemsize, max_bytes, what)
    array = flat.reshape(checked_shape(shape, what))
    return array if dtype is None else convert(array, dtype, what=what, allocate=scratch.empty)


def _leading_shape(value: Any) -> list[int]:
    """The lengths of the first list at each level, which all the others must share."""
    shape = []
    while type(value) in LISTS:
        shape.append(len(value))
        value = next(items(value), None)
    return shape


def _numbers(items: list[Any], shape: list[int], level: int, start: int, what: str) -> list[float]:
    """The numbers in some items that lie `level` lists deep. `start` counts the items before them there."""
    for depth in range(level, len(shape)):
        size = shape[depth]
        for index, item in enumerate(items):
            if type(item) is not list or len(item) != size:
                found = f"has length {len(item)}" if type(item) in LISTS else "is not a list"
                odd, first = _path(start + index, shape[:depth]), _path(0, shape[:depth])
                raise InvalidRequestError(f"{what} is ragged: {odd} {found}, but {first} has length {size}")
        items, start = list(itertools.chain.from_iterable(items)), start * size
    if not _NUMBER_TYPES.issuperset(map(type, items)):
        for index, item in enumerate(items):
            if item in NON_FINITE:
                items[index] = float(item)
            elif type(item) not in _NUMBER_TYPES:
                advice = '; expected a number, or "NaN", "Infinity" or "-Infinity"'
                raise InvalidRequestError(f"{what}{_path(start + index, shape)} is {_shown(item)}{advice}")
    return items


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
            yield exact_vector(_numbers(items, shape, level + 1, start, what))
        start += len(block)


def _path(index: int, shape: list[int]) -> str:
    steps = (index // math.prod(shape[depth + 1 :]) % size for depth, size in enumerate(shape))
    return "".join(f"[{step}]" for step in steps)


def _shown(item: Any) -> str:
    if isinstance(item, LISTS + _OBJECTS):
        return "a list" if isinstance(item, LISTS) else "an object"
    return f"the text {item[:40]!r}" if isinstance(item, str) else dumps(item).decode()


def _shaped(data: Array, sizes: Any, what: str) -> Array:
    if isinstance(sizes, list):
        sizes = [int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes]
    shape = checked_shape(sizes, what)
    # Nested lists cannot show the sizes that follow an empty dimension.
    if data.size != math.prod(shape) or (data.ndim > 1 and data.shape != shape[: data.ndim]):
        raise InvalidRequestError(f"{what}.shape is {shape}, but {what}.data has shape {data.shape}")
    return data.reshape(shape)
