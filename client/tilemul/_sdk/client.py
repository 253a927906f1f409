"""The blocking client, of a server or of the library in this process."""

from collections.abc import Sequence
from typing import Any, Self

from tilemul._contract.dtypes import Array
from tilemul._contract.file_options import parse_file_options
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import CacheInfo, ClusterInfo, Pruned
from tilemul._display.plan import Plan
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import Transport, finish
from tilemul._sdk import arguments, collection_calls
from tilemul._sdk.base_client import BaseClient
from tilemul._sdk.calls import jobs, products
from tilemul._sdk.collection import Collection
from tilemul._sdk.job import Job
from tilemul._sdk.matrix import Matrix
from tilemul._sdk.operands import OperandLike, Out
from tilemul._sdk.prepared import PreparedProduct, fixed
from tilemul._sdk.signatures import with_options


class Client(BaseClient):
    """A connection to a Tilemul server, safe across threads and `fork`.

    with tilemul.Client("http://127.0.0.1:8000") as tm:
        w = tm.put(weights, name="weights")
        y = x @ w
    """

    @staticmethod
    def _transport(endpoint: Endpoint, timeout: float | None) -> Transport:
        from tilemul._http.blocking import BlockingTransport  # an embedded client needs no ssl

        return BlockingTransport(endpoint, timeout)

    def put(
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
    ) -> Matrix:
        """Store an array, a sparse matrix or a file. Content that a server has is not sent again.

        w = tm.put(weights, name="weights", dtype="float16")
        table = tm.put("model.safetensors", tensor="wte.weight")
        frame = tm.put("from_pandas.csv", header=True, index_column=True)
        """
        options = parse_file_options(
            tensor=tensor, header=header, index_column=index_column, delimiter=delimiter, decimal=decimal
        )
        return Matrix(self._backend, finish(self._backend.put(x, name, dtype, options, progress)))

    def matrix(self, id_or_name: str) -> Matrix:
        """The stored matrix that this means now."""
        return Matrix(self._backend, finish(self._backend.find_matrix(id_or_name)))

    def matrices(self) -> list[Matrix]:
        """One for each name, then one for each matrix that has none."""
        return [Matrix(self._backend, record) for record in finish(self._backend.find_matrices())]

    def delete(self, id_or_name: str) -> None:
        """Delete a name, and the content with its last name; or by id, content that has no name."""
        finish(self._backend.delete_matrix(id_or_name))

    def prune(self) -> Pruned:
        """Remove the old content of names that have moved, without waiting for its grace period to end."""
        return finish(self._backend.prune())

    def create_collection(
        self, name: str, dim: int, metric: str = "cosine", dtype: Any = "float32", exist_ok: bool = False
    ) -> Collection:
        """An empty collection. With `exist_ok`, one that has this name and these settings is opened.

        docs = tm.create_collection("docs", dim=384)
        """
        record = finish(collection_calls.create(self._backend, name, dim, metric, dtype, exist_ok))
        return Collection(self._backend, record)

    def collection(self, name: str) -> Collection:
        """The collection of this name."""
        return Collection(self._backend, finish(collection_calls.find(self._backend, name)))

    def collections(self) -> list[Collection]:
        """Every collection, by name."""
        return [Collection(self._backend, record) for record in finish(self._backend.find_collections())]

    @with_options
    def matmul(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        out: Out | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """`a @ b` as an array, however long it takes. A string is a stored name or id; a `Path` is a file.

            y = tm.matmul(x, "weights", bias=b, clamp=(0, None))

        With `store_as` it gives a `Matrix`, with `top_k` two arrays. With `out` it fills that array,
        memory map or file, and gives it.
        """
        result = self._backend.multiply(a, b, options, out, progress)
        return Matrix(self._backend, result) if type(result) is MatrixRecord else result

    @with_options
    def topk(
        self, a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any
    ) -> Any:
        """The k best values in each row of `a @ b`, and their columns. The full product never exists.

        scores, ids = tm.topk(queries, corpus.T, 10)
        """
        return self.matmul(a, b, **arguments.top_k_options(k, largest, options))

    @with_options
    def prepare(self, b: OperandLike, **options: Any) -> PreparedProduct:
        """`matmul` with its right operand and options fixed. They are checked now, and arrays are copied.

        layer = tm.prepare(w.T, bias=b, clamp=(0, None))
        y = layer(x)
        """
        return PreparedProduct(self._backend, *finish(fixed(self._backend, b, options)))

    @with_options
    def submit(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        idempotency_key: str | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Job:
        """Start `a @ b` as a job. The same `idempotency_key` with the same product gives the same job."""
        server = self._backend.server("submit")
        record = finish(products.submit(server, a, b, options, idempotency_key, progress))
        return Job(server, record)

    def job(self, id: str) -> Job:
        server = self._backend.server("job")
        return Job(server, finish(jobs.find(server, id)))

    def jobs(self) -> list[Job]:
        """Every job that the server remembers, newest first."""
        server = self._backend.server("jobs")
        return [Job(server, record) for record in finish(jobs.find_all(server))]

    @with_options
    def explain(self, a: OperandLike, b: OperandLike, **options: Any) -> Plan:
        """How `a @ b` would run, with nothing computed.

        print(tm.explain(x, w))
        """
        return finish(self._backend.explain(a, b, options))

    def pack(
        self,
        x: OperandLike,
        tile: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
        pad: float = 0,
    ) -> Array:
        """A matrix as a 4-D array of tiles, padded at the bottom and right."""
        return finish(self._backend.pack(x, tile, transpose_inner, transpose_outer, pad))

    def unpack(
        self,
        x4: OperandLike,
        shape: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
    ) -> Array:
        """The matrix of this shape that `pack` made these tiles from."""
        return finish(self._backend.unpack(x4, shape, transpose_inner, transpose_outer))

    def cache(self) -> CacheInfo:
        """How the cache of prepacked operands is doing."""
        return finish(self._backend.cache_info())

    def clear_cache(self) -> None:
        """Drop the prepacked operands. Stored matrices stay."""
        finish(self._backend.clear_cache())

    def cluster(self) -> ClusterInfo:
        """The workers that are alive now."""
        return finish(self._backend.server("cluster").fetch_json("GET", "/v1/cluster", ClusterInfo))

    def close(self) -> None:
        """Close the connections, end the server of `tilemul.local()`, or free an embedded library."""
        finish(self._backend.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
