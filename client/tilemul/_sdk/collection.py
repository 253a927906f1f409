"""Handles on collections."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from tilemul._contract.collections import DEFAULT_PAGE_ROWS, MAX_CALL_ROWS, CollectionRecord, Id
from tilemul._contract.dtypes import DType, supported_dtype
from tilemul._contract.wire.collection_replies import Rows
from tilemul._http.transport import finish
from tilemul._sdk import collection_calls
from tilemul._sdk.backend import Backend
from tilemul._sdk.matrix import AsyncMatrix, Matrix
from tilemul._sdk.operands import Where

CollectionInfo: TypeAlias = CollectionRecord
_Metadata: TypeAlias = Iterable[Mapping[str, Any] | None] | None


class _BaseCollection:
    """A collection's name and settings, and the backend that holds it."""

    def __init__(self, backend: Backend, record: CollectionRecord) -> None:
        self._backend, self._record = backend, record

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def dim(self) -> int:
        return self._record.dim

    @property
    def metric(self) -> str:
        return self._record.metric

    @property
    def dtype(self) -> DType:
        return supported_dtype(self._record.dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} dim={self.dim} {self.metric} {self.dtype.name}>"


class Collection(_BaseCollection):
    """Rows that change, with ids and metadata, from `create_collection` or `collection`.

    docs.upsert(["a", "b"], vectors, metadata=[{"year": 2024}, {"year": 2019}])
    hits = docs.search(query, k=10, where={"year": {"$gte": 2020}})
    """

    def upsert(
        self,
        ids: Iterable[Id],
        vectors: Any,
        metadata: _Metadata = None,
        *,
        batch_rows: int = MAX_CALL_ROWS,
        progress: bool = False,
    ) -> None:
        """Add rows, or replace whole rows. A bad row is an error before anything is written.

        Up to `batch_rows` rows and 64 MiB are one atomic write. More go as several, in order.
        """
        finish(
            collection_calls.upsert(self._backend, self._record, ids, vectors, metadata, batch_rows, progress)
        )

    def delete(self, ids: Iterable[Id] | None = None, *, where: Where = None) -> int:
        """Delete the rows with these ids, those that match, or those that do both. Says how many went."""
        return finish(collection_calls.delete(self._backend, self.name, ids, where))

    def get(self, ids: Iterable[Id]) -> Rows:
        """The rows with these ids, in the order asked, without the missing ones."""
        return finish(collection_calls.get(self._backend, self.name, ids))

    def count(self, where: Where = None) -> int:
        """How many rows match."""
        return finish(self._backend.count_rows(self.name, where))

    def rows(self, where: Where = None, *, batch_rows: int = DEFAULT_PAGE_ROWS) -> Iterator[Rows]:
        """The rows that match, in batches, in the order in which they were last written."""
        after = None
        while True:
            rows, after = finish(self._backend.page(self.name, where, after, batch_rows))
            if rows:
                yield rows
            if after is None:
                return

    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        where: Where = None,
        threshold: float | None = None,
        exclude: Iterable[Id] | Iterable[Iterable[Id]] | None = None,
        with_metadata: bool = True,
    ) -> Any:
        """The k best rows that match, exactly: `Hits` for one vector, and a list of them for a matrix.

        `threshold` keeps only scores at least that good. `exclude` lists ids, for each query of a matrix.
        """
        options = {"where": where, "threshold": threshold, "exclude": exclude, "with_metadata": with_metadata}
        return finish(collection_calls.search(self._backend, self._record, queries, k=k, **options))

    def to_matrix(self, name: str | None = None, *, where: Where = None) -> tuple[Matrix, list[Id]]:
        """The rows that match as an ordinary stored matrix, and the id of each of its rows."""
        record, ids = finish(self._backend.to_matrix(self.name, name, where))
        return Matrix(self._backend, record), ids

    def info(self) -> CollectionInfo:
        """Its `rows`, `bytes` and `segments` now."""
        return finish(self._backend.find_collection(self.name))

    def drop(self) -> None:
        """Delete the collection, with all its rows."""
        finish(self._backend.drop_collection(self.name))


class AsyncCollection(_BaseCollection):
    """`Collection` for asyncio: the same methods, awaited, and `async for` over `rows`."""

    async def upsert(
        self,
        ids: Iterable[Id],
        vectors: Any,
        metadata: _Metadata = None,
        *,
        batch_rows: int = MAX_CALL_ROWS,
        progress: bool = False,
    ) -> None:
        await collection_calls.upsert(
            self._backend, self._record, ids, vectors, metadata, batch_rows, progress
        )

    async def delete(self, ids: Iterable[Id] | None = None, *, where: Where = None) -> int:
        return await collection_calls.delete(self._backend, self.name, ids, where)

    async def get(self, ids: Iterable[Id]) -> Rows:
        return await collection_calls.get(self._backend, self.name, ids)

    async def count(self, where: Where = None) -> int:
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
        queries: Any,
        k: int = 10,
        *,
        where: Where = None,
        threshold: float | None = None,
        exclude: Iterable[Id] | Iterable[Iterable[Id]] | None = None,
        with_metadata: bool = True,
    ) -> Any:
        options = {"where": where, "threshold": threshold, "exclude": exclude, "with_metadata": with_metadata}
        return await collection_calls.search(self._backend, self._record, queries, k=k, **options)

    async def to_matrix(
        self, name: str | None = None, *, where: Where = None
    ) -> tuple[AsyncMatrix, list[Id]]:
        record, ids = await self._backend.to_matrix(self.name, name, where)
        return AsyncMatrix(self._backend, record), ids

    async def info(self) -> CollectionInfo:
        return await self._backend.find_collection(self.name)

    async def drop(self) -> None:
        await self._backend.drop_collection(self.name)
