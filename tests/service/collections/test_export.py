"""`tilemul collections export` and `update`. What `load` reads back is what was exported."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tilemul
from tests.service.test_cli import cli, offline  # noqa: F401

VALUES = [
    None,
    True,
    1,
    1.0,
    -0.0,
    2**70,
    5e-324,
    "",
    "007",
    "NaN",
    "a\n\u2028\ud83d",
    [],
    [1, "1", None],
    {},
]
IDS = [0, -(2**63), 7, "7", "", "1e3", 2**64 - 1, "\ud83d\n"]


@pytest.fixture
def run(cli, tm, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tilemul._sdk.collection.DEFAULT_PAGE_ROWS", 3)
    yield lambda line, *more: cli(f"collections {line}", *more)
    for name in ("exported", "imported"):
        with contextlib.suppress(tilemul.NotFoundError):
            tm.collection(name).drop()


def contents(docs):
    settings = docs.info().model_dump(exclude={"name", "bytes", "segments"})
    return settings, [(rows.ids, rows.vectors.tobytes(), json.dumps(rows.metadata)) for rows in docs.rows()]


@pytest.mark.parametrize("file", ["imported.parquet", "imported.jsonl"])
@pytest.mark.parametrize(
    ("ids", "dim", "dtype"),
    [
        (IDS, 3, "float32"),
        (IDS[:3], 1, "float16"),
        (IDS[3:6], 3, "bfloat16"),
        (IDS[3:], 3, "float64"),
        (IDS[6:7], 3, "int8"),
        (IDS, None, "float32"),
        ([], 3, "float16"),
    ],
)
def test_load_reads_an_export_back_unchanged(run, tm, file, ids, dim, dtype):
    docs = tm.create_collection("exported", dim, "dot", dtype, text_field="id", language="german")
    vectors = np.random.default_rng(0).normal(0, 20, (len(ids), dim or 0)).astype(docs.dtype)
    vectors[:1] = -0.0
    metadata = [
        {"id": VALUES[-n], "vector": {"a.b": VALUES}, "": VALUES[n]} if n else {} for n in range(len(ids))
    ]
    docs.upsert(ids, vectors, metadata)
    assert run(f"export exported {file} --json").json["exported"] == len(ids)
    assert run(f"load {file} --json").json["loaded"] == len(ids)
    assert contents(tm.collection("imported")) == contents(docs)


def test_an_export_is_a_plain_table_and_a_failed_one_changes_nothing(run, tm):
    docs = tm.create_collection("exported", 2)
    docs.upsert([1, 2], [[1, 0], [0, 1]], [{"n": 1}, {"n": 2}])
    assert docs.export("rows.parquet", where={"n": 2}) == 1
    for path, where, fault in [("rows.parquet", {"$no": 1}, "operator"), ("rows.csv", None, "neither")]:
        with pytest.raises(tilemul.InvalidRequestError, match=fault):
            docs.export(path, where=where)
    [(id, vector, metadata)] = pd.read_parquet("rows.parquet").values
    assert (id, vector.tolist(), metadata) == (2, [0, 1], '{"n":2}')
    docs.export("imported.jsonl")
    Path("imported.jsonl").write_bytes(Path("imported.jsonl").read_bytes()[:-5])
    assert "line 2" in run("load imported.jsonl").err
    assert "imported" not in [each.name for each in tm.collections()]


def test_a_flipped_bit_in_an_export_is_refused(run, tm):
    docs, vector = tm.create_collection("exported", 8), np.random.default_rng(0).random((1, 8), np.float32)
    docs.upsert([1], vector)
    docs.export("imported.parquet")
    file = bytearray(Path("imported.parquet").read_bytes())
    file[file.index(vector.tobytes())] ^= 1
    Path("imported.parquet").write_bytes(file)
    assert "checksum" in run("load imported.parquet").err
    with pytest.raises(tilemul.BadFileError, match="checksum"):
        tm.put(Path("imported.parquet"))


def test_update_from_the_command_line(run, tm):
    docs = tm.create_collection("exported", 1)
    docs.upsert([1, "1", 2], np.ones((3, 1)), [{"draft": True}] * 3)
    assert run("update exported --id 1 --id 2 --json --set", '{"n": 1}').json == {"updated": 2}
    assert run("update exported --unset draft --where", '{"n": 1}').out == "updated 2 rows of exported\n"
    assert docs.get([1, "1", 2]).metadata == [{"draft": True}, {"n": 1}, {"n": 1}]
