"""The library put together: a store, its collections and a scheduler, over any backend."""

import dataclasses
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.options import ARRAY_OPTIONS, Options, stored_references, with_values
from tilemul._contract.records import MatrixRecord
from tilemul._contract.wire.messages import FileBytes, WireOperand
from tilemul_workers._collections.catalogue import Collections
from tilemul_workers._collections.context import Context
from tilemul_workers._operands.operand import Operand
from tilemul_workers._ops.outputs import Arrays, Result
from tilemul_workers._product.product import Product
from tilemul_workers._product.validate import validate
from tilemul_workers._running.backend import Backend
from tilemul_workers._running.keys import merge_key, replay_key
from tilemul_workers._running.run import POLL_SECONDS
from tilemul_workers._running.scheduler import Scheduler
from tilemul_workers._store.content_files import FileContents
from tilemul_workers._store.contents import Contents
from tilemul_workers._store.database import Database
from tilemul_workers._store.folder import Folder
from tilemul_workers._store.matrices import Matrices
from tilemul_workers._store.matrices_in_memory import MatricesInMemory
from tilemul_workers._store.space import Space

_MOST_SIGNATURES = 256


def _plain_bools(values: Array) -> Array:
    """NumPy takes any non-zero byte for True, but a kernel would multiply by the byte."""
    plain: Array = values.view(np.uint8) != 0 if values.dtype.kind == "b" else values
    return plain


def _is_plain(operand: Operand) -> bool:
    return operand.stored_id is not None or (type(operand.data) is np.ndarray and operand.typed)


def _form(operand: Operand) -> Hashable:
    return operand.stored_id or (operand.data.shape, operand.data.dtype)


class Library:
    """Stored matrices, collections, and the scheduler that multiplies them. A server has one too."""

    def __init__(
        self,
        backend: Backend,
        threads: int,
        folder: Folder | None,
        max_result_bytes: int,
        deadline_seconds: float | None = None,
    ) -> None:
        """Without a folder, everything lives in memory. The caller closes the backend and the folder."""
        self.scheduler, self.max_result_bytes = Scheduler(backend, threads), max_result_bytes
        self._replay_keys: dict[Hashable, tuple[Hashable | None, Options]] = {}
        self.matrices: Matrices
        if folder is None:
            self.database, contents = Database(None), Contents(Space(), self.scheduler.forget)
            self.matrices = MatricesInMemory(self.database, contents)
        else:
            contents = FileContents(folder.matrices, folder.disk, self.scheduler.forget)
            self.database, self.matrices = folder.database, Matrices(folder.database, contents)
            folder.disk.prunable_bytes = self.matrices.prunable_bytes
        limits = max_result_bytes, deadline_seconds
        self.collections = Collections(
            Context(self.database, contents.space, contents, self.scheduler, *limits)
        )

    def close(self) -> None:
        self.collections.close()
        self.matrices.contents.space.settle()  # a removal tells the scheduler, so it comes before that closes
        self.scheduler.close()
        self.scheduler.clear_cache()
        self.matrices.close()
        self.database.close()

    def operand(self, given: WireOperand, file_options: FileOptions) -> Operand:
        """Looks up a name or id, or reads a file."""
        if isinstance(given, str):
            return self.matrices.operand(given)
        if isinstance(given, FileBytes):
            from tilemul_workers._files import read_matrix  # few products need the readers

            return read_matrix(given.data.data, file_options)
        if isinstance(given, Csr):
            return Operand(dataclasses.replace(given, data=_plain_bools(given.data)))
        return Operand(_plain_bools(given))

    def put(self, data: Array | Csr, name: str | None) -> MatrixRecord:
        """Stores a copy."""
        owned = self.matrices.contents.owned
        if isinstance(data, Csr):
            values, indices, indptr = map(owned, (_plain_bools(data.data), data.indices, data.indptr))
            return self.matrices.put(Csr(values, indices, indptr, data.shape), name)
        return self.matrices.put(owned(_plain_bools(data)), name)

    def check(self, a: Operand, b: Operand, options: Options) -> Product:
        if options.placement == "workers":
            raise InvalidRequestError('placement="workers" needs a server; start one with tilemul.local()')
        if not (a.typed and b.typed) or options.a_dtype or options.b_dtype:
            from tilemul_workers._files import typed_operands

            typed = typed_operands(a, b, options.a_dtype, options.b_dtype)
            a, b = Operand(typed[0], a.stored_id), Operand(typed[1], b.stored_id)
        if references := stored_references(options):
            options = with_values(
                options, {name: self.matrices.operand(ref).data for name, ref in references.items()}
            )
        return validate(a, b, options, self.max_result_bytes)

    def multiply(self, a: Operand, b: Operand, options: Options) -> Result:
        """A request that comes again with only new inline values is replayed without a second check."""
        if not (_is_plain(a) and _is_plain(b) and options.model_fields_set.isdisjoint(ARRAY_OPTIONS)):
            return self.scheduler.multiply(self.check(a, b, options))
        signature = id(options), _form(a), _form(b)
        if known := self._replay_keys.get(signature):
            if arrays := self.scheduler.replay(known[0], {"a": a.data, "b": b.data}):
                return arrays
            return self.scheduler.multiply(self.check(a, b, options))
        product = self.check(a, b, options)
        if len(self._replay_keys) >= _MOST_SIGNATURES:
            self._replay_keys.clear()
        key = None if product.mask else replay_key(product, merge_key(product))
        self._replay_keys[signature] = key, options  # which keeps its id
        return self.scheduler.multiply(product)

    def multiply_reporting(
        self, product: Product, out: Arrays | None, report: Callable[[float], Any]
    ) -> Result:
        """As `Scheduler.multiply`, and tells how far it has come, from 0 to 1."""
        run = self.scheduler.submit(product, out)
        with run.cancelled_on_error():
            while not wait([run.future], POLL_SECONDS).done:
                report(run.progress)
            report(run.progress)
        return run.future.result()
