"""What a collection's calls do before they reach a backend: check their rows, and cut them into batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilemul._contract import collections as checks
from tilemul._contract.collections import MAX_CALL_ROWS, CollectionRecord, Id
from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import ConflictError, InvalidRequestError
from tilemul._contract.names import check_name
from tilemul._contract.wire.collection_replies import Hits, Rows
from tilemul._display.progress import progress_bars
from tilemul._sdk.backend import Backend
from tilemul._sdk.foreign import adapted, as_matrix, as_records
from tilemul._sdk.operands import Where

BATCH_BYTES = 64 << 20
_QUICK_ROWS = 256  # so few are checked on the event loop, sooner than a thread could start


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidRequestError(f"a collection's name is a string, not {repr(name)[:60]}")
    check_name(name)
    return name


async def create(
    backend: Backend, name: str, dim: int, metric: str, dtype: Any, exist_ok: bool
) -> CollectionRecord:
    settings = {"dim": dim, "metric": metric, "dtype": supported_dtype(dtype).name}
    record, is_new = await backend.create_collection(_checked_name(name), settings)
    if not (is_new or exist_ok):
        raise ConflictError(
            f"the collection {name!r} exists already; to open it, pass exist_ok=True or --exist-ok"
        )
    return record


async def find(backend: Backend, name: str) -> CollectionRecord:
    return await backend.find_collection(_checked_name(name))


def _vectors(value: Any, what: str) -> Any:
    """Lists stay lists, so that an error can name their row, and their numbers have no type yet."""
    if isinstance(value, list | tuple):
        return [item if type(item) in (list, float) else adapted(item, what) for item in value]
    return as_matrix(value, what)


def _checked_rows(
    record: CollectionRecord, ids: Any, vectors: Any, metadata: Any
) -> tuple[list[Id], Array, list[bytes] | None]:
    ids = checks.checked_ids(ids)
    checks.check_distinct(ids)
    vectors = checks.checked_vectors(_vectors(vectors, "vectors"), record.dim, record.dtype)
    checks.check_lengths(len(ids), vectors=len(vectors))
    if metadata is None:
        return ids, vectors, None
    texts = checks.metadata_texts(checks.listed(as_records(metadata), "metadata"))
    checks.check_lengths(len(ids), metadata=len(texts))
    return ids, vectors, texts


def _batches(vectors: Array, texts: list[bytes] | None, most_rows: int) -> Iterator[slice]:
    text_bytes = np.zeros(len(vectors), int) if texts is None else np.fromiter(map(len, texts), int)
    ends = np.append(0, np.cumsum(text_bytes + vectors.shape[1] * vectors.itemsize))
    start = 0
    while start < len(vectors):
        fitting = int(np.searchsorted(ends, ends[start] + BATCH_BYTES, "right")) - 1
        yield slice(start, start := min(fitting, start + most_rows))


async def upsert(
    backend: Backend,
    record: CollectionRecord,
    ids: Any,
    vectors: Any,
    metadata: Any,
    batch_rows: int,
    progress: bool,
) -> None:
    """Every row is checked before the first is written."""
    if not isinstance(batch_rows, int | np.integer) or not 1 <= batch_rows <= MAX_CALL_ROWS:
        raise InvalidRequestError(f"batch_rows must be a whole number from 1 to {MAX_CALL_ROWS:,}")
    given = record, ids, vectors, metadata
    if isinstance(ids, list) and len(ids) <= _QUICK_ROWS:
        ids, vectors, texts = _checked_rows(*given)
    else:
        ids, vectors, texts = await backend.compute(lambda: _checked_rows(*given))
    with progress_bars(progress) as meter:
        for batch in _batches(vectors, texts, batch_rows):
            try:
                await backend.upsert(record.name, ids[batch], vectors[batch], texts and texts[batch])
            except BaseException as error:
                if batch.start:
                    error.add_note(f"The first {batch.start:,} rows were written.")
                raise
            if meter:
                meter("rows", batch.stop, len(ids))


def _id_batches(ids: Any) -> list[list[Id]]:
    ids = checks.checked_ids(ids)
    return [ids[start : start + MAX_CALL_ROWS] for start in range(0, len(ids) or 1, MAX_CALL_ROWS)]


async def delete(backend: Backend, name: str, ids: Any, where: Where) -> int:
    batches = [None] if ids is None else _id_batches(ids)
    return sum([await backend.delete_rows(name, batch, where) for batch in batches])


async def get(backend: Backend, name: str, ids: Any) -> Rows:
    parts = [await backend.get_rows(name, batch) for batch in _id_batches(ids)]
    if len(parts) == 1:
        return parts[0]
    return Rows(
        [id for part in parts for id in part.ids],
        np.concatenate([part.vectors for part in parts]),
        [fields for part in parts for fields in part.metadata],
    )


async def search(
    backend: Backend, record: CollectionRecord, queries: Any, **members: Any
) -> Hits | list[Hits]:
    queries = _vectors(queries, "queries")
    if not isinstance(queries, np.ndarray):
        queries = checks.checked_queries(queries, record.dim, record.dtype)
    return await backend.search(record.name, queries, members)
