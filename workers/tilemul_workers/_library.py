"""The library put together: a store, its collections and a scheduler, over any backend."""

import copy
import dataclasses
import sys
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
from numpy import ndarray  # `np.ndarray` is slow to look up, for a small product

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.files import FileBytes
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.options import parse_options
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import Buffer, has_stray_bits
from tilemul._contract.records import MatrixRecord
from tilemul._contract.wire.messages import WireOperand
from tilemul_workers._collections.catalogue import Collections
from tilemul_workers._collections.context import Context
from tilemul_workers._operands.mapping import checked_after
from tilemul_workers._operands.operand import Operand
from tilemul_workers._product.product import Product
from tilemul_workers._product.validate import Values, checked_product, checked_values
from tilemul_workers._running.backend import Backend
from tilemul_workers._running.scheduler import Scheduler
from tilemul_workers._store.content_files import FileContents
from tilemul_workers._store.contents import Contents
from tilemul_workers._store.database import Database
from tilemul_workers._store.folder import Folder
from tilemul_workers._store.matrices import Matrices
from tilemul_workers._store.matrices_in_memory import MatricesInMemory
from tilemul_workers._store.space import Space


def _plain_bools(values: Array) -> Array:
    """The values, with each True as the byte 1."""
    plain: Array = values.view(np.uint8) != 0 if has_stray_bits(values) else values
    return plain


def _typed(a: Operand, b: Operand, given: Mapping[str, Any]) -> tuple[Operand, Operand]:
    from tilemul_workers._files.conversion import typed_operands  # few products need the readers

    types = parse_options({name: given.get(name) for name in ("a_dtype", "b_dtype")})
    return typed_operands(a, b, types.a_dtype, types.b_dtype)


class Library:
    """Stored matrices, collections, and the scheduler that multiplies them. A server has one too."""

    def __init__(
        self,
        backend: Backend,
        threads: int,
        folder: Folder | None,
        max_result_bytes: int,
        deadline_seconds: float | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        """Without a folder, everything lives in memory. The caller closes the backend and the folder."""
        self.scheduler, self.max_result_bytes = (
            Scheduler(backend, threads, None, memory_bytes),
            max_result_bytes,
        )
        self._root = folder.root if folder else None
        self.matrices: Matrices
        if folder is None:
            self.database, contents = Database(None), Contents(Space(), self.scheduler.forget)
            self.matrices = MatricesInMemory(self.database, contents)
        else:
            contents = FileContents(folder.disk, self.scheduler.forget)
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

    def backup(self) -> Generator[Buffer, None, None]:
        """Yields an archive of all that is stored, while writes go on. It blocks."""
        from tilemul_workers._store.backup import backup  # few programs need tar

        return backup(self.database, self.matrices.contents, self._root)

    def operand(self, given: WireOperand, file_options: FileOptions) -> Operand:
        """Looks up a name or id, or reads a file."""
        if isinstance(given, ndarray):
            return Operand(given if given.itemsize > 1 else _plain_bools(given))
        if isinstance(given, str):
            return self.matrices.operand(given)
        if isinstance(given, FileBytes):
            from tilemul_workers._files.detect import read_matrix  # few products need the readers

            return read_matrix(given.data.data, file_options)
        if isinstance(given, Quantized):
            return Operand(given)
        return Operand(dataclasses.replace(given, data=_plain_bools(given.data)))

    def put(self, data: AnyMatrix, name: str | None) -> MatrixRecord:
        """Stores a copy."""
        owned = self.matrices.contents.owned
        if isinstance(data, Quantized):
            return self.matrices.put(data._with_each(owned), name)
        if isinstance(data, Csr):
            values, indices, indptr = map(owned, (_plain_bools(data.data), data.indices, data.indptr))
            return self.matrices.put(Csr(values, indices, indptr, data.shape), name)
        return self.matrices.put(owned(_plain_bools(data)), name)

    def _option(self, ref: str) -> Operand:
        """A stored matrix as an option's value. That may be kept for many products, so it leaves its file."""
        stored = self.matrices.operand(ref)
        if not stored.mappings:
            return stored
        with checked_after(stored.mappings):
            return Operand(copy.deepcopy(stored.data))

    def check(
        self,
        a: Operand,
        b: Operand,
        given: Mapping[str, Any],
        checked: dict[Any, Values] | None = None,
        has_room: bool = False,
    ) -> Product:
        """The checked product. A caller whose `b` and options are fixed may keep `checked` between calls.

        If the caller `has_room` for a dense result, its size has no limit.
        """
        if not (a.typed and b.typed) or "a_dtype" in given or "b_dtype" in given:
            a, b = _typed(a, b, given)
        if checked is None or (values := checked.get(kind := (type(a.data), a.data.dtype))) is None:
            values = checked_values(a, b, given, self._option)
            if values.signature.options.placement == "workers":
                raise InvalidRequestError(
                    'placement="workers" needs a server; start one with tilemul.local()'
                )
            if checked is not None:
                checked[kind] = values
        if has_room and not (values.signature.selects or values.signature.sparse_sides == 2):
            return checked_product(a, b, values, sys.maxsize)
        return checked_product(a, b, values, self.max_result_bytes)
