"""Collections on a real data folder and the local backend, with no server; and a plain model of one."""

import contextlib

import numpy as np

from tilemul._contract.collections import CollectionSettings, metadata_texts
from tilemul._contract.wire.collection_requests import Edit, Search
from tilemul_workers._collections import reading
from tilemul_workers._collections.filters import EVERY_ROW, parse_filter
from tilemul_workers._collections.finding import Query
from tilemul_workers._collections.labels import parsed
from tilemul_workers._library import Library
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._store.folder import open_folder


@contextlib.contextmanager
def opened(root, quota_bytes=None):
    """Nothing runs in the background until `upkeep.start()`."""
    with open_folder(root, quota_bytes) as folder:
        library = Library(LocalBackend(2, 1 << 30, 1 << 30), 2, folder, 1 << 30)
        with contextlib.closing(library):
            yield library.collections


def create(collections, dim=32, **settings):
    return collections.create("docs", CollectionSettings(dim=dim, **settings))[0]


def upsert(collection, ids, vectors, metadata=None):
    collection.upsert(list(ids), vectors, metadata_texts(metadata or [{}] * len(ids)))


def delete(collection, ids=None, where=None):
    return collection.delete(None if ids is None else list(ids), parse_filter(where))


def update(collection, ids=None, values=None, unset=None, where=None):
    edit = Edit.checked(values, unset)
    return collection.update(None if ids is None else list(ids), parse_filter(where), edit)


def query(vectors, k=10, where=None, threshold=None, exclude=None, **others):
    return Query(Search(vectors, False, k, where, threshold, exclude, True, **others), parse_filter(where))


def search(collection, *arguments, **options):
    return collection.searches.search(query(*arguments, **options))


def everything(collection):
    """Each row as (id, its vector's bytes, metadata), in order."""
    page = reading.read_page(collection, EVERY_ROW, None, 100_000)
    return list(zip(page.ids, map(np.ndarray.tobytes, page.vectors), parsed(page.metadata), strict=True))


def tidy(collection):
    """All that upkeep would do about its segments."""
    while collection.merger.merge():
        pass
    collection.context.reap()
    collection.context.disk.settle()


class Model(dict):
    """Each id's vector and metadata, in the order in which they were last written."""

    def upsert(self, ids, vectors, metadata=None):
        self.delete(ids)
        super().update(zip(ids, zip(vectors, metadata or [{}] * len(ids), strict=True), strict=True))

    def delete(self, ids):
        return sum(self.pop(id, None) is not None for id in ids)

    def update(self, ids, values=None, unset=None):
        for id in (found := [id for id in dict.fromkeys(ids) if id in self]):
            kept = {name: value for name, value in self[id][1].items() if name not in (unset or ())}
            self[id] = self[id][0], kept | (values or {})
        return len(found)

    def everything(self):
        return [(id, vector.tobytes(), metadata) for id, (vector, metadata) in self.items()]

    def best(self, topk, query, ids, k, **options):
        """The ids and the scores' bytes that `topk` gives over these rows."""
        if not ids:
            return [], b""
        scores, rows = topk(query, np.array([self[id][0] for id in ids]), k, transpose_b=True, **options)
        return [ids[row] for row in rows[rows >= 0]], scores[rows >= 0].tobytes()

    def ranking(self, topk, query, ids, **options):
        """Each of these ids that passes, with its score, best first."""
        if not ids:
            return []
        scores, rows = topk(
            query, np.array([self[id][0] for id in ids]), len(ids), transpose_b=True, **options
        )
        return [
            (ids[row], score) for row, score in zip(rows.tolist(), scores.tolist(), strict=True) if row >= 0
        ]
