"""The asyncio client. `Client` documents each method."""

from collections.abc import Sequence
from typing import Any, Self

from tilemul._contract.dtypes import Array
from tilemul._contract.file_options import parse_file_options
from tilemul._contract.reports import CacheInfo, ClusterInfo, Pruned
from tilemul._display.plan import Plan
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import Transport
from tilemul._sdk import arguments, collection_calls
from tilemul._sdk.base_client import BaseClient
from tilemul._sdk.calls import jobs, products
from tilemul._sdk.collection import AsyncCollection
from tilemul._sdk.job import AsyncJob
from tilemul._sdk.matrix import AsyncMatrix
from tilemul._sdk.operands import OperandLike, Out
from tilemul._sdk.prepared import AsyncPreparedProduct, fixed
from tilemul._sdk.remote import Remote
from tilemul._sdk.signatures import with_options


class AsyncClient(BaseClient):
    """`Client` for asyncio: the same methods, awaited.

    async with tilemul.AsyncClient() as tm:
        w = await tm.matrix("weights")
        y = await (x @ w)
    """

    _backend: Remote

    @staticmethod
    def _transport(endpoint: Endpoint, timeout: float | None) -> Transport:
        from tilemul._http.asynchronous import AsyncTransport  # only its users pay for anyio and asyncio

        return AsyncTransport(endpoint, timeout)

    async def put(
        self,
        x: OperandLike,
        name: str | None = None,
        *,
        dtype: Any = None,
        tensor: str | None = None,
        header: bool | None = None,
        index_column: bool | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        progress: bool = False,
    ) -> AsyncMatrix:
        options = parse_file_options(
            tensor=tensor, header=header, index_column=index_column, delimiter=delimiter, decimal=decimal
        )
        return AsyncMatrix(self._backend, await self._backend.put(x, name, dtype, options, progress))

    async def matrix(self, id_or_name: str) -> AsyncMatrix:
        return AsyncMatrix(self._backend, await self._backend.find_matrix(id_or_name))

    async def matrices(self) -> list[AsyncMatrix]:
        return [AsyncMatrix(self._backend, record) for record in await self._backend.find_matrices()]

    async def delete(self, id_or_name: str) -> None:
        await self._backend.delete_matrix(id_or_name)

    async def prune(self) -> Pruned:
        return await self._backend.prune()

    async def create_collection(
        self, name: str, dim: int, metric: str = "cosine", dtype: Any = "float32", exist_ok: bool = False
    ) -> AsyncCollection:
        record = await collection_calls.create(self._backend, name, dim, metric, dtype, exist_ok)
        return AsyncCollection(self._backend, record)

    async def collection(self, name: str) -> AsyncCollection:
        return AsyncCollection(self._backend, await collection_calls.find(self._backend, name))

    async def collections(self) -> list[AsyncCollection]:
        return [AsyncCollection(self._backend, each) for each in await self._backend.find_collections()]

    @with_options
    async def matmul(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        out: Out | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """Cancelling the task cancels the product."""
        result = await products.matmul(self._backend, a, b, options, out, progress)
        return AsyncMatrix._if_stored(self._backend, result)

    @with_options
    async def topk(
        self, a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any
    ) -> Any:
        return await self.matmul(a, b, **arguments.top_k_options(k, largest, options))

    @with_options
    async def prepare(self, b: OperandLike, **options: Any) -> AsyncPreparedProduct:
        return AsyncPreparedProduct(self._backend, *await fixed(self._backend, b, options))

    @with_options
    async def submit(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        idempotency_key: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> AsyncJob:
        server = self._backend.server("submit")
        record = await products.submit(server, a, b, options, idempotency_key, progress)
        return AsyncJob(server, record)

    async def job(self, id: str) -> AsyncJob:
        server = self._backend.server("job")
        return AsyncJob(server, await jobs.find(server, id))

    async def jobs(self) -> list[AsyncJob]:
        server = self._backend.server("jobs")
        return [AsyncJob(server, record) for record in await jobs.find_all(server)]

    @with_options
    async def explain(self, a: OperandLike, b: OperandLike, **options: Any) -> Plan:
        return await self._backend.explain(a, b, options)

    async def pack(
        self,
        x: OperandLike,
        tile: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
        pad: float = 0,
    ) -> Array:
        return await self._backend.pack(x, tile, transpose_inner, transpose_outer, pad)

    async def unpack(
        self,
        x4: OperandLike,
        shape: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
    ) -> Array:
        return await self._backend.unpack(x4, shape, transpose_inner, transpose_outer)

    async def cache(self) -> CacheInfo:
        return await self._backend.cache_info()

    async def clear_cache(self) -> None:
        await self._backend.clear_cache()

    async def cluster(self) -> ClusterInfo:
        return await self._backend.server("cluster").fetch_json("GET", "/v1/cluster", ClusterInfo)

    async def close(self) -> None:
        await self._backend.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
