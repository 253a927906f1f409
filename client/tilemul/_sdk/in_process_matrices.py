"""Storing, finding, reading and deleting the matrices of an embedded client."""

import functools
from typing import Any

from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.file_options import FileOptions
from tilemul._contract.files import report_notes
from tilemul._contract.kinds import AnyMatrix, in_type
from tilemul._contract.locations import is_location
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import Pruned
from tilemul._sdk import arguments
from tilemul._sdk.in_process_library import NO_LIMIT, LibraryAccess, new_storage, reentrant
from tilemul._sdk.operands import FilePath, OperandLike, as_result
from tilemul._sdk.result_file import result_file
from tilemul_workers import checked_after, take_diagonal, take_rows


@reentrant
class InProcessMatrices(LibraryAccess):
    """The part of `InProcess` that uses the library's matrices."""

    async def put(
        self, x: OperandLike, name: str | None, dtype: Any, options: FileOptions, progress: bool
    ) -> MatrixRecord:
        library, dtype = self.library, None if dtype is None else supported_dtype(dtype).name
        content, notes = arguments.to_store(x, name, dtype, options)
        if is_location(content):
            operand = new_storage().loaded(new_storage().operand(content, "x", options))
        elif isinstance(content, str):
            return library.store(functools.partial(library.matrices.put_known, content, name))
        else:
            operand = library.operand(content, options)
        record = library.store(functools.partial(library.put, in_type(operand.data, dtype), name))
        record.notes.extend([*notes, *operand.notes])
        report_notes(record.notes)
        return record

    async def values_of(self, id: str) -> AnyMatrix:
        return self.library.matrices.operand(id).data

    async def adopt(self, record: MatrixRecord, values: AnyMatrix | None) -> MatrixRecord:
        """Returns a pickle's record, once its content is here. Without `values`, it must be here already."""
        library = self.library
        library.tidy()
        if values is None:
            own = library.matrices.describe(record.id)
        else:
            own = library.store(functools.partial(library.put, values, None))
        library.matrices.keep_for(record := record.model_copy(update={"created": own.created}))
        return record

    async def find_matrix(self, id_or_name: str) -> MatrixRecord:
        if ":" in arguments.reference(id_or_name):
            self.library.tidy()
        return self.library.matrices.describe(id_or_name)

    async def find_matrices(self) -> list[MatrixRecord]:
        self.library.tidy()
        return self.library.matrices.page(NO_LIMIT, None)[0]

    async def delete_matrix(self, id_or_name: str) -> None:
        self.library.write(functools.partial(self.library.matrices.delete, arguments.reference(id_or_name)))

    async def prune(self) -> Pruned:
        self.library.tidy()
        return self.library.write(self.library.matrices.prune)

    async def download(
        self, record: MatrixRecord, transposed: bool, out: FilePath | None, progress: bool
    ) -> Any:
        arguments.expect_as_stored(record, transposed, out)
        stored = self.library.matrices.operand(record.id)
        with result_file(out, {}) as file, checked_after(stored.mappings):
            if file.write({"matrix": stored.data}):
                return file.path
            return arguments.oriented(as_result({"matrix": stored.data}).copy(), transposed)

    async def take_rows(self, id: str, rows: Array, transposed: bool) -> Any:
        stored, max_bytes = self.library.matrices.operand(id), self.library.max_result_bytes
        with checked_after(stored.mappings):
            return as_result(
                {"result": take_rows(stored.data, rows, transposed=transposed, max_bytes=max_bytes)}
            )

    async def take_diagonal(self, id: str, offset: int) -> Array:
        stored = self.library.matrices.operand(id)
        with checked_after(stored.mappings):
            return take_diagonal(stored.data, offset)
