"""Keywords, fusing, groups and pages as a user meets them, on a server and embedded."""

import asyncio
import math

import httpx
import numpy as np
import pytest

import tilemul
from tilemul_workers._check.folder import check_folder

ROWS = {
    "a": ([1, 0], {"body": "The tile cache keeps tiles", "doc": "x", "year": 2019}),
    "b": ([0.9, 0.1], {"body": "Cache, CACHE!", "doc": "y", "year": 2024}),
    3: ([0, 1], {"body": "a matrix", "doc": "x", "year": 2024}),
    "d": ([0.5, 0.5], {"year": 2024}),
}


def fill(docs):
    docs.upsert(list(ROWS), *map(list, zip(*ROWS.values(), strict=True)))
    return docs


@pytest.fixture
def create(any_tm):
    yield lambda *arguments, **settings: any_tm.create_collection("sdk-search", *arguments, **settings)
    any_tm.collection("sdk-search").drop()


@pytest.fixture
def docs(create):
    return fill(create(2, text_field="body"))


def bm25(texts, holding, count, length, mean):
    return (
        math.log(1 + (texts - holding + 0.5) / (holding + 0.5))
        * count
        / (count + 1.2 * (0.25 + 0.75 * length / mean))
    )


def test_keywords_are_scored_by_the_live_rows_whatever_the_filter(docs):
    hits = docs.search(text="cache")
    assert (hits.ids, hits.scores.dtype) == (["b", "a"], np.float32)
    assert hits.scores == pytest.approx([bm25(3, 2, 2, 2, 3), bm25(3, 2, 1, 5, 3)])
    assert list(docs.search(text="cache", where={"year": 2019})) == [("a", hits.scores[1], ROWS["a"][1])]
    assert docs.search(text="cache cache").scores == pytest.approx(2 * hits.scores)
    assert docs.search(text="cache", threshold=hits.scores[0]).ids == ["b"]
    assert docs.search(text="cache", threshold=float(hits.scores[0]) + 1e-12).ids == []
    assert docs.search(text="cache", threshold=1e300).ids == []
    docs.delete(["b"])
    assert docs.search(text="cache").scores == pytest.approx([bm25(2, 1, 1, 5, 3.5)])
    docs.upsert([3], [[0, 1]], [{"body": "cache"}])
    found = docs.search(text=np.array(["cache", "matrix", "", "?"]), exclude=[["a"], [], [], []])
    assert [hits.ids for hits in found] == [[3], [], [], []]
    assert docs.search(text=[]) == []


def test_a_vector_and_a_text_are_fused_by_rank(docs):
    hits = docs.search([1, 0], text="cache", with_vectors=True)
    assert hits.ids == ["a", "b", "d", 3]  # the first two tie
    assert hits.scores == pytest.approx([1 / 61 + 1 / 62, 1 / 61 + 1 / 62, 1 / 63, 1 / 64], rel=1e-15)
    assert hits.vectors.tolist() == np.float32([ROWS[id][0] for id in hits.ids]).tolist()
    found = docs.search([[1, 0], [1, 0]], 2, text=["matrix", "nothing"], offset=1, with_vectors=True)
    assert [(hits.ids, hits.vectors.shape) for hits in found] == [(["a", "b"], (2, 2)), (["b", "d"], (2, 2))]


def test_groups_lie_side_by_side_and_pages_skip_whole_groups(docs):
    assert docs.search([1, 0], group_by="doc").ids == ["a", "b"]
    assert docs.search([1, 0], group_by="doc", group_size=2).ids == ["a", 3, "b"]
    assert docs.search([1, 0], group_by="doc", group_size=2, offset=1).ids == ["b"]
    assert docs.search(text="cache matrix", k=1, group_by="year", group_size=5).ids == [3, "b"]
    assert docs.search([0, 1], text="matrix", group_by="doc", group_size=2).ids == [3, "a", "b"]
    assert docs.search([1, 0], 2**63 - 1, offset=3).ids == [3]
    assert docs.search([1, 0], group_by="absent").ids == docs.search([1, 0], offset=4).ids == []


def test_groups_tell_values_apart_as_json_does(create):
    docs, values = create(1, "dot"), [1, 1.0, "1", True, [1, 2], [1, 2], [2, 1], {"a": 1}, None, ""]
    docs.upsert(range(10), np.arange(10, 0, -1)[:, None], [{"src": {"of": value}} for value in values])
    assert docs.search([1], group_by="src.of").ids == [0, 2, 3, 4, 6, 7, 9]


def test_groups_and_keywords_see_every_place_that_a_dotted_name_leads_to(create):
    rows = [
        {"a.b": "red"},
        {"a.b": "red", "a": {"b": "blue"}},
        {"a.b": None, "a": {"b": "blue"}},
        {"a": {"b": "red"}, "a.b": "red"},
        {"a": [{"b": "red"}, {"b": "blue"}]},
        {"a": [{"b": "blue"}, {"c": "red"}]},
    ]
    docs = create(1, "dot", text_field="a.b")
    docs.upsert(range(6), np.arange(6, 0, -1)[:, None], rows)
    for word, ids in {"red": [0, 1, 3, 4], "blue": [1, 2, 4, 5]}.items():
        assert docs.search([1], where={"a.b": word}).ids == sorted(docs.search(text=word).ids) == ids
    assert docs.search([1], group_by="a.b", group_size=6).ids == [0, 3, 1, 4, 2, 5]
    docs.update([1], set={"a.b": "red"})
    assert docs.search([1], 1, group_by="a.b", group_size=6).ids == [0, 1, 3]


def test_a_fused_list_goes_deeper_until_it_has_the_groups(create):
    docs = create(1, "dot", text_field="body")
    docs.upsert(
        range(500), np.arange(500, 0, -1)[:, None], [{"body": "x", "doc": n // 240} for n in range(500)]
    )
    assert docs.search([1], 4, text="x", group_by="doc").ids == [0, 240, 480]


def test_hits_become_a_data_frame(docs):
    docs.upsert(["e"], [[1, 1]], [{"body": "cache", "score": "high", "big": 2**60 + 1}])
    hits = docs.search(text="cache", with_vectors=True)
    frame = hits.to_pandas()
    assert list(frame) == ["id", "score", "body", "doc", "year", "metadata.score", "big", "vector"]
    assert (frame.id.tolist(), frame.score.tolist()) == (hits.ids, hits.scores.tolist())
    assert (frame.big[1], frame.vector[1].tolist()) == (2**60 + 1, [1, 1])
    bare = docs.search(text="matrix", with_metadata=False)
    assert [(hit.id, hit.metadata) for hit in bare] == [(3, None)]
    assert list(bare.to_pandas()) == list(docs.search(text="nothing").to_pandas()) == ["id", "score"]


def test_a_text_field_is_added_only_with_exist_ok_and_never_changed(create, any_tm):
    docs = fill(create(2))
    with pytest.raises(tilemul.ConflictError, match="exist_ok"):
        create(2, text_field="body")
    with pytest.raises(tilemul.InvalidRequestError, match="no keyword index"):
        docs.search(text="cache")
    assert create(2, text_field="body", language="english", exist_ok=True).language == "english"
    assert docs.search(text="kept keeping").ids == ["a"]
    assert create(2, exist_ok=True).text_field == "body"
    for other in ({"text_field": "doc", "language": "english"}, {"text_field": "body"}):
        with pytest.raises(tilemul.ConflictError, match="text_field 'body', language english"):
            create(2, exist_ok=True, **other)


def test_rows_may_have_no_vectors(create):
    docs = create(text_field="note.body", metric="euclidean")
    docs.upsert(
        ["a", "b"], metadata=[{"note": [{"body": "red"}, {"body": ["green", 7]}]}, {"note.body": "red"}]
    )
    docs.upsert(range(9000), None, [{"note": {"body": "blue " * 20}}] * 9000)
    rows = docs.get(["a"])
    docs.upsert(["c"], rows.vectors, rows.metadata)
    assert (docs.dim, rows.vectors.shape, sum(map(len, docs.rows()))) == (None, (1, 0), 9003)
    hits = docs.search(text="green red", with_vectors=True)
    assert (hits.ids, hits.vectors.shape) == (["a", "c", "b"], (3, 0))
    for call in (lambda: docs.search([1]), lambda: docs.upsert([1], [[1]]), docs.to_matrix):
        with pytest.raises(tilemul.InvalidRequestError, match="have no vectors"):
            call()
    with pytest.raises(tilemul.InvalidRequestError, match="have no vectors"):
        docs.search(np.ones(1), text="red")


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({}, "a vector in 'queries', keywords in 'text', or both"),
        ({"queries": "cache"}, "give keywords as text="),
        ({"text": {"title": "cache"}}, "only 'body' has an index"),
        ({"text": ["cache", None]}, "text must be a string"),
        ({"text": "x" * 16_385}, "the limit is 16,384"),
        ({"text": ["a"], "queries": [1, 0]}, "one string, for one vector"),
        ({"text": "a", "queries": [[1, 0], [0, 1]]}, "a list of 2, one for each vector"),
        ({"text": "a", "offset": 100_001}, "offset must be a whole number from 0 to 100,000"),
        ({"text": "a", "offset": -1}, "offset must"),
        ({"text": "a", "group_by": "doc", "group_size": 1001}, "from 1 to 1,000"),
        ({"text": "a", "group_size": 2}, "group_size needs group_by"),
        ({"text": "a", "group_by": ["doc"]}, "group_by must name a field"),
        ({"text": "a", "with_vectors": 1}, "with_vectors must be true or false"),
    ],
)
def test_a_bad_search_says_why(tm, search, message):
    docs = tm.create_collection("sdk-bad-search", 2, text_field="body")
    with pytest.raises(tilemul.InvalidRequestError, match=message):
        docs.search(**search)
    docs.drop()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give 'dim', or"),
        ({"dim": 2, "language": "english"}, "language applies to a text_field"),
        ({"text_field": "body", "language": "klingon"}, "no language 'klingon'; use one of .*english"),
        ({"text_field": ""}, "text_field"),
    ],
)
def test_bad_settings_say_why(tm, settings, message):
    with pytest.raises(tilemul.InvalidRequestError, match=message):
        tm.create_collection("sdk-never", **settings)


def test_concurrent_searches_of_every_kind_get_their_own_hits(server, tm):
    docs = fill(tm.create_collection("sdk-crowd", 2, text_field="body"))
    searches = [{"text": "cache"}, {"text": ["matrix", "tile"]}, {"queries": [0, 1], "text": "tile", "k": 2}]
    searches += [{"queries": [1, 0], "offset": 1}, {"queries": [1, 0], "group_by": "doc"}, {"text": []}]

    async def together():
        async with tilemul.AsyncClient(server.url) as client:
            own = await client.collection("sdk-crowd")
            return await asyncio.gather(*(own.search(**each) for each in searches * 8))

    def plain(found):
        return list(map(list, found if isinstance(found, list) else [found]))

    assert list(map(plain, asyncio.run(together()))) == [plain(docs.search(**each)) for each in searches] * 8
    docs.drop()


def test_json_serves_without_the_sdk(server):
    with httpx.Client(base_url=f"{server.url}/v1/collections") as http:
        assert http.put("/json-words", json={"dim": 1}).status_code == 201
        http.post("/json-words/upsert", json={"ids": [1], "vectors": [[2]], "metadata": [{"t": "red"}]})
        wanted = {"dim": 1, "text_field": "t"}
        assert http.put("/json-words", json=wanted, headers={"If-None-Match": "*"}).status_code == 412
        assert http.post("/json-words/search", json={"text": "red"}).status_code == 422
        assert http.put("/json-words", json=wanted).json()["text_field"] == "t"
        search = {"text": ["red", "blue"], "with_vectors": True, "with_metadata": False}
        assert http.post("/json-words/search", json=search).json() == {
            "ids": [[1], []],
            "scores": [[pytest.approx(bm25(1, 1, 1, 1, 1))], []],
            "metadata": None,
            "vectors": [[[2]], []],
        }
        http.delete("/json-words")


def test_a_folder_keeps_its_text_fields(tmp_path):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        fill(tm.create_collection("added", 2))
        before = list(
            tm.create_collection("added", 2, text_field="body", exist_ok=True).search(text="tile cache")
        )
        bare = tm.create_collection("bare", text_field="body", language="german")
        bare.upsert(range(20_000), metadata=[{"body": f"Zeile Nummer {n}"} for n in range(20_000)])
        bare.upsert(["h"], metadata=[{"body": "Die Häuser"}])
    with tilemul.embedded(data_dir=tmp_path) as tm:
        assert list(tm.collection("added").search(text="tile cache")) == before
        assert tm.collection("bare").search(text="haus 777").ids == ["h", 777]
    assert check_folder(tmp_path).findings == []


def test_a_repair_finds_the_text_field_without_the_database(tmp_path):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        bare = tm.create_collection("bare", text_field="body", language="german")
        for first in (0, 20_000):
            bare.upsert(
                range(first, first + 20_000), None, [{"body": f"Häuser {first + n}"} for n in range(20_000)]
            )
        before = list(bare.search(text="haus 777 30000"))
    for path in tmp_path.glob("tilemul.sqlite*"):
        path.unlink()
    check_folder(tmp_path, repair=True)
    with tilemul.embedded(data_dir=tmp_path) as tm:
        assert list(tm.collection("bare").search(text="haus 777 30000")) == before
