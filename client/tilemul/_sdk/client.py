"""The blocking client, of a server or of the library in this process."""

from typing import TYPE_CHECKING, Any, Self

from tilemul._contract.records import MatrixRecord
from tilemul._http.endpoint import Endpoint
from tilemul._http.transport import blocking
from tilemul._sdk import arguments
from tilemul._sdk.base_client import BaseClient, ClientMethods
from tilemul._sdk.collection import Collection
from tilemul._sdk.job import Job
from tilemul._sdk.matrix import Matrix
from tilemul._sdk.operands import OperandLike, Out
from tilemul._sdk.prepared import PreparedProduct
from tilemul._sdk.signatures import with_options

if TYPE_CHECKING:
    from tilemul._http.blocking import BlockingTransport

_Methods = ClientMethods[Matrix, Collection, Job, PreparedProduct]


class Client(BaseClient):
    """A connection to a Tilemul server, safe across threads and `fork`.

    with tilemul.Client("http://127.0.0.1:8000") as tm:
        w = tm.put(weights, name="weights")
        y = x @ w
    """

    _matrix, _collection, _job, _prepared = Matrix, Collection, Job, PreparedProduct

    @staticmethod
    def _transport(endpoint: Endpoint, timeout: float | None) -> "BlockingTransport":
        from tilemul._http.blocking import BlockingTransport  # an embedded client needs no ssl

        return BlockingTransport(endpoint, timeout)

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
        """Compute `a @ b`, however long it takes. A string is a stored name or id; a `Path` is a file.

            y = tm.matmul(x, "weights", bias=b, clamp=(0, None))

        With `store_as` it gives a `Matrix`, with `top_k` two arrays. With `out` it fills that array,
        memory map, file or location, and gives it. An operand may be a location too: `"s3://data/x.zarr"`.
        """
        result = self._backend.multiply(a, b, options, out, progress)
        return Matrix(self._backend, result) if type(result) is MatrixRecord else result

    @with_options
    def topk(
        self, a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any
    ) -> Any:
        """Find the k best values in each row of `a @ b`, and their columns, without the full product.

        scores, ids = tm.topk(queries, corpus.T, 10)
        """
        return self.matmul(a, b, **arguments.top_k_options(k, largest, options))

    put = blocking(_Methods.put)
    matrix = blocking(_Methods.matrix)
    matrices = blocking(_Methods.matrices)
    delete = blocking(_Methods.delete)
    prune = blocking(_Methods.prune)
    backup = blocking(_Methods.backup)
    create_collection = blocking(_Methods.create_collection)
    collection = blocking(_Methods.collection)
    collections = blocking(_Methods.collections)
    prepare = blocking(_Methods.prepare)  # type: ignore[arg-type]  # `**options` could hold "self"
    submit = blocking(_Methods.submit)  # type: ignore[arg-type]  # `**options` could hold "self"
    job = blocking(_Methods.job)
    jobs = blocking(_Methods.jobs)
    explain = blocking(_Methods.explain)  # type: ignore[arg-type]  # `**options` could hold "self"
    pack = blocking(_Methods.pack)
    unpack = blocking(_Methods.unpack)
    cache = blocking(_Methods.cache)
    clear_cache = blocking(_Methods.clear_cache)
    cluster = blocking(_Methods.cluster)
    close = blocking(_Methods.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
