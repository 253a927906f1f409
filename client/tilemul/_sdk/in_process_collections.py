"""Creating, changing and searching the collections of an embedded client."""

import functools
from collections.abc import Mapping
from typing import Any

from tilemul._contract.collections import CollectionRecord, Id, check_dtype, checked_row_vectors
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import Error
from tilemul._contract.hits import Hits
from tilemul._contract.records import MatrixRecord
from tilemul._contract.wire import collection_decoding as decoding, collection_encoding as encoding
from tilemul._contract.wire.collection_replies import Rows, hits_of
from tilemul._contract.wire.collection_requests import Edit
from tilemul._sdk.in_process_library import CLOSED, NO_LIMIT, LibraryAccess, reentrant
from tilemul._sdk.operands import Where
from tilemul_workers import (
    Query,
    StoredRows,
    parse_filter,
    parse_filter_to_delete,
    parse_filter_to_update,
    parsed,
    read_page,
    read_rows,
    to_matrix,
)


def _body(members: Mapping[str, Any], **arrays: Array | None) -> bytes:
    """A collection's request as a server receives it, so that the server's checks apply here too."""
    return b"".join(encoding.encode(members, **arrays))


def _rows(stored: StoredRows) -> Rows:
    return Rows(stored.ids, stored.vectors, parsed(stored.metadata))


@reentrant
class InProcessCollections(LibraryAccess):
    """The part of `InProcess` that uses the library's collections."""

    async def create_collection(
        self, name: str, settings: Mapping[str, Any]
    ) -> tuple[CollectionRecord, bool]:
        checked, may_change = decoding.decode_settings(_body(settings))
        collection, is_new = self.library.write(
            lambda: self.library.collections.create(name, checked, may_change=may_change)
        )
        return collection.describe(), is_new

    async def find_collection(self, name: str) -> CollectionRecord:
        return self.library.collections[name].describe()

    async def find_collections(self) -> list[CollectionRecord]:
        return self.library.collections.page(NO_LIMIT, None)[0]

    async def drop_collection(self, name: str) -> None:
        self.library.write(lambda: self.library.collections.drop(name))

    async def upsert(self, name: str, ids: list[Id], vectors: Array, texts: list[bytes] | None) -> None:
        collection = self.library.collections[name]
        # The handle may be that of an earlier collection with this name, and other settings.
        checked_row_vectors(vectors, len(ids), collection.settings.dim, collection.settings.dtype)
        check_dtype(vectors.dtype.name, collection.settings.dtype)
        self.library.write(lambda: collection.upsert(ids, vectors, texts or [b"{}"] * len(ids)))

    async def delete_rows(self, name: str, ids: list[Id] | None, where: Where) -> int:
        body, collection = _body({"ids": ids, "where": where}), self.library.collections[name]
        ids, where = decoding.decode_delete(body)
        return self.library.write(functools.partial(collection.delete, ids, parse_filter_to_delete(where)))

    async def update_rows(self, name: str, ids: list[Id] | None, where: Where, edit: Edit) -> int:
        body, collection = bytes(encoding.encode_update(ids, where, edit)), self.library.collections[name]
        ids, where, edit = decoding.decode_update(body)
        return self.library.write(
            functools.partial(collection.update, ids, parse_filter_to_update(where), edit)
        )

    async def get_rows(self, name: str, ids: list[Id]) -> Rows:
        return _rows(read_rows(self.library.collections[name], ids))

    async def count_rows(self, name: str, where: Where) -> int:
        body, collection = _body({"where": where}), self.library.collections[name]
        return collection.count(parse_filter(decoding.decode_count(body)))

    async def page(self, name: str, where: Where, after: str | None, limit: int) -> tuple[Rows, str | None]:
        where, after, limit = decoding.decode_rows(_body({"where": where, "after": after, "limit": limit}))
        stored = read_page(self.library.collections[name], parse_filter(where), after, limit)
        return _rows(stored), stored.next

    async def search(self, name: str, queries: Array | None, members: Mapping[str, Any]) -> Hits | list[Hits]:
        body, collection = _body(members, queries=queries), self.library.collections[name]
        search = decoding.decode_search(body, collection.settings)
        try:
            found = self.library.search(name, Query(search, parse_filter(search.where)))
        except Error:
            if self.open_library is None:
                raise Error(CLOSED) from None
            raise
        metadata = None if found.metadata is None else parsed(found.metadata)
        return hits_of(
            found.ids, found.scores, metadata, None if search.single else found.counts, found.vectors
        )

    async def to_matrix(
        self, name: str, matrix_name: str | None, where: Where
    ) -> tuple[MatrixRecord, list[Id]]:
        matrix_name, where = decoding.decode_matrix(_body({"name": matrix_name, "where": where}))
        collection, matrices = self.library.collections[name], self.library.matrices
        return self.library.store(lambda: to_matrix(collection, matrices, matrix_name, parse_filter(where)))
