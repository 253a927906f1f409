"""The bodies of collections' requests and replies, there and back."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tilemul import InvalidRequestError
from tilemul._contract.collections import CollectionSettings, metadata_texts
from tilemul._contract.wire import (
    collection_decoding as decoding,
    collection_encoding as encoding,
    collection_replies as replies,
)

IDS = [1, "1", 'a,\n"b', "", "é\0", -(2**63)]
METADATA = [
    {"n": 2**64 + 1, "x": 1.0},
    {},
    {"text": "NaN\nInfinity"},
    {"l": [1, {"a": None}]},
    {},
    {"": True},
]
VECTORS = np.arange(12, dtype=np.float32).reshape(6, 2)


def as_json(**members):
    return json.dumps(members).encode()


@pytest.mark.parametrize(
    "body",
    [
        bytes(encoding.encode_upsert(IDS, VECTORS.astype(np.float64), metadata_texts(METADATA))),
        as_json(ids=IDS, vectors=VECTORS.tolist(), metadata=[item or None for item in METADATA]),
        safetensors.numpy.save(
            {"vectors": VECTORS}, {"options": json.dumps({"ids": IDS, "metadata": METADATA})}
        ),
    ],
    ids=["ours", "json", "safetensors"],
)
def test_an_upsert_arrives_as_it_was_sent(body):
    upsert = decoding.decode_upsert(body, 2, "float32")
    assert upsert.ids == IDS
    assert repr([json.loads(text) for text in upsert.texts]) == repr(METADATA)
    np.testing.assert_array_equal(upsert.vectors, VECTORS, strict=True)


def test_plain_metadata_is_checked_in_bulk(monkeypatch):
    rows = [{"n": n, "text": "x" * n} for n in range(300)]
    with pytest.raises(InvalidRequestError, match="row 307"):
        metadata_texts([*rows, {"n": float("inf")}], first_row=7)
    monkeypatch.setattr("tilemul._contract.collections._checked_text", None)
    assert list(map(json.loads, metadata_texts(rows))) == rows


def test_long_json_is_read_in_spans():
    ids, vectors = list(range(3)), np.arange(60_000.0).reshape(3, -1)
    metadata = [{"tags": list(range(30_000))}, {f"f{n}": n for n in range(20_000)}, {}]
    upsert = decoding.decode_upsert(
        as_json(ids=ids, vectors=vectors.tolist(), metadata=metadata), 20_000, "float64"
    )
    assert (upsert.ids, list(map(json.loads, upsert.texts))) == (ids, metadata)
    np.testing.assert_array_equal(upsert.vectors, vectors)
    where = {"a": {"$in": list(range(50_000))}}
    search = decoding.decode_search(
        as_json(queries=vectors[0].tolist(), where=where), CollectionSettings(dim=20_000)
    )
    assert (search.where, search.single, search.queries.dtype) == (where, True, np.float32)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"ids": ["a", "a"]}, "row 1: the id 'a' repeats row 0"),
        ({"ids": ["a", True]}, "ids, row 1"),
        ({"ids": ["a", 1.0]}, "ids, row 1"),
        ({"ids": [0, 2**64]}, "ids, row 1"),
        ({"ids": ["a", "é" * 2049]}, "ids, row 1"),
        ({"ids": "ab"}, "ids must be a list"),
        ({"ids": list(range(100_001))}, "100,000"),
        ({"ids": ["a"]}, "row 1 has no id"),
        ({"vectors": [[1, 2], [3]]}, "vectors, row 1: it has 1 numbers"),
        ({"vectors": [[1, 2], [3, "4"]]}, "vectors, row 1"),
        ({"vectors": [[1, 2], [3, None]]}, "vectors, row 1"),
        ({"vectors": [[1, 2], [3, [4]]]}, "vectors, row 1"),
        ({"vectors": [[1, 2], [3, 10**400]]}, "vectors, row 1"),
        ({"vectors": [[1, 2], [3, float("nan")]]}, "vectors, row 1: nan in column 1"),
        ({"vectors": [[1, 2], [3, 1e39]]}, "vectors, row 1: it holds 1e+39"),
        ({"vectors": None}, "lacks the member 'vectors'"),
        ({"metadata": [{}]}, "row 1 has no metadata"),
        ({"metadata": [{}, []]}, "metadata, row 1"),
        ({"metadata": [{}, {"a": [float("inf")]}]}, "metadata, row 1"),
        ({"metadata": [{}, {"a": "x" * 2**20}]}, "metadata, row 1"),
        ({"metadata": [{}, {"a": json.loads("[" * 32 + "]" * 32)}]}, "metadata, row 1"),
        ({"metdata": []}, "unknown member 'metdata'"),
    ],
)
def test_a_bad_upsert_is_refused_by_its_row(change, named):
    with pytest.raises(InvalidRequestError) as refusal:
        decoding.decode_upsert(
            as_json(**{"ids": ["a", "b"], "vectors": [[1, 2], [3, 4]], **change}), 2, "float32"
        )
    assert named in str(refusal.value)


@pytest.mark.parametrize("line", [b'{"a":1e999}', b"{},{}", b"3", b'{"a":"\xff"}'])
def test_a_bad_line_of_metadata_is_refused(line):
    with pytest.raises(InvalidRequestError, match="metadata, row 1"):
        decoding.decode_upsert(
            bytes(encoding.encode_upsert([1, 2], VECTORS[:2], [b"{}", line])), 2, "float32"
        )


@pytest.mark.parametrize(
    "change",
    [{"k": 0}, {"k": True}, {"k": 1.5}, {"threshold": "1"}, {"exclude": ["a"]}, {"with_metadata": 0}],
    ids=str,
)
def test_a_bad_search_is_refused_by_its_member(change):
    with pytest.raises(InvalidRequestError, match=f"^{min(change)} must"):
        decoding.decode_search(as_json(queries=[[1, 2]], **change), CollectionSettings(dim=2))


@pytest.mark.parametrize("body", [b"", b"{}", b'{"where":{}}', b'{"ids":null}', b'{"ids":[1],"where":{}}'])
def test_a_delete_must_say_which_rows(body):
    with pytest.raises(InvalidRequestError, match="which rows"):
        decoding.decode_delete(body)


@pytest.mark.parametrize("ids", [IDS, list(range(6)), []])
def test_replies_say_the_same_in_both_forms(ids):
    vectors, metadata = VECTORS[: len(ids)], METADATA[: len(ids)]
    texts, scores, counts = metadata_texts(metadata), vectors[:, 0], [0, len(ids)]
    rows, next = replies.decode_rows(bytes(replies.encode_rows(ids, vectors, texts, "7", binary=True)))
    expected = {"ids": ids, "vectors": vectors.tolist(), "metadata": metadata, "next": "7"}
    assert [rows.ids, rows.vectors.tolist(), rows.metadata, next] == list(expected.values())
    assert json.loads(bytes(replies.encode_rows(ids, vectors, texts, "7", binary=False))) == expected

    id_texts = [json.dumps(id).encode() for id in ids]
    none, every = replies.decode_hits(
        bytes(replies.encode_hits(id_texts, scores, texts, counts, binary=True))
    )
    assert (none.ids, every.ids, every.scores.tolist(), every.metadata) == (
        [],
        ids,
        scores.tolist(),
        metadata,
    )
    several = json.loads(bytes(replies.encode_hits(id_texts, scores, texts, counts, binary=False)))
    assert several == {"ids": [[], ids], "scores": [[], scores.tolist()], "metadata": [[], metadata]}
    single = json.loads(bytes(replies.encode_hits(id_texts, scores, None, None, binary=False)))
    assert single == {"ids": ids, "scores": scores.tolist(), "metadata": None}
