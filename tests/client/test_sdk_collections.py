"""Collections through both clients, on a server and embedded."""

import asyncio
import copy
import datetime
import inspect
import itertools
import uuid

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import tilemul
from tests.client.relay import Fault

VECTORS = np.array([[1, 0], [3, 4], [0, 2], [-1, 0]], np.float32)
IDS = ["a", 1, "1", -(2**63)]
METADATA = [{"n": 0, "tags": ["x", "y"]}, {"n": 1.0}, {"n": 2**63 + 1}, {}]


@pytest.fixture
def docs(any_tm):
    docs = any_tm.create_collection("sdk-docs", 2)
    docs.upsert(IDS, VECTORS, METADATA)
    yield docs
    docs.drop()


def test_a_collection_is_created_found_and_dropped(any_tm):
    tm = any_tm
    docs = tm.create_collection("sdk-life", np.int64(3), metric="dot", dtype=np.int8)
    for found in (docs, tm.collection("sdk-life"), tm.create_collection("sdk-life", 3, "dot", "int8", True)):
        assert (found.name, found.dim, found.metric, found.dtype) == ("sdk-life", 3, "dot", np.int8)
    assert repr(docs) in map(repr, tm.collections())
    assert (docs.count(), list(docs.rows()), docs.search([1, 2, 3]).ids, docs.get([]).ids) == (0, [], [], [])
    for settings in ({"dim": 3}, {"dim": 4, "exist_ok": True}):
        with pytest.raises(tilemul.ConflictError):
            tm.create_collection("sdk-life", metric="dot", dtype="int8", **settings)
    docs.drop()
    with pytest.raises(tilemul.NotFoundError):
        tm.collection("sdk-life")
    for name in ("", "..", "a/b", None):
        with pytest.raises(tilemul.InvalidRequestError, match="name"):
            tm.collection(name)


def test_a_create_whose_reply_is_lost_conflicts_only_with_another(tm, relayed, relay):
    relay.faults.append(Fault("sdk-lost", lose_reply=True))
    assert relayed.create_collection("sdk-lost", 2).dim == 2
    relay.faults.append(Fault("sdk-lost", lose_reply=True))
    with pytest.raises(tilemul.ConflictError):
        relayed.create_collection("sdk-lost", 2)
    assert len(relay.seen) == 4
    tm.collection("sdk-lost").drop()


def test_rows_come_back_as_they_went_in(docs):
    rows = copy.deepcopy(docs).get(["missing", *IDS[::-1]])
    assert repr((rows.ids, rows.metadata)) == repr((IDS[::-1], METADATA[::-1]))
    assert_array_equal(rows.vectors, VECTORS[::-1], strict=True)
    assert [batch.ids for batch in docs.rows(batch_rows=3)] == [IDS[:3], IDS[3:]]
    matrix, ids = docs.to_matrix(where={"n": {"$gt": 0}})
    assert ids == IDS[1:3]
    assert_array_equal(matrix.download(), VECTORS[1:3])
    matrix.delete()


def test_ids_of_every_form_and_half_a_surrogate_pair(docs):
    given, half = [uuid.UUID(int=5), 2**63, np.uint64(2**64 - 1), "caf\udce9"], "\\\ud83d é"
    ids, metadata = [str(given[0]), 2**63, 2**64 - 1, "caf\udce9"], [{half: [half]}] * 4
    docs.upsert(given, VECTORS, metadata)
    rows, where = docs.get(given), {half: half}
    assert (rows.ids, rows.metadata, docs.get(np.uint64(ids[1:3])).ids) == (ids, metadata, ids[1:3])
    hits = docs.search(VECTORS[0], where=where, exclude=given[:2])
    assert (hits.ids, hits.metadata) == (ids[2:], metadata[2:])
    matrix, exported = docs.to_matrix(where=where)
    matrix.delete()
    assert exported == ids == [id for batch in docs.rows(where, batch_rows=3) for id in batch.ids]
    assert docs.delete(given) == 4
    docs.upsert(["\ud83d" + "\ude00"], VECTORS[:1])
    assert docs.delete(["\U0001f600"]) == 1


def test_a_handle_rounds_nothing_for_its_collections_successor(any_tm):
    stale = any_tm.create_collection("sdk-successor", 1, dtype="float16")
    for dtype in ("float32", "float64"):
        stale.drop()
        docs = any_tm.create_collection("sdk-successor", 1, dtype=dtype)
        with pytest.raises(tilemul.ConflictError, match="open it anew"):
            stale.upsert([1], [[0.1]])
        assert docs.count() == 0
    with pytest.raises(tilemul.ConflictError, match="open it anew"):
        stale.search([0.1])
    docs.drop()


def test_a_score_serves_as_a_threshold(docs):
    docs.upsert(range(10, 30), np.random.default_rng(0).random((20, 2)))
    for place, score in enumerate(docs.search([1, 3], 20).scores):
        assert len(docs.search([1, 3], 20, threshold=score)) == place + 1


def test_a_delete_whose_reply_is_lost_is_done_and_counted_once(tm, relay):
    with tilemul.Client(relay.url) as relayed:
        docs = relayed.create_collection("sdk-lost-delete", 2)
        docs.upsert(IDS, VECTORS, METADATA)
        relay.faults.append(Fault("/delete", lose_reply=True))
        assert docs.delete(where={"n": {"$gt": 0}}) == 2
        assert (relay.faults, docs.delete(where={"n": {"$gt": 0}})) == ([], 0)
        docs.drop()


def test_rows_come_once_whatever_the_loop_writes(docs):
    docs.delete(IDS)
    docs.upsert(range(4097), np.ones((4097, 2)))
    seen = []
    for batch in itertools.islice(docs.rows(), 5):
        docs.upsert(batch.ids, batch.vectors, [{"seen": True}] * len(batch))
        seen += batch.ids
    assert seen == list(range(4097))
    seen = []
    for batch in itertools.islice(docs.rows({"seen": True}, batch_rows=1000), 9):
        docs.upsert([4000, f"new {len(seen)}", 3000], np.ones((3, 2)), [{"seen": True}, {"seen": True}, {}])
        docs.delete([2000])
        seen += batch.ids
    assert seen == [id for id in range(4097) if id not in (2000, 3000)]


def test_pages_miss_no_row_when_their_listing_is_lost(tmp_path):
    def page(after, rewritten):
        with tilemul.embedded(data_dir=tmp_path) as tm:
            docs = tm.create_collection("docs", 1, exist_ok=True)
            docs.upsert(rewritten, np.ones((len(rewritten), 1)))
            rows, after = asyncio.run(docs._backend.page("docs", None, after, 2))
            return rows.ids, after

    first, after = page(None, range(6))
    second, after = page(after, [0])
    assert (first, second, page(after, [])) == ([0, 1], [2, 3], ([4, 5], None))
    third, after = page(after, [4])
    assert (third, page(after, [])) == ([5, 0], ([4], None))


def test_searching(docs):
    hits = docs.search([2, 0], k=3)
    assert (hits.ids, hits.metadata) == (IDS[:3], METADATA[:3])
    assert_array_equal(hits.scores, np.float32([1, 0.6, 0]), strict=True)
    assert docs.search(VECTORS[0], threshold=np.float32(0.5), exclude={"a"}).ids == [1]
    assert (
        docs.search(VECTORS[0], where={"n": {"$in": np.arange(1, 3)}}, with_metadata=False).metadata is None
    )
    first, second = docs.search(VECTORS[:2], 1, exclude=[["a"], []])
    assert (first.ids, second.ids) == ([1], [1])
    assert docs.search(VECTORS[:0]) == []


def test_the_containers_that_people_have(docs):
    frame = pd.DataFrame({"id": [7, 8], "vector": [[1.0, 2.0], [3.0, 4.0]], "n": np.int32([5, 6])})
    day = datetime.date(2024, 5, 6)
    docs.upsert(frame["id"], frame["vector"], ({"n": n, "day": day} for n in frame["n"].to_numpy()))
    assert docs.get(np.uint8([8])).metadata == [{"n": 6, "day": "2024-05-06"}]
    assert docs.count({"day": {"$gte": day}}) == 2
    assert docs.delete(range(6, 9), where={"n": 5}) == 1
    assert docs.delete([]) == 0
    table = pd.DataFrame({"n": [2**60 + 1, 2], "x": [0.5, None], "seen": pd.to_datetime([None, day])})
    docs.upsert([7, 8], VECTORS[:2], table)
    assert docs.get([7, 8]).metadata == [{"n": 2**60 + 1, "x": 0.5}, {"n": 2, "seen": "2024-05-06T00:00:00"}]
    assert docs.count({"seen": np.datetime64(day, "ns")}) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"ids": [5, 6, 5]},
        {"ids": [5, 6, None]},
        {"ids": [5, 6]},
        {"vectors": [[1, 2], [3, 4], [5]]},
        {"vectors": np.array([[1, 2], [3, 4], [5, np.inf]])},
        {"metadata": [{}, {}, {"a": object()}]},
        {"metadata": [{}, {}, {"a": np.float32("inf")}]},
    ],
)
def test_a_bad_row_in_a_later_batch_changes_nothing(docs, change):
    with pytest.raises(tilemul.InvalidRequestError, match="row 2"):
        docs.upsert(**{"ids": [5, 6, 7], "vectors": VECTORS[:3], **change}, batch_rows=1)
    assert docs.count() == len(IDS)


def test_any_amount_goes_in_batches(docs, monkeypatch):
    sizes, upsert = [], docs._backend.upsert

    def counted(name, ids, *rest):
        sizes.append(len(ids))
        return upsert(name, ids, *rest)

    monkeypatch.setattr(docs._backend, "upsert", counted)
    monkeypatch.setattr("tilemul._sdk.collection.BATCH_BYTES", 50)
    monkeypatch.setattr("tilemul._sdk.collection.MAX_CALL_ROWS", 4)
    ids, vectors = list(range(10, 20)), np.arange(20, dtype=np.float32).reshape(10, 2)
    docs.upsert(ids, vectors, [{"text": "x" * 30}] + [None] * 9, batch_rows=4)
    assert sizes == [1, 4, 4, 1]
    assert_array_equal(docs.get(ids).vectors, vectors)
    assert docs.delete(ids) == 10


def test_a_failure_between_batches_says_how_many_rows_were_written(docs, monkeypatch):
    widths, upsert = [1, 2], docs._backend.upsert
    monkeypatch.setattr(
        docs._backend, "upsert", lambda name, ids, x, _: upsert(name, ids, x[:, : widths.pop()], None)
    )
    with pytest.raises(tilemul.InvalidRequestError, match="The first 1 rows were written"):
        docs.upsert([5, 6], VECTORS[:2], batch_rows=1)


BAD_CALLS = [
    lambda tm, docs: tm.create_collection("sdk-bad", 0),
    lambda tm, docs: tm.create_collection("sdk-bad", 2, "manhattan"),
    lambda tm, docs: tm.create_collection("sdk-same", 3, exist_ok=True),
    lambda tm, docs: tm.collection("sdk-missing"),
    lambda tm, docs: docs.delete(),
    lambda tm, docs: docs.delete(where={"$and": [{}]}),
    lambda tm, docs: docs.count({"n": {"$near": 1}}),
    lambda tm, docs: docs.count({"n": object()}),
    lambda tm, docs: docs.get([1.5]),
    lambda tm, docs: list(docs.rows(batch_rows=0)),
    lambda tm, docs: docs.search(np.ones(3)),
    lambda tm, docs: docs.search(np.array([1, np.nan])),
    lambda tm, docs: docs.search([1, 2], k=0),
    lambda tm, docs: docs.search([1, 2], threshold="high"),
    lambda tm, docs: docs.search(VECTORS, exclude=["a"]),
    lambda tm, docs: docs.to_matrix("no good"),
    lambda tm, docs: (docs.drop(), docs.count()),
    lambda tm, docs: (tm.create_collection("sdk-same", 3), docs.upsert([1], VECTORS[:1])),
]


def test_a_server_and_the_library_refuse_the_same_calls_in_the_same_words(tm):
    def refusals(client):
        docs = client.create_collection("sdk-same", 2)
        for call in BAD_CALLS:
            with pytest.raises(tilemul.Error) as caught:
                call(client, docs)
            yield type(caught.value), str(caught.value)
        docs.drop()

    with tilemul.embedded() as embedded:
        assert list(refusals(embedded)) == list(refusals(tm))


@pytest.mark.parametrize("depth", [40, 200, 5000])
def test_a_filter_of_any_depth_gets_an_error(docs, depth):
    where = {"n": 1}
    for _ in range(depth):
        where = {"$not": where}
    with pytest.raises(tilemul.InvalidRequestError, match=r"\$not.*deep"):
        docs.count(where)


def test_the_async_client_mirrors_it(server):
    def signatures(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(method).parameters for name, method in methods}

    assert signatures(tilemul.AsyncCollection) == signatures(tilemul.Collection)

    async def use():
        async with tilemul.AsyncClient(server.url) as tm:
            await (await tm.create_collection("sdk-async", 2)).upsert(tuple(IDS), VECTORS, METADATA)
            docs = await tm.collection("sdk-async")
            assert "sdk-async" in [each.name for each in await tm.collections()]
            assert (await docs.search(VECTORS[1], 1)).ids == (await docs.get([1])).ids == [1]
            assert await docs.delete(where={"tags": "y"}) == 1
            assert await docs.count() == (await docs.info()).rows == 3
            assert [batch.ids async for batch in docs.rows(batch_rows=2)] == [IDS[1:3], IDS[3:]]
            matrix, ids = await docs.to_matrix("sdk-async")
            assert (matrix.shape, ids) == ((3, 2), IDS[1:])
            await matrix.delete()
            await docs.drop()

    asyncio.run(use())
