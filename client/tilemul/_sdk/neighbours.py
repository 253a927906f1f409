"""The searches behind `tilemul.sklearn`: stored samples, and the distances to them."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import Error, NotFoundError
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.sparse import is_sparse
from tilemul._sdk.client import Client
from tilemul._sdk.embedded import Embedded, _shared
from tilemul._sdk.local import _LocalClient
from tilemul._sdk.matrix import Matrix

_log = logging.getLogger("tilemul")

_BATCH_SCORES = 1 << 22
_DELETE_WAIT_SECONDS = 5
_CANCELLED = 2.0**-10  # a squared distance below this share of the squared norms has lost too many bits
_COSINE_SLACK = 1e-6  # more than rounding can move a threshold or a distance


class Neighbours(NamedTuple):
    """Each query's neighbours, nearest first, in compressed rows."""

    distances: Array
    indices: Array
    indptr: Array


class Index:
    """Samples, stored under a name of their own that is deleted with this object.

    A pickle holds the samples, and stores them again on first use. Queries of None mean the samples.
    """

    def __init__(self, samples: Any, metric: str, client: Client | None) -> None:
        self._samples, self._metric, self._client = samples, metric, client
        if self._is_sparse_euclidean:
            self._samples = samples.astype(np.float64)
        self._stored: Matrix | None = self._store()

    def __getstate__(self) -> dict[str, Any]:
        client = None if isinstance(self._client, Embedded) else self._client
        return vars(self) | {"_client": client, "_stored": None}

    @in_default_mode
    def nearest(self, queries: Any, k: int, *, skip_self: bool) -> Neighbours:
        if self._is_sparse_euclidean:
            parts = [_least(every, k) for _, every in self._every_distance(queries, skip_self=skip_self)]
            scores, indices = map(np.concatenate, zip(*parts, strict=True))
        else:
            scores, indices = self._multiply(queries, top_k=k, pairs="off_diagonal" if skip_self else "all")
        if self._are_sparse_cosines(queries):
            short = np.flatnonzero(~(scores[:, -1] > 0))
            for rows, every in self._every_cosine(queries, short, skip_self=skip_self):
                indices[rows] = np.argsort(-every, kind="stable")[:, :k]
                scores[rows] = np.take_along_axis(every, indices[rows], axis=1)
        return Neighbours(self._distances(scores).ravel(), indices.ravel(), np.arange(0, indices.size + 1, k))

    @in_default_mode
    def within(self, queries: Any, radius: float, *, skip_self: bool) -> Neighbours:
        count = (self._samples if queries is None else queries).shape[0]
        threshold = radius if self._metric == "euclidean" else 1 - radius - _COSINE_SLACK
        if self._is_sparse_euclidean or (threshold <= 0 and self._are_sparse_cosines(queries)):
            parts = []
            for batch, every in (
                self._every_distance(queries, skip_self=skip_self)
                if self._is_sparse_euclidean
                else self._every_cosine(queries, np.arange(count), skip_self=skip_self)
            ):
                row, column = np.nonzero(every <= radius if self._is_sparse_euclidean else every >= threshold)
                parts.append((batch[row], column, every[row, column]))
            rows, indices, scores = map(np.concatenate, zip(*parts, strict=True))
        else:
            found = self._multiply(queries, threshold=threshold, pairs="off_diagonal" if skip_self else "all")
            rows, indices, scores = found.tocoo().row, found.indices.astype(np.int64), found.data
        distances = self._distances(scores)
        order = np.lexsort((distances, rows))
        order = order[distances[order] <= radius]
        return Neighbours(
            distances[order], indices[order], np.searchsorted(rows[order], np.arange(count + 1))
        )

    def _distances(self, scores: Array) -> Array:
        """Turns scores into distances, in the types that scikit-learn gives."""
        return 1 - scores if self._metric == "cosine" else scores.astype(np.float64)

    @property
    def _is_sparse_euclidean(self) -> bool:
        """True if the distances are made from dot products, since Tilemul's own take dense operands."""
        return self._metric == "euclidean" and is_sparse(self._samples)

    def _are_sparse_cosines(self, queries: Any) -> bool:
        return (
            self._metric == "cosine" and is_sparse(self._samples) and (queries is None or is_sparse(queries))
        )

    def _every_distance(self, queries: Any, *, skip_self: bool) -> Iterator[tuple[Array, Array]]:
        """Batches of the queries, with their distances from every sparse sample."""
        samples = self._samples
        queries = samples if queries is None else type(samples)(queries, dtype=np.float64)
        sample_squares, query_squares = _squared_norms(samples), _squared_norms(queries)
        step = max(1, _BATCH_SCORES // samples.shape[0])
        near_step = max(1, _BATCH_SCORES // (1 + sum(np.diff(x.indptr).max() for x in (samples, queries))))
        for start in range(0, queries.shape[0], step):
            batch = np.arange(start, min(start + step, queries.shape[0]))
            norms = query_squares[batch, None] + sample_squares
            every = norms - 2 * self._multiply(queries[batch]).toarray()
            near = np.argwhere(every < _CANCELLED * norms)
            for row, column in (near[at : at + near_step].T for at in range(0, len(near), near_step)):
                every[row, column] = _squared_norms(queries[batch[row]] - samples[column])
            if skip_self:
                every[np.arange(len(batch)), batch] = np.nan
            yield batch, np.sqrt(every, out=every)

    def _every_cosine(self, queries: Any, rows: Array, *, skip_self: bool) -> Iterator[tuple[Array, Array]]:
        """Batches of these sparse queries, with their cosines against every sample.

        A selection from two sparse matrices sees only the pairs that share a feature. The others, at
        cosine 0, are neighbours too where nothing is nearer.
        """
        step = max(1, _BATCH_SCORES // self._samples.shape[0])
        for start in range(0, len(rows), step):
            batch = rows[start : start + step]
            every = self._multiply((self._samples if queries is None else queries)[batch]).toarray()
            if skip_self:
                every[np.arange(len(batch)), batch] = np.nan  # which ranks last, and passes no threshold
            yield batch, every

    def _multiply(self, queries: Any, **options: Any) -> Any:
        metric = "dot" if self._is_sparse_euclidean else self._metric
        if metric == "euclidean" and is_sparse(queries):
            queries = queries.toarray()  # as the samples are

        def against(stored: Matrix) -> Any:
            left = stored if queries is None else queries
            return (self._client or _shared()).matmul(left, stored.T, metric=metric, **options)

        if self._stored is not None:
            with contextlib.suppress(NotFoundError):  # as in a forked child, once its parent has deleted it
                return against(self._stored)
        self._stored = self._store()
        return against(self._stored)

    def _store(self) -> Matrix:
        client, name = self._client or _shared(), f"sklearn-{os.urandom(12).hex()}"
        stored = client.put(self._samples, name)
        if isinstance(client, Embedded):
            client._backend.temporary_names.add(name)
        weakref.finalize(self, _release, client, name, os.getpid())
        return stored


def _squared_norms(rows: Any) -> Array:
    return np.asarray(rows.multiply(rows).sum(axis=1)).ravel()


def _least(distances: Array, k: int) -> tuple[Array, Array]:
    """Each row's k least distances in order, and their columns. Ties go to the earlier column."""
    rows, columns = np.nonzero(distances <= np.partition(distances, k - 1)[:, k - 1 : k])
    order = np.lexsort((distances[rows, columns], rows))
    chosen = columns[order[rows.searchsorted(np.arange(len(distances)))[:, None] + np.arange(k)]]
    return np.take_along_axis(distances, chosen, axis=1), chosen


def _release(client: Client, name: str, owner_pid: int) -> None:
    """Deletes in a thread: the collector may have interrupted code that holds a lock which deleting needs."""
    if os.getpid() != owner_pid:
        return
    thread = threading.Thread(target=_delete, args=(client, name), daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts no thread while it exits
        _delete(client, name)
    else:
        thread.join(_DELETE_WAIT_SECONDS)


def _delete(client: Client, name: str) -> None:
    if isinstance(client, Embedded):
        with contextlib.suppress(Error):  # closing it has deleted them already
            client.delete(name)
        client._backend.temporary_names.discard(name)
        return
    if isinstance(client, _LocalClient) and not client._stop.alive:
        return  # its server has ended
    key = client._backend.server("url").transport.endpoint.api_key or ""
    try:  # with a client of its own, as the caller's may be closed
        with Client(client.url, api_key=key, timeout=_DELETE_WAIT_SECONDS, retries=0) as own:
            own.delete(name)
    except NotFoundError:
        pass
    except Error as error:
        _log.warning("the fitted samples %r may still be stored at %s: %s", name, client.url, error)
