"""Other vector stores, in this process and with their telemetry off, behind one interface.

Each takes unit vectors, each row's bucket, and a folder. It gives a function from a query and a bound to the
positions of the ten best rows whose bucket is below the bound. A bound of None means no filter. Each uses the
quickest of its metrics that rank unit vectors as cosine does.
"""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.hardware import THREADS

Search = Callable[[np.ndarray, int | None], list[int]]
K = 10


def faiss_bitmap(vectors: np.ndarray, buckets: np.ndarray, folder: Path) -> Search:
    import faiss

    faiss.omp_set_num_threads(THREADS)
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    bitmaps = {bound: np.packbits(buckets < bound, bitorder="little") for bound in range(101)}
    ready = {
        bound: faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits)) for bound, bits in bitmaps.items()
    }
    return lambda query, bound, alive=bitmaps: index.search(query[None], K, params=ready[bound])[1][
        0
    ].tolist()


def lance(vectors: np.ndarray, buckets: np.ndarray, folder: Path) -> Search:
    import lancedb
    import pyarrow as pa

    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    rows = pa.table({"id": np.arange(len(vectors)), "bucket": buckets, "vector": column})
    table = lancedb.connect(folder / "lance").create_table("rows", rows)
    with warnings.catch_warnings(action="ignore"):
        table.create_scalar_index("bucket", index_type="BITMAP")

    def search(query: np.ndarray, bound: int | None) -> list[int]:
        asked = table.search(query).distance_type("dot").select(["id", "_distance"]).limit(K)
        asked = asked if bound is None else asked.where(f"bucket < {bound}", prefilter=True)
        return asked.to_arrow()["id"].to_pylist()

    return search


def sqlite_vec(vectors: np.ndarray, buckets: np.ndarray, folder: Path) -> Search:
    import apsw  # not every Python's sqlite3 loads extensions
    import sqlite_vec

    database = apsw.Connection(":memory:")
    database.enable_load_extension(True)
    sqlite_vec.load(database)
    database.execute(
        f"CREATE VIRTUAL TABLE rows USING vec0(vector float[{vectors.shape[1]}], bucket integer)"
    )
    with database:
        rows = zip(range(len(vectors)), map(bytes, vectors), buckets.tolist(), strict=True)
        database.executemany("INSERT INTO rows(rowid, vector, bucket) VALUES (?, ?, ?)", rows)

    def search(query: np.ndarray, bound: int | None) -> list[int]:
        narrowed = "" if bound is None else f" AND bucket < {bound}"
        found = database.execute(
            f"SELECT rowid FROM rows WHERE vector MATCH ? AND k = {K}{narrowed}", [bytes(query)]
        )
        return [row for (row,) in found]

    return search


def qdrant_local(vectors: np.ndarray, buckets: np.ndarray, folder: Path) -> Search:
    from qdrant_client import QdrantClient, models

    client = QdrantClient(":memory:")
    client.create_collection("rows", models.VectorParams(size=vectors.shape[1], distance=models.Distance.DOT))
    with warnings.catch_warnings(action="ignore"):  # it advises a server for so many rows
        payloads = [{"bucket": bucket} for bucket in buckets.tolist()]
        client.upload_collection("rows", vectors, payloads, range(len(vectors)))

    def search(query: np.ndarray, bound: int | None) -> list[int]:
        below = models.Filter(must=[models.FieldCondition(key="bucket", range=models.Range(lt=bound))])
        found = client.query_points("rows", query, query_filter=None if bound is None else below, limit=K)
        return [point.id for point in found.points]

    return search


def chroma(vectors: np.ndarray, buckets: np.ndarray, folder: Path) -> Search:
    """Approximate: an HNSW graph with Chroma's default settings."""
    import chromadb

    client = chromadb.EphemeralClient(chromadb.Settings(anonymized_telemetry=False))
    rows = client.create_collection("rows", configuration={"hnsw": {"space": "ip"}}, embedding_function=None)
    for part in np.split(np.arange(len(vectors)), range(5000, len(vectors), 5000)):
        metadata = [{"bucket": bucket} for bucket in buckets[part].tolist()]
        rows.add(list(map(str, part)), vectors[part], metadata)

    def search(query: np.ndarray, bound: int | None) -> list[int]:
        where = None if bound is None else {"bucket": {"$lt": bound}}
        return list(map(int, rows.query(query[None], n_results=K, where=where, include=[])["ids"][0]))

    return search
