"""Reads rows out of a collection: by id, a page at a time, or into a stored matrix. All of it blocks."""

from collections.abc import Sequence
from typing import NamedTuple

from tilemul._contract.collections import Id, check_has_vectors
from tilemul._contract.dtypes import Array
from tilemul._contract.records import MatrixRecord
from tilemul_workers._collections.collection import StoredCollection
from tilemul_workers._collections.filters import Filter
from tilemul_workers._collections.listings import Cursor
from tilemul_workers._collections.sealing import drafted_vectors
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._operands.mapping import release_pages
from tilemul_workers._store.matrices import Matrices

_PAGE_BYTES, _PAGE_LABEL_BYTES = 32 << 20, 8 << 20  # parsed metadata takes several times its size


class StoredRows(NamedTuple):
    """Some rows, with their metadata as JSON text, and where the next page starts."""

    ids: list[Id]
    vectors: Array
    metadata: list[bytes]
    next: str | None


def _rows(collection: StoredCollection, snapshot: Snapshot, positions: Array, next: str | None) -> StoredRows:
    listed, vectors = positions.tolist(), snapshot.vectors(positions, collection.settings)
    return StoredRows(snapshot.ids(listed), vectors, snapshot.metadata(listed), next)


def read_rows(collection: StoredCollection, ids: Sequence[Id]) -> StoredRows:
    with collection.reading() as snapshot:
        positions = snapshot.find(ids)
        return _rows(collection, snapshot, positions[positions >= 0], None)


def read_page(collection: StoredCollection, where: Filter, after: str | None, limit: int) -> StoredRows:
    """The next of the rows that matched at the first page, in the order of their last write by then."""
    cursor = None if after is None else Cursor.parse(after)
    with collection.reading() as snapshot:
        for segment, *_ in snapshot.parts:
            share = min(_PAGE_BYTES / segment.nbytes, _PAGE_LABEL_BYTES / segment.labels.nbytes)
            limit = max(1, min(limit, int(share * segment.rows)))
        positions, rest = collection.listings.page(snapshot, where, cursor, limit)
        rows = _rows(collection, snapshot, positions, None if rest is None else str(rest))
        for number, *_ in snapshot.by_part(positions):
            release_pages(snapshot.parts[number].segment.labels.metadata.text)
        return rows


def to_matrix(
    collection: StoredCollection, matrices: Matrices, name: str | None, where: Filter
) -> tuple[MatrixRecord, list[Id]]:
    check_has_vectors(collection.settings.dim, "it makes no matrix")
    with collection.reading() as snapshot:
        ids = snapshot.ids((positions := snapshot.matching(where)).tolist())
    if not ids:
        return matrices.put(_rows(collection, snapshot, positions, None).vectors, name), []
    with drafted_vectors(matrices.contents, snapshot, positions) as (vectors, draft):
        return matrices.put(vectors, name, draft), ids
