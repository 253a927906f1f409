"""The vector store, under LangChain's standard suite and with what that leaves out."""

import asyncio
import os

import pytest
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import tilemul
from tilemul.langchain import TilemulVectorStore


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    """These variables are what would make LangChain report to its makers' service."""
    for name in [name for name in os.environ if name.startswith(("LANGCHAIN_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def new_collection(any_tm):
    yield lambda dim, metric="cosine": any_tm.create_collection("langchain", dim, metric)
    any_tm.collection("langchain").drop()


@pytest.mark.anyio
class TestStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, new_collection):
        embedding = self.get_embeddings()
        return TilemulVectorStore(new_collection(embedding.size), embedding)


class Compass(Embeddings):
    def embed_query(self, text):
        return {"east": [2.0, 0.0], "also east": [4.0, 0.1], "north": [0.0, 1.0], "west": [-1.0, 0.0]}[text]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def compass_store(collection):
    texts = ["east", "also east", "north", "west"]
    metadatas = [{"n": n} for n in range(4)]
    return TilemulVectorStore.from_texts(texts, Compass(), metadatas, ids=texts, collection=collection)


@pytest.mark.parametrize(
    ("metric", "scores", "relevances"),
    [
        ("cosine", [1, 0, -1], [1, 0.5, 0]),
        ("dot", [4, 0, -2], [1, 0.5, 0]),
        ("euclidean", [0, 5**0.5, 3], [1, 1 / (1 + 5**0.5), 0.25]),
    ],
)
def test_scores_under_a_filter(new_collection, metric, scores, relevances):
    store, where = compass_store(new_collection(2, metric)), {"n": {"$ne": 1}}
    for found, expected in [
        (store.similarity_search_with_score("east", filter=where), scores),
        (asyncio.run(store.asimilarity_search_with_relevance_scores("east", filter=where)), relevances),
    ]:
        assert [document.page_content for document, _ in found] == ["east", "north", "west"]
        assert [score for _, score in found] == pytest.approx(expected)


def test_retrievers_and_deleting_by_a_filter(new_collection):
    store = compass_store(new_collection(2))

    def retrieved(search_type, **options):
        return [
            each.id
            for each in store.as_retriever(search_type=search_type, search_kwargs=options).invoke("east")
        ]

    assert retrieved("similarity", k=2) == ["east", "also east"]
    assert retrieved("mmr", k=2, lambda_mult=0.1, filter={"n": {"$lt": 3}}) == ["east", "north"]
    assert retrieved("mmr", filter={"n": 9}) == []
    assert retrieved("similarity_score_threshold", score_threshold=0.4, filter={"n": {"$gt": 1}}) == ["north"]
    store.delete(filter={"n": {"$lt": 2}})
    assert retrieved("similarity") == ["north", "west"]


def test_slips_are_refused_and_change_nothing(new_collection):
    store = compass_store(new_collection(2))
    for slip, named in [
        (lambda: store.similarity_search("east", where={"n": 1}), "filter="),
        (lambda: store.delete(), "which rows"),
        (lambda: store.add_texts(["east"], [{"page_content": "x"}]), "text_key"),
        (lambda: store.add_texts(["east", "west"], [{}]), "row 1"),
    ]:
        with pytest.raises(tilemul.InvalidRequestError, match=named):
            slip()
    assert store.collection.count() == 4
