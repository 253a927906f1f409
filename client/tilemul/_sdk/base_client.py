"""What `Client` and `AsyncClient` share: how they are made, and their methods, written once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import ConflictError, InvalidRequestError
from tilemul._contract.file_options import parse_file_options
from tilemul._contract.names import check_name
from tilemul._contract.records import JobRecord
from tilemul._contract.reports import CacheInfo, ClusterInfo, Pruned
from tilemul._display.plan import Plan
from tilemul._http.endpoint import Endpoint, find_endpoint
from tilemul._sdk import remote_jobs
from tilemul._sdk.alignment import axes_of, labels_of
from tilemul._sdk.backend import Backend
from tilemul._sdk.operands import FilePath, OperandLike
from tilemul._sdk.prepared import pinned
from tilemul._sdk.remote import Remote
from tilemul._sdk.signatures import with_options

if TYPE_CHECKING:
    from tilemul._http.blocking import BlockingTransport


_Matrix = TypeVar("_Matrix")
_Collection = TypeVar("_Collection")
_Job = TypeVar("_Job")
_PreparedProduct = TypeVar("_PreparedProduct")


class BaseClient(ABC):
    """A client's backend, and the address of its server."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
    ) -> None:
        """Make a client. Nothing is sent until the first call.

        `url` and `api_key` default to TILEMUL_URL and TILEMUL_API_KEY. `timeout` bounds network silence
        in seconds, not a product's length. `retries` is how often a request is sent again after a broken
        connection or a busy server.
        """
        if timeout is not None and not 0 < timeout < math.inf:
            raise InvalidRequestError("timeout must be a number of seconds above 0, or None for no limit")
        self._backend: Backend = Remote(self._transport(find_endpoint(url, api_key), timeout), retries)

    @staticmethod
    @abstractmethod
    def _transport(endpoint: Endpoint, timeout: float | None) -> "BlockingTransport": ...

    @property
    def url(self) -> str:
        return self._backend.server("url").transport.endpoint.url

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"


class ClientMethods(BaseClient, Generic[_Matrix, _Collection, _Job, _PreparedProduct]):
    """A client's methods, as coroutines. Each client names the classes of the handles that they return."""

    _matrix: Callable[..., _Matrix]
    _collection: Callable[..., _Collection]
    _job: Callable[..., _Job]
    _prepared: Callable[..., _PreparedProduct]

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
        checkpoint_format: str | None = None,
        progress: bool = False,
    ) -> _Matrix:
        """Store an array, a sparse matrix, a `Quantized` or a file. What a server has is not sent again.

        w = tm.put(weights, name="weights", dtype="float16")
        table = tm.put("model.safetensors", tensor="wte.weight")
        frame = tm.put("from_pandas.csv", header=True, index_column=True)
        """
        options = parse_file_options(
            tensor=tensor,
            header=header,
            index_column=index_column,
            delimiter=delimiter,
            decimal=decimal,
            checkpoint_format=checkpoint_format,
        )
        record = await self._backend.put(x, name, dtype, options, progress)
        return self._matrix(self._backend, record, axes=axes_of(x))

    async def matrix(self, id_or_name: str) -> _Matrix:
        """Look up the stored matrix that a name or id stands for now."""
        return self._matrix(self._backend, await self._backend.find_matrix(id_or_name))

    async def matrices(self) -> list[_Matrix]:
        """List the stored matrices: one for each name, then one for each matrix that has none."""
        return [self._matrix(self._backend, record) for record in await self._backend.find_matrices()]

    async def delete(self, id_or_name: str) -> None:
        """Delete a name, and the content with its last name; or by id, content that has no name."""
        await self._backend.delete_matrix(id_or_name)

    async def prune(self) -> Pruned:
        """Remove the old content of names that have moved, without waiting for its grace period to end."""
        return await self._backend.prune()

    async def backup(self, folder: FilePath) -> Path:
        """Copy all that is stored, as it is at one moment, into a new or empty folder. Writes may go on.

        The copy is a data folder, for a server or for `embedded`.
        """
        from tilemul._sdk.backup_folder import backup_folder  # few programs need tar

        with backup_folder(folder) as target:
            await self._backend.backup(target)
            await self._backend.compute(target.finish)
        return target.path

    async def create_collection(
        self,
        name: str,
        dim: int | None = None,
        metric: str = "cosine",
        dtype: Any = "float32",
        exist_ok: bool = False,
        *,
        text_field: str | None = None,
        language: str | None = None,
    ) -> _Collection:
        """Create an empty collection. With `exist_ok`, open one that has this name and these settings.

        docs = tm.create_collection("docs", dim=384, text_field="body", language="english")

        `text_field` is searched by keyword, and `language` stems its words. With `exist_ok`, a collection
        that has no text field gains it. Without `dim`, rows have no vectors.
        """
        settings = {"dim": dim, "metric": metric, "dtype": supported_dtype(dtype).name, "language": language}
        if text_field is not None:
            settings |= {"text_field": text_field, "may_change": bool(exist_ok)}
        record, is_new = await self._backend.create_collection(_checked_name(name), settings)
        if not (is_new or exist_ok):
            raise ConflictError(
                f"the collection {name!r} exists already; to open it, pass exist_ok=True or --exist-ok"
            )
        return self._collection(self._backend, record)

    async def collection(self, name: str) -> _Collection:
        """Open the collection of this name."""
        return self._collection(self._backend, await self._backend.find_collection(_checked_name(name)))

    async def collections(self) -> list[_Collection]:
        """List the collections, by name."""
        return [self._collection(self._backend, record) for record in await self._backend.find_collections()]

    @with_options
    async def prepare(self, b: OperandLike, **options: Any) -> _PreparedProduct:
        """`matmul` with its right operand and options fixed. They are checked now, and arrays are copied.

        layer = tm.prepare(w.T, bias=b, clamp=(0, None))
        y = layer(x)
        """
        return self._prepared(
            self._backend, *await pinned(self._backend, b, options), labels_of({"b": b, **options})
        )

    @with_options
    async def submit(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        idempotency_key: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> _Job:
        """Start `a @ b` as a job. The same `idempotency_key` with the same product gives the same job."""
        server = self._backend.server("submit")
        record = await server.submit(a, b, options, idempotency_key, progress)
        return self._job(server, record)

    async def job(self, id: str) -> _Job:
        server = self._backend.server("job")
        return self._job(server, await remote_jobs.find(server, id))

    async def jobs(self) -> list[_Job]:
        """List the jobs that the server remembers, newest first."""
        server = self._backend.server("jobs")
        return [self._job(server, record) for record in await server.fetch_list("jobs", JobRecord)]

    @with_options
    async def explain(self, a: OperandLike, b: OperandLike, **options: Any) -> Plan:
        """Show how `a @ b` would run, with nothing computed.

        print(tm.explain(x, w))
        """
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
        """Cut a matrix into a 4-D array of tiles, padded at the bottom and right."""
        return await self._backend.pack(x, tile, transpose_inner, transpose_outer, pad)

    async def unpack(
        self,
        x4: OperandLike,
        shape: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
    ) -> Array:
        """Turn the tiles that `pack` made back into a matrix of this shape."""
        return await self._backend.unpack(x4, shape, transpose_inner, transpose_outer)

    async def cache(self) -> CacheInfo:
        """Report the size, hits and misses of the cache of prepacked operands."""
        return await self._backend.cache_info()

    async def clear_cache(self) -> None:
        """Drop the prepacked operands. Stored matrices stay."""
        await self._backend.clear_cache()

    async def cluster(self) -> ClusterInfo:
        """List the workers that are alive now."""
        return await self._backend.server("cluster").fetch_json("GET", "/v1/cluster", ClusterInfo)

    async def close(self) -> None:
        """Close the connections, end the server of `tilemul.local()`, or free an embedded library."""
        await self._backend.close()


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidRequestError(f"a collection's name is a string, not {repr(name)[:60]}")
    check_name(name)
    return name
