"""The routes of collections in plain JSON, against the session's server."""

import jsonschema
import numpy as np
import pytest

import tilemul
from tests.library.collections.stores import Model
from tests.wire import connect, metric, problem

PATH = "/v1/collections/routes"


@pytest.fixture
def http(server):
    with connect(server) as http:
        assert http.put(PATH, json={"dim": 2, "metric": "dot"}).status_code == 201
        yield http
        assert http.delete(PATH).status_code == 204
        problem(http.post(f"{PATH}/count"), 404, "not-found")


def post(http, route, **body):
    reply = http.post(f"{PATH}/{route}", json=body)
    assert reply.is_success, reply.text
    return reply.json()


def test_a_random_walk_through_http(http, tm):
    dice, model, searches = np.random.default_rng(0), Model(), metric(http, "collection_searches_total")
    for step in range(20):
        ids = dice.choice(900, dice.choice([1, 5, 600]), replace=False).tolist()
        if step % 3 == 2:
            assert post(http, "delete", ids=ids) == {"deleted": model.delete(ids)}
        else:
            vectors, metadata = dice.standard_normal((len(ids), 2), np.float32), [{"n": id} for id in ids]
            post(http, "upsert", ids=ids, vectors=vectors.tolist(), metadata=metadata)
            model.upsert(ids, vectors, metadata)
        query = dice.standard_normal(2, np.float32)
        found = post(http, "search", queries=query.tolist(), where={"n": {"$lt": 500}})
        expected = model.best(tm.topk, query, [id for id in model if id < 500], 10)
        assert (found["ids"], np.float32(found["scores"]).tobytes()) == expected
    assert post(http, "rows")["ids"] == list(model)
    assert metric(http, "collection_searches_total") == searches + 20
    assert metric(http, "collection_rows") >= http.get(PATH).json()["rows"] == len(model)


@pytest.mark.parametrize("where", [None, {"odd": True}])
def test_a_search_that_comes_again_sees_every_change(server, http, tm, where):
    vectors, model = np.random.default_rng(0).standard_normal((50, 2), np.float32), Model()

    def repeat(docs):
        found = [docs.search(query, 3, where=where) for query in vectors[:6]]
        ids = [id for id in model if not where or id % 2]
        expected = [model.best(tm.topk, query, ids, 3) for query in vectors[:6]]
        assert [(hits.ids, hits.scores.tobytes()) for hits in found] == expected
        assert found[-1].metadata == [model[id][1] for id in found[-1].ids]

    with tilemul.Client(server.url) as own:
        docs = own.collection("routes")
        for ids, scale in ((range(50), 1), (range(5, 15), 9)):
            rows = list(ids), scale * vectors[: len(ids)], [{"odd": id % 2 == 1} for id in ids]
            docs.upsert(*rows)
            model.upsert(*rows)
            repeat(docs)
        assert docs.delete(range(12)) == model.delete(range(12))
        repeat(docs)
        with pytest.raises(tilemul.InvalidRequestError, match="not finite"):
            docs.search(np.float32([1, np.nan]), 3, where=where)
        docs.drop()
        own.create_collection("routes", 3)
        with pytest.raises(tilemul.InvalidRequestError, match="dim is 3"):
            docs.search(vectors[0], 3, where=where)


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("upsert", {"ids": [1, 2], "vectors": [[0, 0], [0]]}, "row 1"),
        ("upsert", {"ids": [1, 2], "vectors": [[0, 0]]}, "row 1"),
        ("upsert", {"ids": [1, 1], "vectors": [[0, 0], [0, 0]]}, "row 1"),
        ("upsert", {"ids": [1, 2], "vectors": [[0, 0], [0, 1e39]]}, "row 1"),
        ("upsert", {"ids": [1, 2], "vectors": [[0, 0], [0, 0]], "metadata": [{}, 5]}, "row 1"),
        ("delete", {"ids": [1], "where": {"n": {"$near": 1}}}, "$near"),
        ("delete", {"where": {}}, "where"),
        ("delete", {"where": {"$and": [{}, {"$or": [{"n": 1}, {}]}]}}, "every row"),
        ("rows", {"after": "-1"}, "after"),
    ],
)
def test_bad_input_changes_nothing(http, route, body, named):
    post(http, "upsert", ids=[1], vectors=[[3, 4]], metadata=[{"n": 1}])
    before = post(http, "rows"), http.get(PATH).json()
    assert named in problem(http.post(f"{PATH}/{route}", json=body), 422, "invalid-request")
    assert (post(http, "rows"), http.get(PATH).json()) == before


def test_each_example_is_served_and_its_reply_fits_the_description(http):
    document = http.get("/openapi.json").json()
    for route in ("search", "upsert", "search", "get", "rows", "count", "matrix", "delete"):
        described = document["paths"][f"/v1/collections/{{name}}/{route}"]["post"]
        request = described["requestBody"]["content"]["application/json"]
        jsonschema.validate(request["schema"], request["example"])
        reply = http.post(f"{PATH}/{route}", json=request["example"])
        schema = described["responses"][str(reply.status_code)]["content"]["application/json"]["schema"]
        jsonschema.validate(schema | {"components": document["components"]}, reply.json())
    assert http.delete("/v1/matrices/corpus").status_code == 204
