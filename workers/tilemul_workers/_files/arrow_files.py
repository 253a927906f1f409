"""Parquet and Arrow IPC, through PyArrow."""

import itertools
import mmap
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import BadFileError
from tilemul._contract.json_arrays import EXACT_BELOW
from tilemul._contract.metadata import table_rows
from tilemul._contract.raw import CHUNK_BYTES, Buffer
from tilemul_workers._files.columns import LABELS, NUMBERS, VECTORS, Rows, choose, kind_of_text
from tilemul_workers._files.reading import Reading, blaming

_STRAY_INDEX_NAME = re.compile(r"(Unnamed: 0(\.\d+)?)?")  # an index that has been through a CSV file
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.uuid())
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_SAMPLED_ROWS, _MOST_ROWS_WITH_METADATA = 64, 8192


def read_parquet(buffer: Buffer, reading: Reading) -> Iterator[Rows]:
    def batches(names: list[str], vectors: list[str], itemsize: int = 0) -> Any:
        is_list = len(vectors) == 1 and _items(file.schema_arrow.field(vectors[0]).type) is not None
        nbytes = itemsize * (
            _claimed_values(file, vectors[0], len(buffer)) if is_list else rows * len(vectors)
        )
        reading.admit(nbytes, "the Parquet file's matrix")
        reading.admit_in_memory(4 * (row_bytes := nbytes // max(1, rows) + 1), "a row of the Parquet file")
        step = min(CHUNK_BYTES // row_bytes, rows if len(names) == len(vectors) else _MOST_ROWS_WITH_METADATA)
        return file.iter_batches(max(1, step), columns=names, use_threads=False)

    with blaming("the Parquet file"):
        file = pq.ParquetFile(pa.BufferReader(buffer), pre_buffer=False, page_checksum_verification=True)
        rows = file.metadata.num_rows
        yield from _rows(file.schema_arrow, rows, batches, reading)


def read_row_groups(file: Any, groups: list[int], step: int, reading: Reading) -> Iterator[Rows]:
    """The rows in some groups of an open Parquet file, `step` at a time."""

    def batches(names: list[str], *_: Any) -> Any:
        return file.iter_batches(step, row_groups=groups, columns=names, use_threads=False)

    return _rows(file.schema_arrow, None, batches, reading)


def read_ipc(buffer: Buffer, reading: Reading) -> Iterator[Rows]:
    def batches(*_: Any) -> Iterator[Any]:
        file = open_ipc(source)
        for batch in map(file.get_batch, range(file.num_record_batches)) if has_footer else file:
            batch.validate(full=True)
            step = min(
                CHUNK_BYTES * len(batch) // (batch.get_total_buffer_size() + 1) + 1, _MOST_ROWS_WITH_METADATA
            )
            yield from (batch[at : at + step] for at in range(0, len(batch), step))

    source, has_footer = pa.py_buffer(buffer), buffer[:6] == b"ARROW1"
    with blaming("the Arrow file"):
        schema = (open_ipc := pa.ipc.open_file if has_footer else pa.ipc.open_stream)(source).schema
        for nbytes in map(_inflated_bytes, _messages(source, has_footer)):
            reading.admit_in_memory(nbytes, "a batch of the Arrow file")
        yield from _rows(schema, None, batches, reading)


def _rows(schema: Any, count: int | None, batches: Callable[..., Any], reading: Reading) -> Iterator[Rows]:
    """A file's rows. `batches` takes the columns to read, those of the vectors, and the size of a number."""
    if len(types := {field.name: field.type for field in schema}) < len(schema):
        raise BadFileError("the file holds two columns of the same name")
    kinds, unstored = {name: _kind(name, kind) for name, kind in types.items()}, {}
    if VECTORS not in kinds.values() and (texts := [name for name in types if types[name] in _TEXT_TYPES]):
        for batch in itertools.islice(batches(texts, []), 1):
            kinds |= {name: kind_of_text(batch[name][:_SAMPLED_ROWS].to_pylist()) for name in texts}
    match schema.pandas_metadata:  # of a named index that counts evenly, pandas writes only the ends
        case {"index_columns": [{"name": str(name), "start": int(a), "stop": int(b), "step": int(step)}]}:
            if name not in types and len(range(a, b, step)) == (count or sum(map(len, batches([], [])))):
                kinds[name], unstored[name] = LABELS, range(a, b, step)
        case {"index_columns": list(index)} if reading.options.tensor not in index:
            kinds |= {name: LABELS for name in types if name in index}
    roles = choose(names := list(kinds), dict(enumerate(kinds.values())), reading, None)
    id_name, fields = None if roles.ids is None else names[roles.ids], [names[n] for n in roles.metadata]
    first, used, done = [*roles.names, ""][0], {id_name, *fields, *roles.names}, 0
    dtype = np.result_type(*{_dtype(types[name]) for name in roles.names} or [np.float32])
    is_list = bool(roles.names) and kinds[first] == VECTORS
    width = getattr(types[first], "list_size", 0) if is_list else len(roles.names)
    yield Rows(np.empty((0, width), dtype))
    for batch in batches([name for name in types if name in used], roles.names, dtype.itemsize):
        for name, numbers in unstored.items() if reading.for_collection else ():
            batch = batch.append_column(name, pa.array(numbers[done : done + len(batch)]))
        if not roles.names:
            vectors = np.empty((len(batch), 0), dtype)
        elif is_list:
            vectors = _vectors(_as_lists(batch[first], reading), first, done, dtype, done and width)
        else:
            vectors = np.stack([_numbers(batch[name], name, done, dtype) for name in roles.names], axis=1)
        ids = [row.get(id_name) for row in table_rows(batch.select([id_name]))] if id_name else None
        yield Rows(vectors, ids, table_rows(batch.select(fields)) if fields else None, names=roles.names)
        done, width = done + len(batch), vectors.shape[1]
    if count not in (None, done):
        raise BadFileError(f"the file is damaged: it claims {count:,} rows, and holds {done:,}")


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


def _messages(source: Any, has_footer: bool) -> Iterator[Any]:
    """The dictionaries and batches of an IPC file. The numbers of fields are those of File.fbs."""
    if not has_footer:
        return itertools.islice(pa.ipc.MessageReader.open_stream(source), 1, None)
    footer = source[len(source) - 10 - _number(source, "<i", len(source) - 10) :]
    blocks = (at for n in (2, 3) for at in _structs(footer, _field(footer, _number(footer, "<I", 0), n), 24))
    return (pa.ipc.read_message(source[_number(footer, "<q", at) :]) for at in blocks)


def _inflated_bytes(message: Any) -> int:
    """What a batch claims to inflate to, by Message.fbs. PyArrow verifies its header, but does not tell."""
    batch = _field(head := message.metadata, _number(head, "<I", 0), 2)
    batch = _field(head, batch, 1) if message.type == "dictionary" else batch
    buffers = _structs(head, _field(head, batch, 3) and _field(head, batch, 2), 16)  # if they are compressed
    starts = (_number(head, "<q", at) for at in buffers if _number(head, "<q", at + 8))
    return sum(max(0, _number(message.body, "<q", start)) for start in starts)


def _number(source: Any, form: str, at: int) -> int:
    return int(struct.unpack_from(form, source, at)[0])


def _field(source: Any, table: int, n: int) -> int:
    """Where a field of a FlatBuffer's table points, or 0 if it is absent."""
    offsets = table - _number(source, "<i", table)
    offset = _number(source, "<H", offsets + 4 + 2 * n) if 4 + 2 * n < _number(source, "<H", offsets) else 0
    return offset and table + offset + _number(source, "<I", table + offset)


def _structs(source: Any, vector: int, size: int) -> range:
    return range(vector + 4, vector + 4 + size * (vector and _number(source, "<I", vector)), size)


def _as_lists(column: Any, reading: Reading) -> Any:
    """A column of vectors as lists. One of Spark's that has a size is sparse, and is made dense."""
    if not pa.types.is_struct(column.type):
        return getattr(column, "storage", column)
    _, sizes, indices, values = column.flatten()
    reading.admit_in_memory(16 * pc.sum(pc.abs(sizes), min_count=0).as_py(), "Spark's vectors, made dense,")
    lists = values.to_numpy(zero_copy_only=False)
    for row in np.flatnonzero(sizes.is_valid()):
        lists[row], given = np.zeros(sizes[row].as_py()), lists[row]
        lists[row][np.ravel_multi_index([indices[row].values], lists[row].shape)] = given
    return pa.array(lists, values.type)


def _vectors(lists: Any, name: str, first_row: int, dtype: DType, width: int) -> Array:
    """Turns one batch of a column of lists into a matrix. With a width of 0, the first row sets it."""
    lengths = _numbers(pc.list_value_length(lists), name, first_row, np.dtype(np.int64))
    for odd in np.flatnonzero(lengths != (width := width or int(lengths[0]))):
        cause = f"the list at row index {first_row + odd} has length {lengths[odd]}, and the first {width}"
        raise BadFileError(f"the column {name[:60]!r} is ragged: {cause}")
    return _numbers(lists.flatten(), name, first_row, dtype, width).reshape(len(lists), width)


def _numbers(values: Any, name: str, first_row: int, dtype: DType, width: int = 1) -> Array:
    if values.null_count:
        row = first_row + pc.index(values.is_null(), True).as_py() // width
        advice = "fill it in, or drop the row. pandas saves NaN as missing"
        raise BadFileError(f"the column {name[:60]!r} has a missing value at row index {row}; {advice}")
    if pa.types.is_decimal(values.type):  # Arrow's direct cast does not always give the nearest float
        values = values.cast(pa.string()).cast(pa.float64())
    array: Array = values.to_numpy(zero_copy_only=False).astype(dtype, copy=False)
    if pa.types.is_integer(values.type) and dtype == np.float64 and (np.abs(array) >= EXACT_BELOW).any():
        cause = "holds whole numbers that float64, the columns' common type, would round"
        raise BadFileError(f"the column {name[:60]!r} {cause}; drop it, or give the columns one type")
    return array


def _kind(name: str, kind: Any) -> str:
    if _STRAY_INDEX_NAME.fullmatch(name):
        return "may be data, or pandas' index"
    if _dtype(kind) is not None:
        return NUMBERS if _items(kind) is None else VECTORS
    inner = getattr(kind, "value_type", kind)  # of a list or a dictionary
    return (
        LABELS if inner in _TEXT_TYPES or pa.types.is_temporal(inner) else f"has the type {str(kind)[:99]!r}"
    )


def _items(kind: Any) -> Any:
    """The type of the items of a list, a tensor of one dimension or Spark's vector. None for other types."""
    if pa.types.is_struct(kind) and [part.name for part in kind] == _SPARK_VECTOR:
        return _items(kind.field("values").type)
    is_list = isinstance(kind, _LIST_TYPES) and not pa.types.is_map(kind)
    return kind.value_type if is_list or len(getattr(kind, "shape", ())) == 1 else None


def _dtype(kind: Any) -> DType | None:
    """The NumPy type of a column's numbers, whether they stand in lists or not. None if it has none."""
    kind = kind if _items(kind) is None else _items(kind)
    kind = pa.float64() if pa.types.is_decimal(kind) else kind
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype if is_number else None
