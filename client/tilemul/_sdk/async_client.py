"""The asyncio client."""

from typing import TYPE_CHECKING, Any, Self

from tilemul._http.endpoint import Endpoint
from tilemul._sdk import arguments
from tilemul._sdk.base_client import ClientMethods
from tilemul._sdk.collection import AsyncCollection
from tilemul._sdk.job import AsyncJob
from tilemul._sdk.matrix import AsyncMatrix
from tilemul._sdk.operands import OperandLike, Out
from tilemul._sdk.prepared import AsyncPreparedProduct
from tilemul._sdk.remote import Remote
from tilemul._sdk.signatures import with_options

if TYPE_CHECKING:
    from tilemul._http.blocking import BlockingTransport


class AsyncClient(ClientMethods[AsyncMatrix, AsyncCollection, AsyncJob, AsyncPreparedProduct]):
    """`Client` for asyncio: the same methods, awaited.

    async with tilemul.AsyncClient() as tm:
        w = await tm.matrix("weights")
        y = await (x @ w)
    """

    _backend: Remote
    _matrix, _collection, _job, _prepared = AsyncMatrix, AsyncCollection, AsyncJob, AsyncPreparedProduct

    @staticmethod
    def _transport(endpoint: Endpoint, timeout: float | None) -> "BlockingTransport":
        from tilemul._http.asynchronous import AsyncTransport  # only its users pay for anyio and asyncio

        return AsyncTransport(endpoint, timeout)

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
        """As `Client.matmul`. Cancelling the task cancels the product."""
        result = await self._backend.matmul(a, b, options, out, progress)
        return AsyncMatrix._if_stored(self._backend, result)

    @with_options
    async def topk(
        self, a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any
    ) -> Any:
        return await self.matmul(a, b, **arguments.top_k_options(k, largest, options))

    aclose = ClientMethods.close

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
