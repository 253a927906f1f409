"""Collections: their record, their limits, and the checks of ids, vectors and metadata.

The SDK and the server run the same checks, and each error names the row. The bodies that carry these values
are in `wire/collection_schemas.py` and `wire/collection_replies.py`.
"""

import itertools
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field

from tilemul._contract.convert import convert
from tilemul._contract.dtypes import DTYPES, Array, is_float
from tilemul._contract.errors import ConflictError, InvalidRequestError
from tilemul._contract.json_arrays import nests_deeper, outside_strings
from tilemul._contract.json_text import to_json
from tilemul._contract.long_json import LongList, LongObject
from tilemul._contract.metadata import is_plain, metadata_value

MAX_DIM = 65_536
MAX_ID_BYTES = 4096  # as UTF-8
MAX_METADATA_BYTES = 1 << 20  # of one row, as JSON
MAX_METADATA_DEPTH = 32
MAX_CALL_ROWS = 100_000  # the rows, ids or queries of one request
MAX_FILTER_DEPTH = 32  # of $and, $or and $not
MAX_FILTER_OPERATORS = 2048
MAX_FILTER_VALUES = 100_000
MAX_FIELD_CHARACTERS = 1024  # of the name of a text field, or of a field to group by
MAX_QUERY_CHARACTERS = 16_384
MAX_EDITED_FIELDS = 10_000  # by one update
MAX_OFFSET = 100_000
MAX_GROUP_SIZE = 1000
DEFAULT_PAGE_ROWS = 4096

Id: TypeAlias = str | int
Metric: TypeAlias = Literal["dot", "cosine", "euclidean"]

LISTS = (list, tuple, LongList)
_FINITE_CHECK_ELEMENTS = 1 << 18
_METADATA_BATCH_ROWS = 128


class CollectionSettings(BaseModel):
    """What is fixed when a collection is created. A text field may be added later."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dim: int | None = Field(
        None,
        ge=1,
        le=MAX_DIM,
        strict=True,
        description="The length of each vector. Without it, rows have none.",
    )
    metric: Metric = Field("cosine", description="The score of a query and a row.")
    dtype: Literal["float32", "float16", "bfloat16", "float64", "int8"] = Field(
        "float32", description="The type in which vectors are stored."
    )
    text_field: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_FIELD_CHARACTERS,
        description="The field of the metadata that is searched by keyword.",
    )
    language: str | None = Field(None, description="Stems that field's words: `english`, `german` and so on.")


class CollectionRecord(BaseModel):
    """Rows that change, with ids and metadata."""

    model_config = ConfigDict(frozen=True)

    name: str
    dim: int | None
    metric: Metric
    dtype: str
    text_field: str | None = None
    language: str | None = None
    rows: int = Field(description="Live rows.")
    bytes: int = Field(description="On the disk, with replaced and deleted rows that are not yet dropped.")
    segments: int


def plain(value: Any) -> Any:
    """A parsed JSON value with its long lists and objects read into ordinary ones."""
    if isinstance(value, list | LongList):
        return [plain(item) for item in items(value)]
    if isinstance(value, dict | LongObject):
        return {name: plain(item) for name, item in value.items()}
    return value


def items(value: Any) -> Iterator[Any]:
    """The items of a list, long or not."""
    for batch in value.batches() if isinstance(value, LongList) else [value]:
        yield from batch


def listed(value: Any, what: str) -> list[Any]:
    """A list, array or other sequence as a list."""
    if isinstance(value, LongList):
        return list(items(value))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidRequestError(f"{what} must be a list, not {_shown(value)}")
    return value if isinstance(value, list) else list(value)


def _shown(value: Any) -> str:
    is_huge = isinstance(value, int) and value.bit_length() > 128
    return "a huge number" if is_huge else repr(value)[:60]


def checked_ids(ids: Any, what: str = "ids") -> list[Id]:
    """The ids as plain strings and integers."""
    given = listed(ids, what)
    types = set(map(type, given))
    if types == {int} and -(2**63) <= min(given) <= max(given) < 2**64:
        return given
    if types == {str} and max(map(len, given)) <= MAX_ID_BYTES and all(map(str.isascii, given)):
        return given
    return [_checked_id(id, what, row) for row, id in enumerate(given)]


def _checked_id(id: Any, what: str, row: int) -> Id:
    if isinstance(id, int | np.integer) and not isinstance(id, bool):
        if -(2**63) <= int(id) < 2**64:
            return int(id)
        fault = f"{_shown(id)} does not fit in 64 bits; give it as a string"
    elif isinstance(id, str):
        if (nbytes := len(id.encode(errors="surrogatepass"))) <= MAX_ID_BYTES:
            # Two halves of a surrogate pair that meet are one character, as they are in JSON.
            return id.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        fault = f"the id has {nbytes:,} bytes; the limit is {MAX_ID_BYTES:,}"
    elif isinstance(id, uuid.UUID):
        return str(id)
    else:
        fault = f"an id is a string, an integer or a UUID, not {_shown(id)}"
    raise InvalidRequestError(f"{what}, row {row}: {fault}")


def check_distinct(ids: list[Id]) -> None:
    if len(set(ids)) == len(ids):
        return
    first_row: dict[Id, int] = {}
    for row, id in enumerate(ids):
        if first_row.setdefault(id, row) != row:
            raise InvalidRequestError(f"ids, row {row}: the id {_shown(id)} repeats row {first_row[id]}")


def check_count(count: int, what: str) -> None:
    if count > MAX_CALL_ROWS:
        raise InvalidRequestError(
            f"{what} has {count:,} rows; one request takes {MAX_CALL_ROWS:,}, so send them in batches"
        )


def check_lengths(ids: int, **others: int) -> None:
    for what, count in others.items():
        if count != ids:
            lacking = what if count < ids else "id"
            raise InvalidRequestError(
                f"ids has {ids:,} rows and {what} has {count:,}, so row {min(ids, count)} has no {lacking}"
            )


def check_dtype(expected: Any, dtype: str) -> None:
    """Refuses numbers that were rounded for a collection of another type. None expects any."""
    if expected is not None and expected != dtype:
        raise ConflictError(
            f"the collection's dtype is {dtype}, not {_shown(expected)}; "
            "if it was dropped and created again, open it anew"
        )


def check_has_vectors(dim: int | None, outcome: str) -> int:
    """Returns the dim of a collection that has one."""
    if dim is None:
        raise InvalidRequestError(f"the collection's rows have no vectors, since it has no dim, so {outcome}")
    return dim


def checked_row_vectors(vectors: Any, rows: int, dim: int | None, dtype: str) -> Array:
    """An upsert's vectors, as `checked_vectors` gives them. Rows without any have a matrix of no columns."""
    if dim is None:
        is_empty = getattr(vectors, "size", None) == 0 or (
            isinstance(vectors, list) and all(x == [] for x in vectors)
        )
        if vectors is None or is_empty:
            return np.empty((rows, 0), DTYPES[dtype])
    dim = check_has_vectors(dim, "give only ids and metadata=")
    if vectors is None:
        raise InvalidRequestError(f"the upsert lacks the member 'vectors'; give each row {dim} numbers")
    matrix = checked_vectors(vectors, dim, dtype)
    check_lengths(rows, vectors=len(matrix))
    return matrix


def checked_vectors(
    vectors: Any, dim: int, dtype: str | None, what: str = "vectors", first_row: int = 0
) -> Array:
    """An array, or a list of rows, as a finite matrix of `dim` columns. With None it keeps its type."""
    if isinstance(vectors, LISTS):
        rows = [
            _checked_row(row, dim, f"{what}, row {index}")
            for index, row in enumerate(items(vectors), first_row)
        ]
        vectors = np.array(rows, np.float64).reshape(-1, dim)
    if not isinstance(vectors, np.ndarray) or vectors.ndim != 2:
        found = f"has shape {vectors.shape}" if hasattr(vectors, "shape") else f"is {_shown(vectors)}"
        raise InvalidRequestError(f"{what} {found}; give a dense matrix, with {dim} numbers in each row")
    if vectors.shape[1] != dim:
        raise InvalidRequestError(_wrong_width(f"{what}, row {first_row}", vectors.shape[1], dim))
    step = max(1, _FINITE_CHECK_ELEMENTS // dim)
    for start in range(0, len(vectors) if is_float(vectors.dtype) else 0, step):
        if not (finite := np.isfinite(vectors[start : start + step])).all():
            row, column = divmod(start * dim + int(finite.argmin()), dim)
            raise InvalidRequestError(
                f"{what}, row {first_row + row}: {vectors[row, column]} in column {column} is not finite"
            )
    try:
        return convert(vectors, dtype, what="it")
    except InvalidRequestError as error:  # it ends "at [row, column], which ..."
        before, row_text, after = re.split(r" at \[(\d+), \d+\]", str(error))
        raise InvalidRequestError(f"{what}, row {first_row + int(row_text)}: {before}{after}") from None


def _wrong_width(what: str, width: int, dim: int) -> str:
    return f"{what}: it has {width:,} numbers, and the collection's dim is {dim}"


def _checked_row(row: Any, dim: int, what: str) -> Array:
    if isinstance(row, LISTS) and len(row) != dim:
        raise InvalidRequestError(_wrong_width(what, len(row), dim))
    try:
        array = np.asarray(list(items(row)) if isinstance(row, LongList) else row)
        if array.dtype == object and all(isinstance(value, int | float) for value in array.flat):
            array = array.astype(np.float64)  # whole numbers past 64 bits
    except (ValueError, OverflowError):
        array = np.array(None)
    if array.ndim != 1 or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        raise InvalidRequestError(f"{what}: expected a list of {dim} finite numbers, got {_shown(row)}")
    if len(array) != dim:
        raise InvalidRequestError(_wrong_width(what, len(array), dim))
    return array


def checked_queries(queries: Any, dim: int, dtype: str) -> Array:
    """Checks one query vector, or a matrix of them. An array keeps its type.

    A list is float32, but float64 against a float64 collection, and int8 against an int8 one if it fits.
    """
    if isinstance(queries, np.ndarray):
        matrix = checked_vectors(queries[None] if queries.ndim == 1 else queries, dim, None, "queries")
        return matrix[0] if queries.ndim == 1 else matrix
    is_single = isinstance(queries, LISTS) and np.isscalar(next(items(queries), None))
    matrix = checked_vectors([queries] if is_single else queries, dim, None, "queries")
    if dtype != "float64" and (dtype != "int8" or (matrix != matrix.clip(-128, 127).round()).any()):
        dtype = "float32"
    matrix = checked_vectors(matrix, dim, dtype, "queries")
    return matrix[0] if is_single else matrix


def check_filter_depth(where: Any, operator: str = "", depth: int = 0) -> None:
    """Refuse a filter that nests too deep, before a JSON writer does so without naming the operator."""
    if depth > MAX_FILTER_DEPTH:
        raise InvalidRequestError(
            f"in the filter, {operator} nests too deep; the limit is {MAX_FILTER_DEPTH} levels"
        )
    for name, operand in where.items() if isinstance(where, dict) else ():
        if name in ("$and", "$or", "$not"):
            for part in operand if isinstance(operand, list | tuple) else [operand]:
                check_filter_depth(part, name, depth + 1)


def metadata_texts(metadata: Iterable[Any], first_row: int = 0) -> list[bytes]:
    """Checks each row's metadata, and returns it as JSON text. None stands for an empty object."""
    texts: list[bytes] = []
    rows = iter(metadata)
    while batch := list(itertools.islice(rows, _METADATA_BATCH_ROWS)):
        start = first_row + len(texts)
        texts += _plain_texts(batch) or [_checked_text(item, row) for row, item in enumerate(batch, start)]
    return texts


def _plain_texts(batch: list[Any]) -> list[bytes] | None:
    """The texts of rows that plainly pass every check, or None if any needs a closer look."""
    if not is_plain(batch, MAX_METADATA_DEPTH):
        return None
    try:
        texts = [pydantic_core.to_json(item) for item in batch]
    except ValueError:
        return None
    if max(map(len, texts)) > MAX_METADATA_BYTES:
        return None
    pieces = texts if sum(map(len, texts)) > MAX_METADATA_BYTES else [b"".join(texts)]
    is_doubtful = any(b"NaN" in piece or b"Infinity" in piece for piece in pieces)
    return None if is_doubtful else texts


def _checked_text(item: Any, row: int) -> bytes:
    try:
        text = b"{}" if (fields := metadata_value(item)) is None else to_json(fields)
        if not text.startswith(b"{"):
            raise ValueError(f"expected a JSON object, got {_shown(item)}")
        if len(text) > MAX_METADATA_BYTES:
            raise ValueError(f"it has {len(text):,} bytes as JSON; the limit is {MAX_METADATA_BYTES:,}")
        if nests_deeper(text, MAX_METADATA_DEPTH):
            raise ValueError(f"it nests deeper than {MAX_METADATA_DEPTH} levels")
        if b"Infinity" in text and b"Infinity" in outside_strings(text):
            raise ValueError("it holds a number that is not finite; leave the field out, or use null")
    except ValueError as error:
        raise InvalidRequestError(f"metadata, row {row}: {str(error)[:200]}") from None
    return text
