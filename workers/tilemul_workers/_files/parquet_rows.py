"""A Parquet file as a collection's rows: a column of vectors, one of ids, and the others as metadata.

It reads in batches, and never asks the footer about a column, which can abort the process (see `parquet`).
"""

import decimal
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.raw import Buffer
from tilemul_workers._files import parquet

_BATCH_ROWS = 8192


class Batch(NamedTuple):
    """Consecutive rows of a file. It may have no ids, or no metadata."""

    ids: list[Any] | None
    vectors: Array
    metadata: list[dict[str, Any]] | None


def batches(
    buffer: Buffer, id_column: str | None, vector_column: str | None, metadata_columns: Sequence[str]
) -> Iterator[Batch]:
    """Reads the rows. By default ids are in `id`, vectors in the only lists, and metadata in the rest."""
    with parquet.opened(buffer) as (file, types):
        unstored = _pandas_range(file, types)
        types |= dict.fromkeys(unstored, pa.int64())
        for name in (id_column, vector_column, *metadata_columns):
            if name is not None and name not in types:
                raise InvalidRequestError(f"the file has no column {name[:60]!r}; it has {_names(types)}")
        id_column = "id" if id_column is None and "id" in types else id_column
        vector_column = _vector_column(types, vector_column)
        own = [vector_column] if id_column is None else [vector_column, id_column]
        fields = list(dict.fromkeys(metadata_columns)) or [
            name for name in types if name not in own and not parquet.INDEX_NAME.fullmatch(name)
        ]
        done, width, stored = 0, None, {*own, *fields} - unstored.keys()
        for batch in file.iter_batches(_BATCH_ROWS, columns=[*stored], use_threads=False):
            for name, numbers in unstored.items():
                batch = batch.append_column(name, pa.array(numbers[done : done + len(batch)]))
            vectors = parquet.vectors_of(batch[vector_column], vector_column, done, width)
            ids = None if id_column is None else _values(batch, id_column)
            rows = zip(*(_values(batch, name) for name in fields), strict=True)
            metadata = [
                {name: value for name, value in zip(fields, row, strict=True) if value is not None}
                for row in rows
            ]
            yield Batch(ids, vectors, metadata if fields else None)
            done, width = done + len(vectors), vectors.shape[1]
        if done != (claimed := file.metadata.num_rows):
            raise BadFileError(f"the Parquet file is damaged: it claims {claimed:,} rows, and holds {done:,}")


def _pandas_range(file: Any, types: dict[str, Any]) -> dict[str, range]:
    """A named index that counts evenly. pandas writes only its ends, and no column."""
    match file.schema_arrow.pandas_metadata:
        case {
            "index_columns": [{"name": str(name), "start": int(start), "stop": int(stop), "step": int(step)}]
        }:
            if name not in types and len(numbers := range(start, stop, step)) == file.metadata.num_rows:
                return {name: numbers}
    return {}


def _names(names: Any) -> str:
    return ", ".join(repr(name[:60]) for name in list(names)[:50]) or "none"


def _vector_column(types: dict[str, Any], wanted: str | None) -> str:
    found = [name for name, kind in types.items() if parquet.holds_vectors(kind)]
    if wanted in found or (wanted is None and len(found) == 1):
        return found[0] if wanted is None else wanted
    if not found:
        raise InvalidRequestError(
            f"the vectors must be one column of lists of numbers, and none of these is: {_names(types)}"
        )
    raise InvalidRequestError(
        f"--vector-column must name a column that holds lists of numbers; those in the file: {_names(found)}"
    )


def _values(batch: Any, name: str) -> list[Any]:
    column = batch[name]
    if pa.types.is_float32(column.type):  # as it prints, so that a filter for 19.99 finds 19.99
        column = column.cast(pa.string()).cast(pa.float64())
    is_plain = pa.types.is_integer(column.type) or pa.types.is_string(column.type)
    try:
        return list(column.to_pylist() if is_plain else map(_plain, column.to_pylist()))
    except (UnicodeDecodeError, OverflowError) as error:
        what = "a time out of range" if isinstance(error, OverflowError) else "bytes that are not text"
        raise InvalidRequestError(
            f"the column {name[:60]!r} holds {what}; choose with --metadata-column"
        ) from None


def _plain(value: Any) -> Any:
    """A value as JSON has it. NaN is how a table says that a number is missing."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, bytes):  # some writers leave text unmarked
        return value.decode()
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return str(value) if isinstance(value, uuid.UUID) else value
