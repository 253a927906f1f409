"""Storing, finding, fetching and deleting matrices."""

import contextlib
from typing import Any, NoReturn, Self

import numpy as np

from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import Array, supported_dtype
from tilemul._contract.errors import InvalidRequestError, NotFoundError
from tilemul._contract.file_options import BY_CONTENT, FileOptions
from tilemul._contract.files import FileBytes, report_notes
from tilemul._contract.kinds import AnyMatrix, in_type
from tilemul._contract.locations import is_location
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import Pruned
from tilemul._contract.wire import npy, query, tensors
from tilemul._contract.wire.messages import WireOperand
from tilemul._display.progress import progress_bars
from tilemul._http.channel import Channel, target
from tilemul._http.transport import Request
from tilemul._sdk import arguments
from tilemul._sdk.bodies import destination, file_of, post, result_of
from tilemul._sdk.operands import FilePath, OperandLike


class RemoteMatrices(Channel):
    """The part of `Remote` that calls `/v1/matrices`."""

    async def put(
        self, x: OperandLike, name: str | None, dtype: Any, options: FileOptions, progress: bool
    ) -> MatrixRecord:
        dtype = None if dtype is None else supported_dtype(dtype).name
        given, notes = await self.transport.compute(lambda: arguments.to_store(x, name, dtype, options))
        if is_location(given):
            path = target("matrices", location=given, name=name, dtype=dtype, **query.encode(options.given()))
            record = await self.fetch_json("POST", path, MatrixRecord)
            report_notes(record.notes)
            return record
        if not isinstance(given, FileBytes):
            options = BY_CONTENT
        record = await self._upload(given, name, dtype, options, progress)
        record.notes.extend(notes)
        report_notes(record.notes)
        return record

    async def _upload(
        self, given: WireOperand, name: str | None, dtype: str | None, options: FileOptions, progress: bool
    ) -> MatrixRecord:
        content, known_as = await self.transport.compute(lambda: _content(given, dtype, options))
        if known_as is not None:
            try:
                return await self.fetch_json("POST", target("matrices", id=known_as, name=name), MatrixRecord)
            except NotFoundError:
                if content is None:
                    raise
        assert content is not None
        path = target("matrices", name=name, dtype=dtype, **query.encode(options.given()))
        with progress_bars(progress) as meter:
            return (await self.fetch(post(path, file_of(content)), meter=meter)).parse(MatrixRecord)

    async def find_matrix(self, id_or_name: str) -> MatrixRecord:
        return await self.fetch_json("GET", target("matrices", arguments.reference(id_or_name)), MatrixRecord)

    async def find_matrices(self) -> list[MatrixRecord]:
        return await self.fetch_list("matrices", MatrixRecord)

    async def delete_matrix(self, id_or_name: str) -> None:
        await self.delete(target("matrices", arguments.reference(id_or_name)))

    async def prune(self) -> Pruned:
        return await self.fetch_json("POST", "/v1/prune", Pruned)

    async def download(
        self, record: MatrixRecord, transposed: bool, out: FilePath | None, progress: bool
    ) -> Any:
        arguments.expect_as_stored(record, transposed, out)
        with destination(out) as to, progress_bars(progress) as meter:
            request = Request("GET", target("matrices", record.id, "data"), {"Accept": to.accept})
            matrix = result_of(await self.fetch(request, sink=to.sink, meter=meter), to)
        return arguments.oriented(matrix, transposed)

    async def take_rows(self, id: str, rows: Array, transposed: bool) -> Any:
        path = target("matrices", id, "rows", transpose="true" if transposed else None)
        return result_of(await self.fetch(post(path, file_of(rows))))

    async def take_diagonal(self, id: str, offset: int) -> Array:
        request = Request("GET", target("matrices", id, "diagonal", offset=offset))
        return np.asarray(result_of(await self.fetch(request)))

    def pickled_home(self) -> Self:
        """What a pickle holds for the backend of a prepared product."""
        return self

    def pickled_matrix(self, record: MatrixRecord) -> tuple[Self, MatrixRecord]:
        """What a pickle holds for a matrix. It loads as a backend and a record."""
        return self, record


def _content(
    content: WireOperand, dtype: str | None, options: FileOptions
) -> tuple[AnyMatrix | FileBytes | None, str | None]:
    """What to upload, if anything can be, and the id that it will have, if that can be told here."""
    if isinstance(content, FileBytes):
        return content, _id_of_file(content, dtype, options.tensor)
    if isinstance(content, str):
        return None, content
    matrix = in_type(content, dtype, what="x")
    return matrix, content_id(matrix)


def _id_of_file(file: FileBytes, dtype: str | None, tensor: str | None) -> str | None:
    """The id of a binary file that can be hashed where it lies. The server reads the rest, and judges all."""

    def refuse_to_copy(*_: object) -> NoReturn:
        raise InvalidRequestError("not in place")

    buffer = file.data.data
    with contextlib.suppress(ValueError):
        if tensors.recognises(buffer):
            contents = tensors.decode(buffer)
            [name] = contents.names if tensor is None else [tensor]
            matrix = contents.matrix(name, refuse_to_copy)
        elif tensor is None:
            matrix = npy.decode(buffer, refuse_to_copy)
        else:
            return None
        return content_id(in_type(matrix, dtype, allocate=refuse_to_copy))
    return None
