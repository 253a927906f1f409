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
        ("dot", [4, 0, -2], [1 - 1 / 60400, 0.5, 1 / 20400]),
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


@pytest.mark.parametrize("search_type", ["similarity", "mmr"])
def test_every_retriever_takes_every_option(new_collection, search_type):
    store = compass_store(new_collection(2))

    def retrieved(**options):
        retriever = store.as_retriever(search_type=search_type, search_kwargs=options)
        found = retriever.invoke("east")
        assert asyncio.run(retriever.ainvoke("east")) == found
        return {document.id for document in found}

    assert retrieved(score_threshold=0.9) == retrieved(threshold=0.9) == {"east", "also east"}
    assert retrieved(score_threshold=0.5) == {"east", "also east", "north"}
    assert retrieved(k=1, fetch_k=3, lambda_mult=0.5) == {"east"}
    assert retrieved(k=0) == set()


def test_integer_ids_go_there_and_back(new_collection):
    docs = new_collection(2)
    store, texts = TilemulVectorStore(docs, Compass()), ["east", "north", "west", "also east"]
    docs.upsert(
        [7, -8, 2**64 - 1, "7"], Compass().embed_documents(texts), [{"page_content": x} for x in texts]
    )
    [hit] = store.similarity_search("east", 1)
    assert (hit.id, store.get_by_ids([hit.id])) == ("7", [hit])
    assert [each.page_content for each in store.get_by_ids(["7", "-8", "9" * 20])] == ["also east", "north"]
    store.add_documents([hit])
    store.add_texts(["west"], ids=["-8"])
    assert docs.count() == 4
    store.delete([hit.id, "-8", str(2**64 - 1)])
    assert [batch.ids for batch in docs.rows()] == [["7"]]


def test_of_two_texts_with_one_id_the_later_is_kept(new_collection):
    store = TilemulVectorStore(new_collection(2), Compass())
    assert store.add_texts(["east", "north", "west"], ids=["a", "b", "a"]) == ["a", "b", "a"]
    assert [each.page_content for each in store.similarity_search("west")] == ["west", "north"]


def test_text_in_another_field_is_an_error(new_collection):
    docs = new_collection(2)
    docs.upsert(["a"], [[1, 0]], [{"text": "half a pair: \ud83d"}])
    with pytest.raises(tilemul.InvalidRequestError, match=r"text_key.*'text'"):
        TilemulVectorStore(docs, Compass()).similarity_search("east")
    [found] = TilemulVectorStore(docs, Compass(), text_key="text").similarity_search("east")
    assert found.page_content == "half a pair: \ud83d"


def test_dot_products_of_any_size_have_distinct_relevances(new_collection):
    docs, products = new_collection(2, "dot"), [3000, 30, 5, 1, 0.995, 0.5, -1, -5, -30]
    docs.upsert(range(9), [[x / 2, 0] for x in products], [{"page_content": ""}] * 9)
    found = TilemulVectorStore(docs, Compass()).similarity_search_with_relevance_scores("east", 9)
    relevances = [1, *(relevance for _, relevance in found), 0]
    assert (relevances, relevances[6]) == (sorted(set(relevances), reverse=True), 0.75)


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


def test_a_hybrid_store_finds_words_that_its_vectors_miss_and_lasts_in_a_folder(tmp_path):
    class Blind(Compass):
        def embed_query(self, text):
            return super().embed_query("east" if text == "West?" else text)

    with tilemul.embedded(data_dir=tmp_path) as tm:
        store = compass_store(tm.create_collection("compass", 2))
        with pytest.raises(tilemul.InvalidRequestError, match="text_field='page_content'"):
            TilemulVectorStore(store.collection, Blind(), hybrid=True)
    with tilemul.embedded(data_dir=tmp_path) as tm:
        docs = tm.create_collection("compass", 2, text_field="page_content", exist_ok=True)
        store = TilemulVectorStore(docs, Blind(), hybrid=True)
        found = store.similarity_search_with_relevance_scores("West?", 2)
        assert [(document.page_content, relevance) for document, relevance in found] == [
            ("west", pytest.approx((1 + 61 / 64) / 2)),
            ("east", pytest.approx(0.5)),
        ]
        for documents, expected in [
            (asyncio.run(store.asimilarity_search("West?", 1, filter={"n": {"$lt": 3}})), ["east"]),
            (store.similarity_search("West?", score_threshold=0.9), ["west"]),
            (store.max_marginal_relevance_search("West?", 2, fetch_k=2), ["east", "west"]),
            (store.similarity_search_by_vector([1, 0], score_threshold=0.9), ["east", "also east"]),
            (TilemulVectorStore(docs, Blind()).similarity_search("West?", 1), ["east"]),
        ]:
            assert [document.page_content for document in documents] == expected


def test_the_text_goes_into_the_collections_text_field(tm):
    docs = tm.create_collection("langchain-body", 2, text_field="body")
    compass_store(docs)
    assert [hit.metadata for hit in docs.search(text="north")] == [{"body": "north", "n": 2}]
    docs.drop()
