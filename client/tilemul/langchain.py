"""A LangChain vector store over a collection. It needs the `langchain` extra.

store = tilemul.langchain.TilemulVectorStore(tm.collection("docs"), embedding)
store.similarity_search("a question", k=4, filter={"year": {"$gte": 2020}})
"""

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

from tilemul._contract.collections import Id, check_lengths, listed
from tilemul._contract.errors import InvalidRequestError
from tilemul._sdk.collection import Collection
from tilemul._sdk.operands import Where

__all__ = ["TilemulVectorStore"]

_TEXT_KEY = "page_content"


class TilemulVectorStore(VectorStore):
    """Keeps each document as a row: its metadata as the row's, and its text in the field `text_key`.

    A `filter` is a collection's `where`, and a score is the collection's metric. The async methods run the
    blocking ones in a thread, so give it a collection of a `Client`.
    """

    def __init__(self, collection: Collection, embedding: Embeddings, *, text_key: str = _TEXT_KEY) -> None:
        if not isinstance(collection, Collection):
            raise InvalidRequestError(
                f"collection must come from Client.collection(), which serves the async methods too, "
                f"and not be a {type(collection).__name__}"
            )
        self.collection, self._embedding, self._text_key = collection, embedding, text_key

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
        """A store with these texts added. It takes `collection=`, and perhaps `text_key=`."""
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
        """Add texts, or replace those with these ids. A text without an id gets a random one."""
        texts = listed(texts, "texts")
        given = [None] * len(texts) if ids is None else listed(ids, "ids")
        row_ids = [str(uuid.uuid4()) if id is None else id for id in given]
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
        if texts:
            self.collection.upsert(row_ids, self._embedding.embed_documents(texts), rows)
        return row_ids

    def delete(self, ids: list[str] | None = None, *, filter: Where = None, **kwargs: Any) -> bool:
        """Delete by ids, by a filter, or by both. With neither it is an error."""
        self.collection.delete(ids, where=_where(filter, **kwargs))
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        rows = self.collection.get(ids)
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
        return self.similarity_search_with_score_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def similarity_search_with_score_by_vector(
        self, embedding: list[float], k: int = 4, *, threshold: float | None = None, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        """The best documents and their scores: a similarity, or for `euclidean` a distance."""
        hits = self.collection.search(embedding, k, where=_where(**kwargs), threshold=threshold)
        return list(zip(map(self._document, hits.ids, hits.metadata), hits.scores.tolist(), strict=True))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **kwargs)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        hits = self.collection.search(embedding, max(k, fetch_k), where=_where(**kwargs))
        found = dict(zip(hits.ids, hits.metadata, strict=True))  # as they were when they matched
        rows = self.collection.get(hits.ids)
        chosen = maximal_marginal_relevance(np.array(embedding), rows.vectors.tolist(), lambda_mult, k)
        return [self._document(rows.ids[at], found[rows.ids[at]]) for at in chosen]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """Maps a score to a relevance from 0 to 1. A dot product is taken to be of unit vectors."""
        if self.collection.metric == "euclidean":
            return lambda distance: 1 / (1 + distance)
        return lambda score: min(max((1 + score) / 2, 0), 1)

    def _document(self, id: Id, fields: dict[str, Any]) -> Document:
        metadata = {name: value for name, value in fields.items() if name != self._text_key}
        return Document(str(fields.get(self._text_key, "")), id=str(id), metadata=metadata)


def _where(filter: Where = None, score_threshold: object = None, **unknown: Any) -> Where:
    """Refuses other keywords: a misspelt filter that was ignored would return rows that it should hide.

    LangChain applies `score_threshold` itself.
    """
    if unknown:
        raise InvalidRequestError(f"unknown argument {min(unknown)!r}; give conditions as filter={{...}}")
    return filter
