"""Tilemul without a server. No other module of the SDK imports the library, and this one only when used."""

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import pydantic

from tilemul._contract.convert import convert
from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import Error, InvalidRequestError, NotFoundError
from tilemul._contract.file_options import BY_CONTENT, expect_no_file_options, parse_file_options
from tilemul._contract.files import report_notes
from tilemul._contract.options import Options
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import CacheInfo, Pruned
from tilemul._contract.wire.messages import FileBytes
from tilemul._display.plan import Plan
from tilemul._display.progress import progress_bars
from tilemul._sdk import arguments
from tilemul._sdk.matrix import Matrix
from tilemul._sdk.operands import FilePath, OperandLike, as_result
from tilemul._sdk.result_file import result_file

if TYPE_CHECKING:
    from tilemul_workers._catalogue import Entry
    from tilemul_workers._library import Library
    from tilemul_workers._operands.operand import Operand

_NEEDS_SERVER = ("submit", "job", "jobs", "cluster", "url", "create_collection", "collection", "collections")
_MOST_GPUS = 64
_instances: "weakref.WeakValueDictionary[str, Embedded]" = weakref.WeakValueDictionary()


def embedded(
    threads: int | None = None,
    cache_bytes: int | str | None = None,
    gpus: int = 0,
    gpu_cache_bytes: int | str | None = None,
) -> "Embedded":
    """Tilemul in this process, with a `Client`'s methods, errors and bits.

        with tilemul.embedded() as tm:
            w = tm.put(weights, name="weights")
            y = x @ w

    `threads` defaults to the usable cores. `cache_bytes`, such as `"2GiB"`, bounds the packed matrices, and
    defaults to 40% of memory. It starts no process, opens no port and keeps nothing on disk.

    With `gpus`, products that a GPU would finish sooner go to one, and give the same bits. `gpu_cache_bytes`
    bounds the packed matrices on each, and defaults to most of its free memory.
    """
    return Embedded(threads, cache_bytes, gpus, gpu_cache_bytes)


def matmul(a: OperandLike, b: OperandLike, **options: Any) -> Any:
    """`a @ b` in this process, with the options of `Client.matmul`. A `Matrix` is multiplied where it is.

    y = tilemul.matmul(x, weights, bias=b, clamp=(0, None))
    """
    for operand in (a, b, *options.values()):
        if isinstance(operand, Matrix):
            return operand._multiply(a, b, **options)
    return _shared().matmul(a, b, **options)


def topk(a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any) -> Any:
    """The k best values in each row of `a @ b`, and their columns, in this process.

    scores, ids = tilemul.topk(queries, corpus.T, 10)
    """
    return matmul(a, b, **arguments.top_k_options(k, largest, options))


@functools.cache
def _shared() -> "Embedded":
    return Embedded()


def _byte_count(name: str, size: int | str | None) -> int | None:
    try:
        return None if size is None else int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))
    except pydantic.ValidationError:
        raise InvalidRequestError(f"{name} must be a size such as 2GiB, not {repr(size)[:40]}") from None


def _find_instance(token: str) -> "Embedded":
    if token not in _instances:
        raise Error("an embedded matrix lives in its own process and those forked from it; use a server")
    return _instances[token]


class Embedded:
    """What `tilemul.embedded()` gives, safe across threads and `fork`. `Client` documents each method."""

    def __init__(
        self,
        threads: int | None = None,
        cache_bytes: int | str | None = None,
        gpus: int = 0,
        gpu_cache_bytes: int | str | None = None,
    ) -> None:
        if threads is not None and (
            type(threads) is bool or not isinstance(threads, int | np.integer) or threads < 1
        ):
            raise InvalidRequestError(f"threads must be a whole number from 1 up, not {repr(threads)[:40]}")
        if not isinstance(gpus, int | np.integer) or not 0 <= gpus <= _MOST_GPUS:
            raise InvalidRequestError(
                f"gpus must be a whole number from 0 to {_MOST_GPUS}, not {repr(gpus)[:40]}"
            )
        try:
            from tilemul_workers._library import Library
        except ModuleNotFoundError as error:
            raise Error(
                f"multiplying in this process needs {error.name}, which tilemul-client lacks; install "
                "tilemul in its place, or connect to a server with tilemul.Client(url)"
            ) from None
        self._open: Library | None = Library(
            threads and int(threads),
            _byte_count("cache_bytes", cache_bytes),
            int(gpus),
            _byte_count("gpu_cache_bytes", gpu_cache_bytes),
        )
        self._token = os.urandom(16).hex()
        _instances[self._token] = self

    @property
    def _library(self) -> "Library":
        if self._open is None:
            raise Error("this client is closed")
        return self._open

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
        """Store a copy of an array, a sparse matrix or a file. It is packed on first use."""
        library, dtype = self._library, None if dtype is None else supported_dtype(dtype).name
        file_options = parse_file_options(
            tensor=tensor, header=header, index_column=index_column, delimiter=delimiter, decimal=decimal
        )
        content, notes = arguments.to_store(x, name, dtype, file_options), []
        if isinstance(content, str):
            entry = library.catalogue.name(library.catalogue.find(content), name)
        else:
            operand = library.operand(content, file_options)
            entry, notes = library.put(convert(operand.data, dtype), name), list(operand.notes)
        library.tidy()
        report_notes(notes)
        return EmbeddedMatrix(self, entry, entry.describe(name).model_copy(update={"notes": notes}))

    def matrix(self, id_or_name: str) -> Matrix:
        entry = self._library.catalogue.find(arguments.reference(id_or_name))
        name = id_or_name if id_or_name in entry.names else min(entry.names, default=None)
        return EmbeddedMatrix(self, entry, entry.describe(name))

    def matrices(self) -> list[Matrix]:
        return [
            EmbeddedMatrix(self, entry, entry.describe(name))
            for name, entry in self._library.catalogue.listing()
        ]

    def delete(self, id_or_name: str) -> None:
        self._library.catalogue.delete(arguments.reference(id_or_name))
        self._library.tidy()

    def prune(self) -> Pruned:
        """There is nothing to remove: content whose name has moved goes with its last handle."""
        self._library.tidy()
        return Pruned(matrices=0, bytes=0)

    def matmul(
        self,
        a: OperandLike,
        b: OperandLike,
        *,
        out: FilePath | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Any:
        """Ctrl-C stops a long product, and so does `close` in another thread."""
        try:
            return self._matmul(a, b, out, progress, options)
        except (Error, RuntimeError):  # once it is closed, its threads take no more work
            if self._open is None:
                raise Error("this client is closed") from None
            raise

    def _matmul(
        self, a: OperandLike, b: OperandLike, out: FilePath | None, progress: bool, options: Mapping[str, Any]
    ) -> Any:
        library, request = self._library, self._request(a, b, options)
        name = request[2].store_as
        if out is None and not progress:
            arrays = library.multiply(*request)
        else:
            arguments.expect_one_destination(name, out)
            product = library.check(*request)
            with result_file(out, product.outputs) as file, progress_bars(progress) as meter:
                report = functools.partial(meter or (lambda *_: None), "multiply")
                arrays = library.multiply_reporting(product, file.mapped, lambda done: report(done, 1))
                if file.write(arrays):
                    return file.path
        if name is None:
            return as_result(arrays)
        entry = library.catalogue.put(arrays["result"], name)
        library.tidy()
        return EmbeddedMatrix(self, entry, entry.describe(name))

    def topk(
        self, a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any
    ) -> Any:
        return self.matmul(a, b, **arguments.top_k_options(k, largest, options))

    def explain(self, a: OperandLike, b: OperandLike, **options: Any) -> Plan:
        plan = self._library.scheduler.explain(self._library.check(*self._request(a, b, options)))
        return Plan.model_validate(dict(plan) | {"placement": "embedded"})

    def pack(
        self,
        x: OperandLike,
        tile: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
        pad: float = 0,
    ) -> Array:
        return self._move("pack", *arguments.to_pack(x, tile, transpose_inner, transpose_outer, pad))

    def unpack(
        self,
        x4: OperandLike,
        shape: Sequence[int],
        *,
        transpose_inner: bool = False,
        transpose_outer: bool = False,
    ) -> Array:
        return self._move("unpack", *arguments.to_unpack(x4, shape, transpose_inner, transpose_outer))

    def cache(self) -> CacheInfo:
        self._library.tidy()
        return self._library.scheduler.cache_info()

    def clear_cache(self) -> None:
        self._library.scheduler.clear_cache()

    def close(self) -> None:
        """End the threads, and free the matrices and the cache."""
        library, self._open = self._open, None
        if library is not None:
            library.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "<Embedded>" if self._open else "<Embedded, closed>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A forked child finds its own copy."""
        return _find_instance, (self._token,)

    def __getattr__(self, name: str) -> NoReturn:
        if name in _NEEDS_SERVER:
            raise _NeedsServerError(f"{name} needs a server; start one with tilemul.local()")
        raise AttributeError(f"'Embedded' object has no attribute {name!r}")

    def _request(
        self, a: OperandLike, b: OperandLike, given: Mapping[str, Any]
    ) -> "tuple[Operand, Operand, Options]":
        library = self._library
        first, second, options, file_options = arguments.to_multiply(a, b, given)
        try:
            left = library.operand(first, file_options)
            right = left if second is first else library.operand(second, file_options)
        except NotFoundError as error:
            raise arguments.path_explained(error, a, b) from None
        if file_options is not BY_CONTENT and not (
            isinstance(first, FileBytes) or isinstance(second, FileBytes)
        ):
            expect_no_file_options(file_options)
        if left.notes or right.notes:
            report_notes([*(f"a: {note}" for note in left.notes), *(f"b: {note}" for note in right.notes)])
        return left, right, options

    def _move(self, direction: str, content: Any, parameters: dict[str, Any]) -> Array:
        from tilemul_workers._library import MAX_RESULT_BYTES
        from tilemul_workers._product.tiled_layouts import Pack, Unpack, move, parse_tiling

        operand = self._library.operand(content, BY_CONTENT)
        report_notes(operand.notes)
        how = parse_tiling(Pack if direction == "pack" else Unpack, parameters)
        return move(convert(operand.data, None), how, MAX_RESULT_BYTES, np.empty)


class _NeedsServerError(InvalidRequestError, AttributeError):
    """`hasattr` gives False for what only a server can do, and a call says why."""


class EmbeddedMatrix(Matrix):
    """A matrix in an `Embedded`. It keeps its content there, even if the name moves."""

    def __init__(self, tm: Embedded, entry: "Entry", record: MatrixRecord, transposed: bool = False) -> None:
        self._tm, self._entry = tm, entry
        self._describe(record, transposed)

    def _multiply(self, a: OperandLike, b: OperandLike, **options: Any) -> Any:
        return self._tm.matmul(a, b, **options)

    def download(self, out: FilePath | None = None, *, progress: bool = False) -> Any:
        arguments.expect_as_stored(self._transposed, out)
        data = self._tm._library.catalogue.operand(self.id).data
        with result_file(out, {}) as file:
            if file.write({"matrix": data}):
                return file.path
        matrix = as_result({"matrix": data}).copy()
        return arguments.oriented(matrix, self._transposed)

    def delete(self) -> None:
        entry = self._tm._library.catalogue.find(self.id)
        self._tm.delete(self.name if self.name in entry.names and self.name else self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_matrix, (self._tm, self._record, self._transposed)


def _find_matrix(tm: Embedded, record: MatrixRecord, transposed: bool) -> EmbeddedMatrix:
    return EmbeddedMatrix(tm, tm._library.catalogue.find(record.id), record, transposed)
