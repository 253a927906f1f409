"""The backend of a client that talks to a server."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import CacheInfo, Pruned
from tilemul._http.channel import Channel
from tilemul._http.transport import finish
from tilemul._sdk.calls import collections, layouts, matrices, products
from tilemul._sdk.operands import OperandLike, Out

_T = TypeVar("_T")


class Remote(Channel):
    """A channel with the functions of `calls/` as its methods. See `Backend`."""

    put = matrices.put
    find_matrix = matrices.find
    find_matrices = matrices.find_all
    delete_matrix = matrices.delete
    download = matrices.download
    take_rows = matrices.take_rows
    take_diagonal = matrices.take_diagonal

    explain = products.explain
    pack = layouts.pack
    unpack = layouts.unpack

    create_collection = collections.create
    find_collection = collections.find
    find_collections = collections.find_all
    drop_collection = collections.drop
    upsert = collections.upsert
    delete_rows = collections.delete
    get_rows = collections.get
    count_rows = collections.count
    page = collections.page
    search = collections.search
    to_matrix = collections.to_matrix

    def multiply(
        self,
        a: OperandLike,
        b: OperandLike,
        options: Mapping[str, Any],
        out: Out | None = None,
        progress: bool = False,
    ) -> Any:
        return finish(products.matmul(self, a, b, options, out, progress))

    def bind(self, b: OperandLike, options: Mapping[str, Any]) -> Callable[[OperandLike, Out | None], Any]:
        """`multiply` for a right operand and options that never change."""
        return lambda x, out: self.multiply(x, b, options, out)

    def server(self, wanted: str) -> Self:
        """The channel, for something that only a server can do."""
        return self

    def keep_for(self, record: MatrixRecord) -> None:
        """Does nothing: a server keeps content by its own rules, and not for handles."""

    async def compute(self, work: Callable[[], _T]) -> _T:
        return await self.transport.compute(work)

    async def prune(self) -> Pruned:
        return await self.fetch_json("POST", "/v1/prune", Pruned)

    async def cache_info(self) -> CacheInfo:
        return await self.fetch_json("GET", "/v1/cache", CacheInfo)

    async def clear_cache(self) -> None:
        await self.delete("/v1/cache")
