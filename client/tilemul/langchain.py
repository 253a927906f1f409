"""A LangChain vector store over a collection. It needs the `langchain` extra.

store = tilemul.langchain.TilemulVectorStore(tm.collection("docs"), embedding)
store.similarity_search("a question", k=4, filter={"year": {"$gte": 2020}})
"""

import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

try:
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore
    from langchain_core.vectorstores.utils import maximal_marginal_relevance
except ImportError as error:
    raise ImportError(
        "tilemul.langchain needs langchain-core, which the extra `langchain` installs", name=error.name
    ) from error

from tilemul._contract.collections import Id, check_lengths, checked_ids, listed
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.hits import Hits
from tilemul._sdk.collection import Collection
from tilemul._sdk.operands import Where

__all__ = ["TilemulVectorStore"]

_TEXT_KEY = "page_content"
_INTEGER = re.compile("0|-?[1-9][0-9]{0,19}")
_BEND = 0.01  # so far from -1 and 1, a dot product's relevance leaves the straight line


class _IntegerId(str):
    """An integer id as the text that LangChain wants. It is never taken for a row whose id is that text."""

    __slots__ = ()


class TilemulVectorStore(VectorStore):
    """Keeps each document as a row: its metadata as the row's, and its text in the field `text_key`.

    A `filter` is a collection's `where`, and a score is the collection's metric. The async methods run the
    blocking ones in a thread, so give it a collection of a `Client`, or of `embedded()`.

    `text_key` is by default the collection's text field, or else `page_content`. With `hybrid`, a search
    by text fuses the ranking by vector with that by keywords, and gives the fused scores.
    """

    def __init__(
        self,
        collection: Collection,
        embedding: Embeddings,
        *,
        text_key: str | None = None,
        hybrid: bool = False,
    ) -> None:
        if not isinstance(collection, Collection):
            raise InvalidRequestError(
                f"collection must come from Client.collection(), which serves the async methods too, "
                f"and not be a {type(collection).__name__}"
            )
        self.collection, self._embedding, self._is_hybrid = collection, embedding, hybrid
        self._text_key = (collection.text_field or _TEXT_KEY) if text_key is None else text_key
        if hybrid and collection.text_field is None:
            raise InvalidRequestError(
                f"hybrid needs a keyword index; create the collection with text_field={self._text_key!r}, "
                "and with exist_ok=True to keep its rows"
            )

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[Any, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        """A store with these texts added. It takes `collection=`, and perhaps `text_key=` and `hybrid=`."""
        store = cls(embedding=embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[Any, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Add texts, or replace those with these ids. A text without an id gets a random one.

        Of two texts with one id, the later is kept.
        """
        texts = listed(texts, "texts")
        given = listed(() if ids is None else ids, "ids") or [None] * len(texts)
        given = [uuid.uuid4() if id is None else id for id in given]
        row_ids = self._row_ids(given)
        metadatas = metadatas or [{}] * len(texts)
        check_lengths(len(row_ids), texts=len(texts), metadata=len(metadatas))
        rows = [
            {self._text_key: text, **(fields or {})} for text, fields in zip(texts, metadatas, strict=True)
        ]
        for row, fields in enumerate(metadatas):
            if self._text_key in (fields or ()):
                raise InvalidRequestError(
                    f"metadata, row {row}: the field {self._text_key!r} is where the text goes; "
                    "rename it, or choose another text_key"
                )
        if kept := {id: row for row, id in enumerate(row_ids)}:
            vectors = self._embedding.embed_documents([texts[row] for row in kept.values()])
            self.collection.upsert(list(kept), vectors, [rows[row] for row in kept.values()])
        return [str(id) if isinstance(id, uuid.UUID) else id for id in given]

    def delete(self, ids: list[str] | None = None, *, filter: Where = None, **kwargs: Any) -> bool:
        """Delete by ids, by a filter, or by both. With neither it is an error."""
        _refuse(kwargs)
        self.collection.delete(None if ids is None else self._row_ids(ids), where=filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        rows = self.collection.get(self._row_ids(ids))
        return list(map(self._document, rows.ids, rows.metadata))

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return [document for document, _ in self.similarity_search_with_score(query, k, **kwargs)]

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        return [
            document for document, _ in self.similarity_search_with_score_by_vector(embedding, k, **kwargs)
        ]

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        return self._scored(self._search(self._embedding.embed_query(query), query, k, False, **kwargs))

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The best documents and their scores: a similarity, or for `euclidean` a distance."""
        return self._scored(self._search(embedding, None, k, False, **kwargs))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        return self._diverse(self._embedding.embed_query(query), query, k, fetch_k, lambda_mult, kwargs)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        return self._diverse(embedding, None, k, fetch_k, lambda_mult, kwargs)

    def _scored(self, hits: Hits) -> list[tuple[Document, float]]:
        return [(self._document(id, fields or {}), score) for id, score, fields in hits]

    def _diverse(
        self,
        embedding: list[float],
        query: str | None,
        k: int,
        fetch_k: int,
        weight: float,
        options: dict[str, Any],
    ) -> list[Document]:
        hits = self._search(embedding, query, k and max(k, fetch_k), True, **options)
        vectors = [] if hits.vectors is None else hits.vectors.tolist()
        chosen, found = maximal_marginal_relevance(np.array(embedding), vectors, weight, k), list(hits)
        return [self._document(found[at].id, found[at].metadata or {}) for at in chosen]

    def _search(
        self,
        embedding: list[float],
        query: str | None,
        k: int,
        with_vectors: bool,
        /,
        *,
        filter: Where = None,
        threshold: float | None = None,
        score_threshold: float | None = None,
        fetch_k: object = None,
        lambda_mult: object = None,
        **unknown: Any,
    ) -> Hits:
        """Finds the best rows. `fetch_k` and `lambda_mult` change nothing in an exact search."""
        _refuse(unknown)
        if k == 0:
            return Hits([], np.empty(0), [])
        text = query if self._is_hybrid else None
        hits: Hits = self.collection.search(
            embedding, k, text=text, where=filter, threshold=threshold, with_vectors=with_vectors
        )
        if score_threshold is None:
            return hits
        relevance = _RELEVANCES[self.collection.metric if text is None else "fused"]
        kept = slice(sum(relevance(score) >= score_threshold for score in hits.scores.tolist()))
        vectors = None if hits.vectors is None else hits.vectors[kept]
        return Hits(hits.ids[kept], hits.scores[kept], hits.metadata and hits.metadata[kept], vectors)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return _RELEVANCES["fused" if self._is_hybrid else self.collection.metric]

    def _row_ids(self, ids: Iterable[Any]) -> list[Id]:
        """The rows that these ids name. Digits name the row with that integer id, unless one has the text."""
        row_ids = checked_ids([int(id) if isinstance(id, _IntegerId) else id for id in listed(ids, "ids")])
        digits = {id: int(id) for id in row_ids if isinstance(id, str) and _INTEGER.fullmatch(id)}
        numbers = [number for number in digits.values() if -(2**63) <= number < 2**64]
        if not numbers or not (stored := self.collection.get(numbers).ids):
            return row_ids
        integers: dict[Id, Id] = {str(number): number for number in stored}
        for text in self.collection.get(list(integers)).ids:
            del integers[text]
        return [integers.get(id, id) for id in row_ids]

    def _document(self, id: Id, fields: dict[str, Any]) -> Document:
        metadata = dict(fields)
        if (text := metadata.pop(self._text_key, None)) is None:
            raise InvalidRequestError(
                f"the row {id!r} has no text in the field {self._text_key!r}; "
                f"give text_key= the field that has it, among {str(list(fields))[:200]}"
            )
        document = Document(str(text), metadata=metadata)
        document.id = id if isinstance(id, str) else _IntegerId(id)
        return document


def _dot_relevance(product: float) -> float:
    """As for a cosine, but it bends before 0 and 1, so that products of any size keep their order."""
    if abs(product) <= 1 - _BEND:
        return (1 + product) / 2
    gap = _BEND**2 / (2 * (abs(product) - 1 + 2 * _BEND))
    return 1 - gap if product > 0 else gap


_RELEVANCES: dict[str, Callable[[float], float]] = {
    "cosine": lambda cosine: (1 + cosine) / 2,
    "dot": _dot_relevance,
    "euclidean": lambda distance: 1 / (1 + distance),
    "fused": lambda score: score / (2 / 61),  # 1 for the first of both lists
}


def _refuse(unknown: dict[str, Any]) -> None:
    """Refuses other keywords: a misspelt filter that was ignored would return rows that it should hide."""
    if unknown:
        raise InvalidRequestError(f"unknown argument {min(unknown)!r}; give conditions as filter={{...}}")
