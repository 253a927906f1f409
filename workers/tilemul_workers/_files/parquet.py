"""Parquet, through PyArrow: one column of vectors, or the columns of numbers side by side.

PyArrow takes long to import, so this module is imported only when such a file comes.
"""

import contextlib
import itertools
import mmap
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import BadFileError, Error, InvalidRequestError
from tilemul._contract.json_arrays import EXACT_BELOW
from tilemul._contract.raw import CHUNK_BYTES, Buffer
from tilemul_workers._files.reading import Reading
from tilemul_workers._operands.operand import Operand

INDEX_NAME = re.compile(r"__index_level_\d+__")  # pandas' name for it, which outlives pandas' metadata
_STRAY_INDEX_NAME = re.compile(r"(Unnamed: 0(\.\d+)?)?")  # an index that has been through a CSV file
_NUMBER_AS_TEXT = re.compile(r"\s*(\[\s*[-+]?\.?\d.*|[-+]?\.?\d[\d.,]*(e[-+]?\d+)?\s*)", re.I | re.S)
_SAMPLED_ROWS = 64
_MOST_NAMES_SHOWN = 10


def read(buffer: Buffer, reading: Reading) -> Operand:
    with opened(buffer) as (file, types):
        names = _choose(file, types, reading)
        skipped = [] if reading.tensor is not None else sorted(types.keys() - names)
        notes = [f"skipped {_columns(skipped)}"] if skipped else []
        chosen = {name: types[name] for name in names}
        return Operand(_matrix(file, chosen, len(buffer), reading), notes=notes)


@contextlib.contextmanager
def opened(buffer: Buffer) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The file, and its columns' types. PyArrow's errors within the block become ours."""
    try:
        with pq.ParquetFile(pa.BufferReader(pa.py_buffer(buffer)), pre_buffer=False) as file:
            types = {field.name: field.type for field in file.schema_arrow}
            if len(types) < len(file.schema_arrow):
                raise BadFileError("the Parquet file holds two columns of the same name")
            yield file, types
    except Error:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadFileError(f"the Parquet file is truncated or damaged: {str(error)[:200]!r}") from None


def _choose(file: Any, types: dict[str, Any], reading: Reading) -> list[str]:
    """The columns that make the matrix."""
    if reading.tensor is not None:
        name = reading.pick(list(types))
        if _dtype(_values_type(types[name])) is None:
            raise InvalidRequestError(f"{_typed(name, types)}; `tensor` must name numbers, or lists of them")
        return [name]
    match file.schema_arrow.pandas_metadata:
        case {"index_columns": list(index)}:
            types = {name: kind for name, kind in types.items() if name not in index}
    types = {name: kind for name, kind in types.items() if not INDEX_NAME.fullmatch(name)}
    numeric = [name for name, kind in types.items() if _dtype(_values_type(kind)) is not None]
    if vectors := [name for name in numeric if holds_vectors(types[name])]:
        return [reading.pick(vectors)]
    _check_labels(file, {name: types[name] for name in sorted(types.keys() - numeric)})
    for stray in filter(_STRAY_INDEX_NAME.fullmatch, numeric):
        raise BadFileError(f"the column {stray!r} may be data, or pandas' index; drop it, or rename it")
    if not numeric:
        raise BadFileError("the Parquet file has no column of numbers, or of lists of numbers")
    return numeric


def _check_labels(file: Any, types: dict[str, Any]) -> None:
    """Refuse to skip a column that could be data."""
    advice = "store it as numbers, drop it, or pick another column with `tensor`"
    texts = []
    for name, kind in types.items():
        inner = kind.value_type if pa.types.is_dictionary(kind) else _values_type(kind)
        if inner not in (pa.string(), pa.large_string(), pa.string_view(), pa.uuid()):
            if not pa.types.is_temporal(inner):
                raise BadFileError(f"{_typed(name, types)}, which is neither numbers nor labels; {advice}")
        elif not _is_list(kind):
            texts.append(name)
    for name in texts:
        sample = itertools.islice(file.iter_batches(_SAMPLED_ROWS, columns=[name], use_threads=False), 1)
        cells = [str(cell) for batch in sample for cell in batch[name].to_pylist() if cell]
        if 2 * sum(_NUMBER_AS_TEXT.fullmatch(cell[:100]) is not None for cell in cells) > len(cells):
            raise BadFileError(f"{_columns([name])} holds numbers as text; {advice}")


def _matrix(file: Any, types: dict[str, Any], file_bytes: int, reading: Reading) -> Array:
    dtype = np.result_type(*{_dtype(_values_type(kind)) for kind in types.values()})
    [(first, kind), *_] = types.items()
    rows = file.metadata.num_rows
    count = _claimed_values(file, first, file_bytes) if _is_list(kind) else rows * len(types)
    reading.admit(count * dtype.itemsize, "the Parquet file's matrix")
    row_bytes = max(1, count * dtype.itemsize // max(1, rows))
    reading.admit_in_memory(row_bytes * 4, "a row of the Parquet file")
    width = getattr(_storage(kind), "list_size", None) if _is_list(kind) else len(types)
    done = 0

    def blocks() -> Iterator[Buffer]:
        nonlocal width, done
        step = max(1, CHUNK_BYTES // row_bytes)
        for batch in file.iter_batches(step, columns=list(types), use_threads=False):
            if _is_list(kind):
                block = vectors_of(batch[first], first, done, width)
            else:
                block = np.stack([_numbers(batch[name], name, done, dtype) for name in types], axis=1)
            width, done = block.shape[1], done + len(block)
            yield block.reshape(-1).view(np.uint8).data

    values = np.frombuffer(reading.collect(blocks(), "the Parquet file's matrix"), dtype)
    if done != rows:
        raise BadFileError(f"the Parquet file is damaged: it claims {rows:,} rows, and holds {done:,}")
    return values.reshape(rows, width or 0)


def _claimed_values(file: Any, name: str, file_bytes: int) -> int:
    """Reads from the footer how many values a column of lists holds.

    PyArrow aborts the process when asked about a column whose entry in the footer is damaged, but only raises
    when it meets that entry while reading. So it first reads with this footer over a file of zeros: there it
    checks every entry, and then fails at the first page, without having decoded anything.
    """
    zeros = pa.BufferReader(pa.py_buffer(mmap.mmap(-1, file_bytes, mmap.MAP_PRIVATE, mmap.PROT_READ)))
    trial = pq.ParquetFile(zeros, metadata=file.metadata, pre_buffer=True)
    try:
        next(trial.iter_batches(1, columns=[name], use_threads=False), None)
    except OSError as error:
        if "page header" not in str(error):
            raise
    leaves = [leaf for leaf, path in enumerate(file.reader.column_paths) if path[0] == name]
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return sum(group.column(leaf).num_values for group in groups for leaf in leaves)


def vectors_of(column: Any, name: str, first_row: int, width: int | None) -> Array:
    """Turns one batch of a column of lists into a matrix."""
    column = getattr(column, "storage", column)
    lengths = _numbers(pc.list_value_length(column), name, first_row, np.dtype(np.int64))
    width = int(lengths[0]) if width is None else width
    if len(odd := np.flatnonzero(lengths != width)):
        raise BadFileError(
            f"{_columns([name])} is ragged: the list at row index {first_row + odd[0]} has length "
            f"{lengths[odd[0]]}, but the first has length {width}"
        )
    values = column.flatten()
    return _numbers(values, name, first_row, _dtype(values.type), width).reshape(len(lengths), width)


def _numbers(values: Any, name: str, first_row: int, dtype: DType | None, width: int = 1) -> Array:
    if values.null_count:
        row = first_row + pc.index(values.is_null(), True).as_py() // width
        raise BadFileError(
            f"{_columns([name])} has a missing value at row index {row}; fill it in, or drop the row. "
            "pandas saves NaN as missing"
        )
    if pa.types.is_decimal(values.type):  # Arrow's direct cast does not always give the nearest float
        values = values.cast(pa.string()).cast(pa.float64())
    array: Array = values.to_numpy(zero_copy_only=False)
    converted = array.astype(dtype, copy=False)
    if (
        array.dtype.kind in "iu"
        and converted.dtype == np.float64
        and (np.abs(converted) > EXACT_BELOW - 1).any()
    ):
        raise BadFileError(
            f"{_columns([name])} holds whole numbers that float64, the columns' common type, would round; "
            "drop it, or give the columns one type"
        )
    return converted


def _storage(kind: Any) -> Any:
    """The list type behind Arrow's tensor type of one dimension. Any other type stands for itself."""
    is_vector = isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) == 1
    return kind.storage_type if is_vector else kind


def holds_vectors(kind: Any) -> bool:
    return _is_list(kind) and _dtype(_values_type(kind)) is not None


def _is_list(kind: Any) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(_storage(kind), lists) and not pa.types.is_map(kind)


def _values_type(kind: Any) -> Any:
    return _storage(kind).value_type if _is_list(kind) else kind


def _dtype(kind: Any) -> DType | None:
    """The NumPy type for an Arrow type of numbers, and None for any other."""
    if pa.types.is_decimal(kind):
        return np.dtype(np.float64)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return np.dtype(kind.to_pandas_dtype()) if is_number else None


def _typed(name: str, types: dict[str, Any]) -> str:
    return f"{_columns([name])} has the type {str(types[name])[:100]!r}"


def _columns(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:_MOST_NAMES_SHOWN])
    more = f" and {len(names) - _MOST_NAMES_SHOWN:,} more" if len(names) > _MOST_NAMES_SHOWN else ""
    return f"the column{'s' if len(names) > 1 else ''} {shown}{more}"
