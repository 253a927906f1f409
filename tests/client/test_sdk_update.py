"""`update`, and filters on ids and substrings, as a user meets them on a server and embedded."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import numpy as np
import pytest

import tilemul

IDS = ["a", 1, "1", "ab"]
EVERY_ROW = {"$id": {"$exists": True}}


@pytest.fixture
def docs(any_tm):
    docs = any_tm.create_collection("sdk-update", 2, text_field="body")
    docs.upsert(IDS, np.ones((4, 2)), [{"body": f"word{n}", "src": {"site": "x"}} for n in range(4)])
    yield docs
    docs.drop()


def test_an_update_changes_only_its_fields_and_keeps_the_order(docs):
    values = {"at": datetime.date(2025, 3, 1), "price": Decimal("9.50"), "none": None, "src.site": "y"}
    assert docs.update(["a", "a", "missing"], set=values) == 1
    assert docs.update(IDS, where={"src.site": "x"}, set={"body": "tile"}, unset=["src.site", "absent"]) == 3
    assert docs.update(where={"$id": "ab"}, set={"body": float("nan")}) == 1
    assert docs.update([], set={"n": 1}) == 0
    hits = docs.search([1, 1])
    assert hits.ids == IDS
    assert hits.metadata == [
        {"body": "word0", "src": {"site": "y"}, "at": "2025-03-01", "price": "9.50", "none": None},
        {"body": "tile", "src": {}},
        {"body": "tile", "src": {}},
        {"src": {}},
    ]
    assert [found.ids for found in docs.search(text=["tile", "word0 word1 word3"])] == [[1, "1"], ["a"]]


def test_concurrent_updates_of_one_row_are_all_kept(docs):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda n: docs.update(["a"], set={f"f{n}": n}), range(80))) == 80
    assert len(docs.get(["a"]).metadata[0]) == 82


def test_a_bad_update_names_its_fault_and_changes_nothing(docs):
    docs.update(["ab"], set={"long": "x" * 600_000})
    before = docs.get(IDS).metadata
    for fault, arguments in [
        ("which rows", {"set": {"n": 1}}),
        ("every row", {"where": {}, "set": {"n": 1}}),
        ("every row", {"where": {"$id": {"$nin": []}}, "set": {"n": 1}}),
        ("what to change", {"ids": IDS, "set": {}}),
        ("unset must be a list", {"ids": IDS, "unset": "body"}),
        ("set must map", {"ids": IDS, "set": ["body"]}),
        ("both set and unset", {"ids": IDS, "set": {"n": 1}, "unset": ["n"]}),
        ("not finite", {"ids": IDS, "set": {"n": float("inf")}}),
        ("row 'ab' .* the limit", {"where": EVERY_ROW, "set": {"more": "x" * 600_000}}),
    ]:
        with pytest.raises(tilemul.InvalidRequestError, match=fault):
            docs.update(**arguments)
    assert docs.get(IDS).metadata == before


def test_filters_on_ids_and_substrings(docs):
    for where, ids in [
        ({"$id": 1}, [1]),
        ({"$id": {"$in": ["1", "a", "b"]}}, ["a", "1"]),
        ({"$id": {"$ne": "1", "$exists": True}}, ["a", 1, "ab"]),
        ({"$id": {"$prefix": "a"}}, ["a", "ab"]),
        ({"$id": {"$gt": "a"}}, ["ab"]),
        ({"body": {"$contains": "d2"}}, ["1"]),
        ({"body": {"$prefix": "ord"}}, []),
    ]:
        assert docs.search([1, 1], where=where).ids == ids
    with pytest.raises(tilemul.InvalidRequestError, match="every row"):
        docs.delete(where=EVERY_ROW)


def test_a_repeated_request_is_done_once(tm):
    docs = tm.create_collection("sdk-update-once", 2)
    docs.upsert(["a"], [[1, 0]])
    body, key = {"ids": ["a"], "set": {"n": 1}}, {"Idempotency-Key": "once"}
    for _ in range(2):
        reply = httpx.post(f"{tm.url}/v1/collections/{docs.name}/update", json=body, headers=key)
        assert reply.json() == {"updated": 1}
        seen = docs.get(["a"]).metadata
        docs.update(["a"], set={"n": 2})
    assert seen == [{"n": 2}]
    docs.drop()


def test_no_vector_is_written_or_packed_again(tmp_path):
    vectors = np.random.default_rng(0).standard_normal((4000, 256), np.float32)
    with tilemul.embedded(data_dir=tmp_path) as tm:
        docs = tm.create_collection("docs", 256)
        docs.upsert(range(4000), vectors)
        for _ in range(3):
            docs.search(vectors[7])
        file = max((tmp_path / "matrices").iterdir(), key=lambda path: path.stat().st_size)
        written, cache = file.stat().st_mtime_ns, tm.cache()
        for chosen in ({"ids": [7]}, {"where": EVERY_ROW}):  # as a revision, and in new labels
            docs.update(**chosen, set={"text": str(chosen) * 5})
            assert docs.search(vectors[7]).metadata[0] == {"text": str(chosen) * 5}
        assert (file.stat().st_mtime_ns, tm.cache().misses) == (written, cache.misses)
