"""Tilemul without a server: `embedded`, and `matmul` and `topk` as functions."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic

from tilemul._contract.errors import Error, InvalidRequestError
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.records import MatrixRecord
from tilemul._sdk import arguments
from tilemul._sdk.backend import Backend
from tilemul._sdk.client import Client
from tilemul._sdk.matrix import Matrix
from tilemul._sdk.operands import FilePath, OperandLike, Out
from tilemul._sdk.signatures import with_options

if TYPE_CHECKING:
    from tilemul._sdk.in_process import InProcess
    from tilemul_workers import EmbeddedLibrary

_MOST_GPUS = 64
_LEAST_MEMORY_BYTES = 1 << 20


@in_default_mode
def embedded(
    threads: int | None = None,
    cache_bytes: int | str | None = None,
    gpus: int = 0,
    gpu_cache_bytes: int | str | None = None,
    *,
    data_dir: FilePath | None = None,
    memory_bytes: int | str | None = None,
) -> "Embedded":
    """Run Tilemul in this process, with a `Client`'s methods, errors and bits.

        with tilemul.embedded() as tm:
            w = tm.put(weights, name="weights")
            y = x @ w

    `threads` defaults to the usable cores. `cache_bytes`, such as `"2GiB"`, bounds the packed matrices, and
    defaults to 40% of memory. It starts no process and opens no port. `memory_bytes` bounds the memory of
    work in flight, beside the cache and the results, and defaults to 1 GiB.

    Matrices and collections live in memory, or with `data_dir` in that folder. It has a server's format and
    crash safety, and one process may have it open at a time.

    With `gpus`, products that a GPU would finish sooner go to one, and give the same bits. `gpu_cache_bytes`
    bounds the packed matrices on each, and defaults to most of its free memory.
    """
    if threads is not None and (
        type(threads) is bool or not isinstance(threads, int | np.integer) or threads < 1
    ):
        raise InvalidRequestError(f"threads must be a whole number from 1 up, not {repr(threads)[:40]}")
    if not isinstance(gpus, int | np.integer) or not 0 <= gpus <= _MOST_GPUS:
        raise InvalidRequestError(
            f"gpus must be a whole number from 0 to {_MOST_GPUS}, not {repr(gpus)[:40]}"
        )
    try:
        from tilemul._sdk.in_process import InProcess
    except ModuleNotFoundError as error:
        raise Error(
            f"multiplying in this process needs {error.name}, which tilemul-client lacks; install "
            "tilemul-library in its place, or connect to a server with tilemul.Client(url)"
        ) from None
    budget = _byte_count("memory_bytes", memory_bytes)
    if budget is not None and budget < _LEAST_MEMORY_BYTES:
        raise InvalidRequestError(f"memory_bytes must be at least 1MiB, not {repr(memory_bytes)[:40]}")
    backend = InProcess(
        threads and int(threads),
        _byte_count("cache_bytes", cache_bytes),
        int(gpus),
        _byte_count("gpu_cache_bytes", gpu_cache_bytes),
        None if data_dir is None else _folder(data_dir),
        budget,
    )
    return Embedded(backend)


@with_options
def matmul(
    a: OperandLike, b: OperandLike, *, out: Out | None = None, progress: bool = False, **options: Any
) -> Any:
    """Compute `a @ b` in this process, as `Client.matmul` does. A `Matrix` is multiplied where it is.

    y = tilemul.matmul(x, weights, bias=b, clamp=(0, None))
    """
    backend: Backend
    for operand in (a, b, *options.values()):
        if isinstance(operand, Matrix):
            backend = operand._backend
            break
    else:
        backend = _shared()._backend
    result = backend.multiply(a, b, options, out, progress)
    return Matrix(backend, result) if type(result) is MatrixRecord else result


@with_options
def topk(a: OperandLike, b: OperandLike, k: int, *, largest: bool | None = None, **options: Any) -> Any:
    """Find the k best values in each row of `a @ b`, and their columns, in this process.

    scores, ids = tilemul.topk(queries, corpus.T, 10)
    """
    return matmul(a, b, **arguments.top_k_options(k, largest, options))


@functools.cache
def _shared() -> "Embedded":
    return embedded()


def _byte_count(name: str, size: int | str | None) -> int | None:
    try:
        return None if size is None else int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))
    except pydantic.ValidationError:
        raise InvalidRequestError(f"{name} must be a size such as 2GiB, not {repr(size)[:40]}") from None


def _folder(data_dir: FilePath) -> Path:
    """The folder's absolute path, so that a later `chdir` does not move it."""
    path = os.fspath(data_dir) if isinstance(data_dir, os.PathLike) else data_dir
    if not isinstance(path, str) or not path or "://" in path:
        raise InvalidRequestError(f"data_dir must be the path of a local folder, not {repr(data_dir)[:60]}")
    return Path(os.path.expanduser(path)).absolute()


class Embedded(Client):
    """A `Client` whose backend is the library in this process. `tilemul.embedded()` makes one."""

    def __init__(self, backend: "InProcess") -> None:
        self._backend: InProcess = backend

    @property
    def _library(self) -> "EmbeddedLibrary":
        return self._backend.library

    def __repr__(self) -> str:
        return "<Embedded>" if self._backend.open_library else "<Embedded, closed>"
