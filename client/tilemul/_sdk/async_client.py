"""The asyncio client. `Client` documents each method."""

from collections.abc import Sequence
from typing import Any, Self

from tilemul._contract.dtypes import Array
from tilemul._contract.file_options import parse_file_options
from tilemul._contract.reports import CacheInfo, ClusterInfo, Pruned
from tilemul._display.plan import Plan
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import Transport
from tilemul._sdk import arguments
from tilemul._sdk.base_client import BaseClient
from tilemul._sdk.calls import collections, jobs, layouts, matrices, products
from tilemul._sdk.collection import AsyncCollection
from tilemul._sdk.job import AsyncJob
from tilemul._sdk.matrix import AsyncMatrix
from tilemul._sdk.operands import FilePath, OperandLike


class AsyncClient(BaseClient):
    """`Client` for asyncio: the same methods, awaited.

    async with tilemul.AsyncClient() as tm:
        w = await tm.matrix("weights")
        y = await (x @ w)
    """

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
        return AsyncMatrix(
            self._channel, await matrices.put(self._channel, x, name, dtype, options, progress)
        )

    async def matrix(self, id_or_name: str) -> AsyncMatrix:
        return AsyncMatrix(self._channel, await matrices.find(self._channel, id_or_name))

    async def matrices(self) -> list[AsyncMatrix]:
        return [AsyncMatrix(self._channel, record) for record in await matrices.find_all(self._channel)]

    async def delete(self, id_or_name: str) -> None:
        await matrices.delete(self._channel, id_or_name)

    async def prune(self) -> Pruned:
        return await self._channel.fetch_json("POST", "/v1/prune", Pruned)

    async def create_collection(
        self, name: str, dim: int, metric: str = "cosine", dtype: Any = "float32", exist_ok: bool = False
    ) -> AsyncCollection:
        record = await collections.create(self._channel, name, dim, metric, dtype, exist_ok)
        return AsyncCollection(self._channel, record)

    async def collection(self, name: str) -> AsyncCollection:
        return AsyncCollection(self._channel, await collections.find(self._channel, name))

    async def collections(self) -> list[AsyncCollection]:
        return [AsyncCollection(self._channel, each) for each in await collections.find_all(self._channel)]

    async def matmul(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        out: FilePath | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """Cancelling the task cancels the product."""
        result = await products.matmul(self._channel, a, b, options, out, progress)
        return AsyncMatrix._if_stored(self._channel, result)

    async def topk(
        self, a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any
    ) -> Any:
        return await self.matmul(a, b, **arguments.top_k_options(k, largest, options))

    async def submit(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        idempotency_key: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> AsyncJob:
        record = await products.submit(self._channel, a, b, options, idempotency_key, progress)
        return AsyncJob(self._channel, record)

    async def job(self, id: str) -> AsyncJob:
        return AsyncJob(self._channel, await jobs.find(self._channel, id))

    async def jobs(self) -> list[AsyncJob]:
        return [AsyncJob(self._channel, record) for record in await jobs.find_all(self._channel)]

    async def explain(self, a: OperandLike, b: OperandLike, **options: Any) -> Plan:
        return await products.explain(self._channel, a, b, options)

    async def pack(
        self,
        x: OperandLike,
        tile: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
        pad: float = 0,
    ) -> Array:
        return await layouts.pack(self._channel, x, tile, transpose_inner, transpose_outer, pad)

    async def unpack(
        self,
        x4: OperandLike,
        shape: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
    ) -> Array:
        return await layouts.unpack(self._channel, x4, shape, transpose_inner, transpose_outer)

    async def cache(self) -> CacheInfo:
        return await self._channel.fetch_json("GET", "/v1/cache", CacheInfo)

    async def clear_cache(self) -> None:
        await self._channel.delete("/v1/cache")

    async def cluster(self) -> ClusterInfo:
        return await self._channel.fetch_json("GET", "/v1/cluster", ClusterInfo)

    async def close(self) -> None:
        await self._channel.close()

    aclose = close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
