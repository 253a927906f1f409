"""`tilemul collections`, against the session's server."""

import contextlib
import datetime
import decimal
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tilemul
from tests.service.test_cli import cli, offline  # noqa: F401
from tilemul._contract.file_options import BY_CONTENT
from tilemul_workers import Reading, read_file_rows

TABLE = {
    "url": ["a", "b", "\x1b[2Jc"],
    "embedding": [[1.0, 0.0], [3.0, 4.0], [0.0, 1.0]],
    "year": [2019, None, 2024],
    "score": [float("nan"), 0.5, 1.0],
    "tags": [["x"], [], None],
    "price": [decimal.Decimal("1.50"), decimal.Decimal("2.00"), None],
    "day": [datetime.date(2024, 5, 6), None, None],
}


@pytest.fixture
def run(cli, tm, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tilemul_workers._files.arrow_files._MOST_ROWS_WITH_METADATA", 2)
    monkeypatch.setattr("tilemul_service._cli.collection_loading._BATCH_ROWS", 2)
    yield lambda line, *more: cli(f"collections {line}", *more)
    with contextlib.suppress(tilemul.NotFoundError):
        tm.collection("loaded").drop()


def write(**changes):
    pq.write_table(pa.table(TABLE | changes), "loaded.parquet")


def test_parquet_is_loaded_searched_listed_and_deleted(run, tm):
    write()
    ran = run("load loaded.parquet --id-column url --progress")
    assert (ran.code, ran.out) == (0, "loaded 3 rows into loaded, which now has 3\n"), ran.err
    assert "rows" in ran.err
    assert tm.collection("loaded").get(TABLE["url"]).metadata == [
        {"year": 2019, "tags": ["x"], "price": "1.50", "day": "2024-05-06"},
        {"score": 0.5, "tags": [], "price": "2.00"},
        {"year": 2024, "score": 1.0},
    ]
    Path("queries.csv").write_text("1,0\n0,1\n")
    found = run("search loaded queries.csv -k 1 --json --where", '{"year": {"$exists": true}}').json
    assert (found["ids"], found["scores"]) == ([["a"], ["\x1b[2Jc"]], [[1], [1]])
    assert run("search loaded --like b --threshold 0.7").out.splitlines() == [
        "QUERY  ID     SCORE  METADATA",
        '0       [2Jc  0.8    {"year": 2024, "score": 1.0}',
    ]
    assert "$near" in run("search loaded --like b --where", '{"year": {"$near": 1}}').err
    assert {"name": "loaded", "rows": 3} in [
        {"name": c["name"], "rows": c["rows"]} for c in run("ls --json").json
    ]
    assert run("rm loaded absent").code == 1
    assert run("rm loaded").out == "deleted loaded\n"
    assert "loaded" not in run("ls").out


def test_what_pandas_writes_keeps_its_ids_and_prices(run, tm):
    frame = pd.DataFrame({"embedding": TABLE["embedding"], "price": np.float32([19.99, np.nan, 0.1])})
    frame.set_axis(pd.RangeIndex(5, 11, 2, name="id")).to_parquet("loaded.parquet")
    assert run("load loaded.parquet").err == ""
    assert tm.collection("loaded").get([5, 7, 9]).metadata == [{"price": 19.99}, {}, {"price": 0.1}]
    tm.collection("loaded").drop()
    frame.set_axis(["a", "b", "c"]).to_parquet("loaded.parquet")
    assert "the ids are row numbers" in run("load loaded.parquet").err


def test_a_matrix_file_is_numbered_and_replaces_no_row_by_accident(run, tm):
    assert run("create loaded --dim 3 --metric euclidean --dtype float16 --json").json["dtype"] == "float16"
    assert run("load a.npy --name loaded --json").json["rows"] == 2
    assert "--first-id" in run("load a.npy --name loaded").err
    assert "leave out --metric" in run("load a.npy --name loaded --metric dot").err
    assert "dim is 3" in run("load b.npy --name loaded --first-id 2").err
    assert run("load a.npy --name loaded --first-id 2 --json").json["rows"] == 4
    assert run("search loaded --like 3 -k 1 --json").json == {"ids": [1], "scores": [0], "metadata": [{}]}


@pytest.mark.parametrize(
    ("changes", "flags", "named"),
    [
        ({"id": [1, 2, 1]}, "", "row 2: the id 1 repeats row 0"),
        ({"id": [1, 2, None]}, "", "ids, row 2"),
        ({"embedding": [[1.0, 0.0], [3.0, 4.0], [np.inf, 1.0]]}, "", "vectors, row 2"),
        ({"embedding": [[1.0, 0.0], [3.0, 4.0], [1.0]]}, "", "row index 2"),
        ({"embedding": [[1.0, 0.0], [3.0, 4.0], [0.5, 1.0]]}, "--dtype int8", "vectors, row 2"),
        ({"score": [1.0, 2.0, np.inf]}, "", "metadata, row 2"),
        ({"image": [b"", b"", b"\xff"]}, "", "'image' cannot be metadata: it holds bytes"),
        ({"image": [None, None, {"bytes": b"\xff"}]}, "", "'image' cannot be metadata: it holds bytes"),
        ({"day": pa.array([0, 0, 2**62], pa.timestamp("us"))}, "", "'day' cannot be metadata"),
        ({"embedding": ["[1]", "[2]", "[3]"]}, "", "'embedding' holds numbers as text"),
        ({"embedding": pa.array([[], [], []], pa.list_(pa.float32()))}, "", "hold no numbers"),
        ({"other": [[1], [2], [3]]}, "", "'embedding', 'other'"),
        ({}, "--vector-column url", "lists of numbers"),
        ({}, "--id-column uri", "no column 'uri'"),
    ],
)
def test_a_bad_file_creates_nothing(run, tm, changes, flags, named):
    write(**changes)
    ran = run(f"load loaded.parquet {flags}")
    assert ran.code == 1
    assert named in ran.err
    assert "loaded" not in [docs.name for docs in tm.collections()]


def test_a_damaged_footer_is_an_error_and_never_a_crash(tmp_path):
    pq.write_table(pa.table(TABLE), tmp_path / "whole.parquet")
    whole, rng, refused = (tmp_path / "whole.parquet").read_bytes(), random.Random(0), 0
    footer_bytes = int.from_bytes(whole[-8:-4], "little")
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[-8 - rng.randint(1, footer_bytes)] = rng.randrange(256)
        try:
            list(read_file_rows([("", damaged)], Reading(BY_CONTENT, for_collection=True, id_column="url")))
        except tilemul.InvalidRequestError:
            refused += 1
    assert refused > 50


NOTES = [
    {"id": "a", "body": "Tiles are cached", "year": 2019, "pages": 3},
    {"id": "b", "body": "a cache of tiles", "year": 2024, "pages": 3},
    {"id": "c", "body": "a tile", "year": 2019, "pages": 1},
]


@pytest.mark.parametrize("file", ["loaded.jsonl", "loaded.parquet"])
def test_rows_of_text_alone_are_loaded_and_searched(run, tm, file):
    pd.DataFrame(NOTES).to_json("loaded.jsonl", orient="records", lines=True)
    pd.DataFrame(NOTES).to_parquet("loaded.parquet")
    assert run(f"load {file} --text-field body --language english --json").json["dim"] is None
    assert run(f"load {file}").out == "loaded 3 rows into loaded, which now has 3\n"
    found = run("search loaded --json --text", "caching tiles").json
    assert (found["ids"], found["metadata"][2]) == (
        ["a", "b", "c"],
        {"body": "a tile", "year": 2019, "pages": 1},
    )
    several = run("search loaded --json --text tile --text cache --group-by year --group-size 2 --offset 1")
    assert several.json["ids"] == [["b"], ["b"]]
    assert "leave out --text-field" in run(f"load {file} --text-field year").err
    write()
    assert "have no vectors" in run("load loaded.parquet --id-column url").err
    pd.DataFrame(NOTES).to_csv("loaded.csv", index=False)
    assert "JSON Lines or Parquet" in run("load loaded.csv").err


def test_a_text_field_is_added_and_fused_with_vectors(run):
    write(body=["red", "green", "blue"])
    run("load loaded.parquet --id-column url")
    assert "no keyword index" in run("search loaded --text red").err
    assert run("create loaded --dim 2 --text-field body --exist-ok").out.split()[-1] == "body"
    found = run("search loaded --like b --text red -k 1 --with-vectors --json").json
    assert (found["ids"], found["vectors"]) == (["a"], [[1, 0]])
    Path("queries.csv").write_text("0,1\n")
    assert run("search loaded queries.csv --text green -k 1 --json").json["ids"] == [["b"]]
    assert "--text" in run("search loaded").err
