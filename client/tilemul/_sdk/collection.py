"""Handles on collections."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilemul._contract import collections as checks
from tilemul._contract.collections import (
    DEFAULT_PAGE_ROWS,
    MAX_CALL_ROWS,
    CollectionRecord,
    CollectionSettings,
    Id,
)
from tilemul._contract.dtypes import Array, DType, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.files import replacing
from tilemul._contract.metadata import table_rows
from tilemul._contract.wire.collection_replies import Rows
from tilemul._contract.wire.collection_requests import Edit
from tilemul._display.progress import progress_bars
from tilemul._http.transport import blocking, finish
from tilemul._sdk.backend import Backend
from tilemul._sdk.foreign import adapted, as_matrix
from tilemul._sdk.matrix import AsyncMatrix, Matrix
from tilemul._sdk.metadata_texts import MetadataTexts
from tilemul._sdk.operands import FilePath, Where

CollectionInfo: TypeAlias = CollectionRecord
_Metadata: TypeAlias = Iterable[Mapping[str, Any] | None] | None

BATCH_BYTES = 64 << 20
_ON_LOOP_ROWS = 256  # so few are checked sooner than a thread could start
_DEFAULTS = {"group_by": None, "group_size": 1, "offset": 0, "with_metadata": True, "with_vectors": False}


class _BaseCollection:
    """A collection's name and settings, and the backend that holds it."""

    def __init__(self, backend: Backend, record: CollectionRecord) -> None:
        self._backend, self._record = backend, record

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def dim(self) -> int | None:
        return self._record.dim

    @property
    def metric(self) -> str:
        return self._record.metric

    @property
    def dtype(self) -> DType:
        return supported_dtype(self._record.dtype)

    @property
    def text_field(self) -> str | None:
        return self._record.text_field

    @property
    def language(self) -> str | None:
        return self._record.language

    def __repr__(self) -> str:
        vectors = f" dim={self.dim} {self.metric} {self.dtype.name}" if self.dim else ""
        text = f" text_field={self.text_field!r}" if self.text_field else ""
        return f"<{type(self).__name__} {self.name!r}{vectors}{text}>"


class AsyncCollection(_BaseCollection):
    """`Collection` for asyncio: the same methods, awaited, and `async for` over `rows`."""

    async def upsert(
        self,
        ids: Iterable[Id],
        vectors: Any = None,
        metadata: _Metadata = None,
        *,
        batch_rows: int = MAX_CALL_ROWS,
        progress: bool = False,
    ) -> None:
        """Add rows, or replace whole rows. A bad row is an error before anything is written.

        Up to `batch_rows` rows and 64 MiB are one atomic write. More go as several, in order.
        """
        if not isinstance(batch_rows, int | np.integer) or not 1 <= batch_rows <= MAX_CALL_ROWS:
            raise InvalidRequestError(f"batch_rows must be a whole number from 1 to {MAX_CALL_ROWS:,}")
        check = functools.partial(_checked_rows, self._record, ids, vectors, metadata)
        is_few = isinstance(ids, list) and len(ids) <= _ON_LOOP_ROWS
        ids, vectors, texts = check() if is_few else await self._backend.compute(check)
        with progress_bars(progress) as meter:
            for batch in _batches(vectors, texts, batch_rows):
                try:
                    await self._send(ids[batch], vectors[batch], texts, batch)
                except BaseException as error:
                    if batch.start:
                        error.add_note(f"The first {batch.start:,} rows were written.")
                    raise
                if meter:
                    meter("rows", batch.stop, len(ids))

    async def _send(self, ids: list[Id], vectors: Array, texts: MetadataTexts | None, batch: slice) -> None:
        own = None
        if texts is not None:
            own = texts.kept(batch) or await self._backend.compute(functools.partial(texts.encoded, batch))
        await self._backend.upsert(self.name, ids, vectors, own)

    async def delete(self, ids: Iterable[Id] | None = None, *, where: Where = None) -> int:
        """Delete the rows with these ids, those that match, or those that do both. Returns how many."""
        batches = [None] if ids is None else _id_batches(ids)
        return sum([await self._backend.delete_rows(self.name, batch, where) for batch in batches])

    async def update(
        self,
        ids: Iterable[Id] | None = None,
        *,
        where: Where = None,
        set: Mapping[str, Any] | None = None,
        unset: Iterable[str] | None = None,
    ) -> int:
        """Set and remove fields of metadata, in the rows that `delete` would take. Returns how many.

        It is one write. The rows keep their other fields, their vectors and their place in the order.
        """
        edit = Edit.checked(set, unset)
        batches = [None] if ids is None else _id_batches(dict.fromkeys(checks.checked_ids(ids)).keys())
        return sum([await self._backend.update_rows(self.name, batch, where, edit) for batch in batches])

    async def get(self, ids: Iterable[Id]) -> Rows:
        """Fetch the rows with these ids, in the order asked, without the missing ones."""
        parts = [await self._backend.get_rows(self.name, batch) for batch in _id_batches(ids)]
        if len(parts) == 1:
            return parts[0]
        return Rows(
            [id for part in parts for id in part.ids],
            np.concatenate([part.vectors for part in parts]),
            [fields for part in parts for fields in part.metadata],
        )

    async def count(self, where: Where = None) -> int:
        """Count the rows that match."""
        return await self._backend.count_rows(self.name, where)

    async def rows(self, where: Where = None, *, batch_rows: int = DEFAULT_PAGE_ROWS) -> AsyncIterator[Rows]:
        after = None
        while True:
            rows, after = await self._backend.page(self.name, where, after, batch_rows)
            if rows:
                yield rows
            if after is None:
                return

    async def search(
        self,
        queries: Any = None,
        k: int = 10,
        *,
        text: str | Iterable[str] | None = None,
        where: Where = None,
        threshold: float | None = None,
        exclude: Iterable[Id] | Iterable[Iterable[Id]] | None = None,
        group_by: str | None = None,
        group_size: int = 1,
        offset: int = 0,
        with_metadata: bool = True,
        with_vectors: bool = False,
    ) -> Any:
        """Find the k best rows that match, exactly: `Hits` for one query, and a list of them for several.

        A query is a vector, keywords in `text`, or both, whose rankings are fused.
        `threshold` keeps only scores at least that good. `exclude` lists ids, for each of several queries.
        `group_by` finds the k best values of a field, each with its `group_size` best rows.
        `offset` skips so many hits, or groups.
        """
        if isinstance(queries, str) or (isinstance(queries, list) and queries and type(queries[0]) is str):
            raise InvalidRequestError("queries takes vectors; give keywords as text=")
        queries, dtype = None if queries is None else _vectors(queries, "queries"), None
        if queries is not None and not isinstance(queries, np.ndarray):
            dim = checks.check_has_vectors(self.dim, "search it by text=")
            queries = checks.checked_queries(queries, dim, dtype := self._record.dtype)
        members = {"k": k, "dtype": dtype, "where": where, "threshold": threshold, "exclude": exclude}
        members["text"] = text if isinstance(text, str | Mapping | None) else checks.listed(text, "text")
        others = {"group_by": group_by, "group_size": group_size, "offset": offset}
        others |= {"with_metadata": with_metadata, "with_vectors": with_vectors}
        members |= {name: value for name, value in others.items() if value is not _DEFAULTS[name]}
        return await self._backend.search(self.name, queries, members)

    async def to_matrix(
        self, name: str | None = None, *, where: Where = None
    ) -> tuple[AsyncMatrix, list[Id]]:
        record, ids = await self._backend.to_matrix(self.name, name, where)
        return AsyncMatrix(self._backend, record), ids

    async def export(self, path: FilePath, *, where: Where = None) -> int:
        """Write the rows that match to a .parquet or .jsonl file, as `rows` yields them. Returns how many.

        `tilemul collections load` reads the file back unchanged. It appears whole or not at all.
        """
        from tilemul._contract.wire import exports

        kind, record = exports.writer_for(path), await self._backend.find_collection(self.name)
        settings = CollectionSettings(**record.model_dump(include=set(CollectionSettings.model_fields)))

        async def write(*, ids_as_json: bool) -> int:
            with (
                replacing(Path(path)) as file,
                contextlib.closing(kind(file, settings, ids_as_json=ids_as_json)) as writer,
            ):
                count, after = 0, None
                while True:
                    rows, after = await self._backend.page(self.name, where, after, DEFAULT_PAGE_ROWS)
                    if rows:
                        await self._backend.compute(functools.partial(writer.write, rows))
                    count += len(rows)
                    if after is None:
                        return count

        try:
            return await write(ids_as_json=False)
        except exports.MixedIdsError:
            return await write(ids_as_json=True)

    async def info(self) -> CollectionInfo:
        """Report the collection's `rows`, `bytes` and `segments` now."""
        return await self._backend.find_collection(self.name)

    async def drop(self) -> None:
        """Delete the collection, with all its rows."""
        await self._backend.drop_collection(self.name)


class Collection(_BaseCollection):
    """Rows that change, with ids and metadata, from `create_collection` or `collection`.

    docs.upsert(["a", "b"], vectors, metadata=[{"year": 2024}, {"year": 2019}])
    hits = docs.search(query, k=10, where={"year": {"$gte": 2020}})
    """

    _send = AsyncCollection._send
    upsert = blocking(AsyncCollection.upsert)
    delete = blocking(AsyncCollection.delete)
    update = blocking(AsyncCollection.update)
    get = blocking(AsyncCollection.get)
    count = blocking(AsyncCollection.count)
    search = blocking(AsyncCollection.search)
    export = blocking(AsyncCollection.export)
    info = blocking(AsyncCollection.info)
    drop = blocking(AsyncCollection.drop)

    def rows(self, where: Where = None, *, batch_rows: int = DEFAULT_PAGE_ROWS) -> Iterator[Rows]:
        """Iterate over the rows that match now, in batches, in the order in which they were last written.

        Each comes once, whatever is written meanwhile.
        """
        after = None
        while True:
            rows, after = finish(self._backend.page(self.name, where, after, batch_rows))
            if rows:
                yield rows
            if after is None:
                return

    def to_matrix(self, name: str | None = None, *, where: Where = None) -> tuple[Matrix, list[Id]]:
        """Store the rows that match as an ordinary matrix. Returns it, and the id of each of its rows."""
        record, ids = finish(self._backend.to_matrix(self.name, name, where))
        return Matrix(self._backend, record), ids


def _vectors(value: Any, what: str) -> Any:
    """Converts vectors to an array. Lists stay lists, so that an error can name their row."""
    if isinstance(value, list | tuple):
        return [item if type(item) in (list, float) else adapted(item, what) for item in value]
    return as_matrix(value, what)


def _checked_rows(
    record: CollectionRecord, ids: Any, vectors: Any, metadata: Any
) -> tuple[list[Id], Array, MetadataTexts | None]:
    ids = checks.checked_ids(ids)
    checks.check_distinct(ids)
    vectors = _vectors(vectors, "vectors") if record.dim and vectors is not None else vectors
    vectors = checks.checked_row_vectors(vectors, len(ids), record.dim, record.dtype)
    if metadata is None:
        return ids, vectors, None
    texts = MetadataTexts(checks.listed(table_rows(metadata), "metadata"))
    checks.check_lengths(len(ids), metadata=len(texts.lengths))
    return ids, vectors, texts


def _batches(vectors: Array, texts: MetadataTexts | None, most_rows: int) -> Iterator[slice]:
    text_bytes = np.zeros(len(vectors), int) if texts is None else np.array(texts.lengths, int)
    ends = np.append(0, np.cumsum(text_bytes + vectors.shape[1] * vectors.itemsize))
    start = 0
    while start < len(vectors):
        fitting = int(np.searchsorted(ends, ends[start] + BATCH_BYTES, "right")) - 1
        yield slice(start, start := min(fitting, start + most_rows))


def _id_batches(ids: Any) -> list[list[Id]]:
    ids = checks.checked_ids(ids)
    return [ids[start : start + MAX_CALL_ROWS] for start in range(0, len(ids) or 1, MAX_CALL_ROWS)]
