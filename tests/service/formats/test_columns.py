"""Every kind of table gives the same ids, vectors and metadata, to `put` and to `collections load`."""

import contextlib
import gzip
import json
import subprocess
import sys
import uuid
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import tilemul
from tests.service.formats.samples import dense, ipc, ipc_stream, parquet, read, saved, spark, zipped
from tests.service.test_cli import cli, offline  # noqa: F401
from tilemul._contract.errors import BadFileError, InvalidRequestError, TooLargeError

IDS, VECTORS, TAGS = [101, 102], [[0.5, 1.5], [2.5, -1]], [{"tag": "Größe"}, {}]
LISTS = {"id": IDS, "tag": ["Größe", None], "embedding": VECTORS}
SPREAD = {"id": IDS, "tag": ["Größe", None], "e0": [0.5, 2.5], "e1": [1.5, -1]}
RECORDS = [{"id": 101, "tag": "Größe", "embedding": [0.5, 1.5]}, {"embedding": [2.5, -1], "id": 102}]
CSV = "id,tag,e0,e1\n101,Größe,0.5,1.5\n102,,2.5,-1\n"


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def row(columns, at):
    return pa.table(columns)[at : at + 1]


TAGGED = {
    "csv": CSV,
    "csv from excel": ("Export\n" + CSV)
    .replace(",", ";")
    .replace(".", ",")
    .replace("\n", "\r\n")
    .encode("cp1252"),
    "csv in quotes": pd.DataFrame(SPREAD).to_csv(index=False, quoting=1),
    "csv with padding": CSV.replace(",", " , "),
    "tsv in utf-16, with its ids last": "e0\te1\ttag\tID\n0.5\t1.5\tGröße\t101\n2.5\t-1\t\t102\n".encode(
        "utf-16"
    ),
    "csv, gzipped": gzip.compress(CSV.encode()),
    "json lines": json_lines(RECORDS),
    "json lines from windows": ("\n" + json_lines(RECORDS)).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "json lines, gzipped": gzip.compress(json_lines(RECORDS).encode()),
    "json lines of numbers": json_lines(
        [{"id": 101, "tag": "Größe", "x": 0.5, "y": 1.5}, {"id": 102, "x": 2.5, "y": -1}]
    ),
    "json records": json.dumps(RECORDS, indent=2),
    "json records under data": json.dumps({"object": "list", "data": RECORDS}),
    "parquet": parquet(LISTS),
    "parquet, gzipped": gzip.compress(parquet(LISTS)),
    "parquet, a number a column": parquet(SPREAD),
    "parquet with ids in the index": saved(pd.DataFrame(SPREAD).set_index("id").to_parquet),
    "parquet from spark": parquet(
        LISTS | {"embedding": spark((1, None, None, VECTORS[0]), (0, 2, [1, 0], [-1, 2.5]))}
    ),
    "parts in a zip archive": zipped(
        {
            "t/part.10.parquet": parquet(row(LISTS, 1)),
            "t/part.9.parquet": parquet(row(LISTS, 0)),
            "t/_SUCCESS": b"",
        }
    ),
    "arrow file": ipc(LISTS, compression="uncompressed"),
    "arrow file in lz4, a number a column": ipc(SPREAD, compression="lz4"),
    "arrow file in zstd, with a dictionary": ipc(
        LISTS | {"tag": pa.array(LISTS["tag"]).dictionary_encode()}, compression="zstd"
    ),
    "arrow file with ids in the index": saved(pd.DataFrame(LISTS).set_index("id").to_feather),
    "arrow stream with a dictionary of views, as polars writes it": ipc_stream(
        LISTS | {"tag": pa.DictionaryArray.from_arrays([0, None], pa.array(["Größe"], pa.string_view()))}
    ),
    "arrow stream": ipc_stream(LISTS),
}
BARE = {
    "csv of numbers only": "id,e0,e1\n101,0.5,1.5\n102,2.5,-1\n",
    "word2vec of numbers": "2 2\n101 0.5 1.5\n102 2.5 -1\n",
    "r": '"V1" "V2"\n"101" 0.5 1.5\n"102" 2.5 -1\n',
    "npz": saved(np.savez, vectors=VECTORS, ids=IDS),
    "npz of columns": saved(np.savez_compressed, id=IDS, x=[0.5, 2.5], y=[1.5, -1], version=3),
    "safetensors": safetensors.numpy.save({"ids": np.array(IDS), "x": np.float32(VECTORS)}),
    "json arrays": json.dumps({"model": "m", "ids": IDS, "embeddings": VECTORS, "data": None, "used": ["a"]}),
    "json with ids beside data": json.dumps({"ids": IDS, "data": VECTORS}),
    "json columns": json.dumps({"id": IDS, "e0": [0.5, 2.5], "e1": [1.5, -1]}),
    "json as pandas splits it": pd.DataFrame(SPREAD).drop(columns="tag").to_json(orient="split"),
}
FILES = TAGGED | BARE


@pytest.fixture
def load(cli, tm):  # noqa: F811
    """Loads a file, and returns the collection's ids, vectors and metadata, or else the error."""

    def load(file, flags=""):
        if not isinstance(file, Path):
            Path("table").write_bytes(file.encode() if isinstance(file, str) else file)
        ran = cli(
            "collections load --name columns",
            str(file if isinstance(file, Path) else "table"),
            *flags.split(),
        )
        if ran.code:
            assert "columns" not in [docs.name for docs in tm.collections()]
            return ran.err
        [rows] = tm.collection("columns").rows()
        tm.collection("columns").drop()
        return list(rows.ids), rows.vectors.tolist(), rows.metadata

    yield load
    with contextlib.suppress(tilemul.NotFoundError):
        tm.collection("columns").drop()


@pytest.mark.parametrize("name", FILES)
def test_put_and_load_agree(name, load, tm, server):
    assert load(FILES[name]) == (IDS, VECTORS, TAGS if name in TAGGED else [{}, {}])
    assert tm.put(Path("table")).download().tolist() == VECTORS
    eye, form = tm.put(np.eye(2)), {"Content-Type": "application/x-www-form-urlencoded"}
    content = Path("table").read_bytes()
    reply = httpx.post(f"{server.url}/v1/matmul?b={eye.id}", content=content, headers=form, trust_env=False)
    assert dense(reply.raise_for_status().content).tolist() == VECTORS


def test_one_line_of_json_lines_and_lines_of_bare_vectors(load):
    line = '{"id": "a", "embedding": [0.5, 1.5]}'
    assert dense(line).tolist() == [[0.5, 1.5]]
    assert load(line) == (["a"], [[0.5, 1.5]], [{}])
    assert dense(json_lines(VECTORS)).tolist() == VECTORS


def test_json_lines_keep_their_values_as_they_are(load):
    wide = [0.123456789012345] * 9000  # a line of more than 128 KiB is parsed in pieces
    fields = [{"at": "2025-03-01", "n": 1, "m": {"a": [1]}}, {"n": "one"}] * 40 + [{"late": 2.5}]
    ids = ["2025-03-01", 2**64 - 1, *range(79)]
    records = [{"id": id, "v": [1, 2], **more} for id, more in zip(ids, fields, strict=True)]
    assert load(json_lines(records)) == (ids, [[1, 2]] * 81, fields)
    for dump in (json_lines, json.dumps):
        assert dense(dump([{"id": 1, "v": wide}] * 2)).tolist() == [wide] * 2
    assert dense(json_lines([{"v": [2**63 - 1]}, {"v": [1]}]), "int64").tolist() == [[2**63 - 1], [1]]


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7"],
        ["a", "7"],
        [2**53 + 1, 2**64 - 1],
        [str(uuid.UUID(int=n << 120)) for n in (18, 52)],
        ["2025-03-01", "2025-03-02"],
        ["#1", "n/a"],
        ['say "a", b', "1,5"],
    ],
)
def test_a_csv_file_keeps_its_ids_exactly(ids, load):
    text = pd.DataFrame(VECTORS, pd.Index(ids, name="id"), ["e0", "e1"]).to_csv()
    assert load(text) == (ids, VECTORS, [{}, {}])
    assert load(text + "\n# a remark\n") == (ids, VECTORS, [{}, {}])
    assert load(text.replace("0.5", "5D-1")) == (ids, VECTORS, [{}, {}])  # read a cell at a time
    assert dense(text).tolist() == VECTORS


def test_arrays_of_text_and_times_beside_the_vectors(load):
    days = np.array(["2025-03-01", "NaT"], "datetime64[D]")
    file = saved(
        np.savez, ids=["a", "猫"], x=np.float16(VECTORS), day=days, kind=np.array([b"u", b"v"]), mean=[[1, 2]]
    )
    expected = (["a", "猫"], VECTORS, [{"day": "2025-03-01", "kind": "u"}, {"kind": "v"}])
    assert load(file) == expected
    assert dense(file).dtype == np.float16
    assert load(file, "--id-column kind --metadata-column ids") == (
        ["u", "v"],
        VECTORS,
        [{"ids": "a"}, {"ids": "猫"}],
    )
    assert "'ids': 3" in load(saved(np.savez, ids=[1, 2, 3], x=VECTORS))


@pytest.mark.parametrize(
    "write",
    [
        lambda frame: frame.to_csv(index=False),
        parquet,
        ipc,
        lambda frame: frame.to_json(orient="records", lines=True),
    ],
)
def test_columns_of_numbers_that_are_no_part_of_the_vectors(write, load):
    frame = pd.DataFrame(
        {"doc": [7, 3], "user_id": [5, 5], "year": [2019, 2024], "e0": [0.5, 2.5], "e1": [1.5, -1]}
    )
    assert "'doc' may be metadata" in load(write(frame))
    named = load(write(frame), "--id-column doc --metadata-column year")
    assert named == ([7, 3], VECTORS, [{"year": 2019}, {"year": 2024}])
    file = write(frame.drop(columns=["doc", "year"]))
    assert load(file) == ([0, 1], VECTORS, [{"user_id": 5}] * 2)
    assert read(file).notes[-1] == "skipped the column 'user_id'"
    assert dense(file, index_column=False).shape == (2, 3)
    assert dense(file, tensor="user_id").tolist() == [[5], [5]]
    assert dense(write(frame[["user_id"]])).tolist() == [[5], [5]]


def test_cells_of_a_csv_file_as_metadata(load):
    text = "id;ok;n;zip;at;e0;e1\n1;TRUE;2,5;01234;2025-03-01 12:00;0,5;1,5\n2;false;NA;99999;;2,5;-1\n"
    assert load(text, " ".join(f"--metadata-column {name}" for name in ("ok", "n", "zip", "at")))[2] == [
        {"ok": True, "n": 2.5, "zip": "01234", "at": "2025-03-01 12:00"},
        {"ok": False, "zip": 99999},
    ]


@pytest.mark.parametrize("block_characters", [1, 7, 40, 1 << 18])
def test_text_that_goes_on_over_several_lines(load, monkeypatch, block_characters):
    monkeypatch.setattr("tilemul_workers._files.text._BLOCK_CHARACTERS", block_characters)
    texts = ['Step 1.5\nOne,\n\n"two"\n# 3,4', 'a 5" disk', "\n9,x,1,2\n", 'end "', "plain"]
    frame = pd.DataFrame({"id": range(5), "text": texts, "e0": 0.5, "e1": 1.5})
    for file in (frame.to_csv(index=False), frame.to_csv(index=False, sep="\t", quoting=1)):
        assert load(file) == (list(range(5)), [[0.5, 1.5]] * 5, [{"text": text} for text in texts])


@pytest.mark.parametrize("day", ["01/03/2025", "3/1/2025", "01.03.2025", "2025/03/01", "1 Mar 2025"])
def test_dates_as_people_write_them_and_ids_that_became_floats(day, load):
    assert load(f"id,day,e0,e1\n101.0,{day},0.5,1.5\n102.0,{day},2.5,-1\n") == (
        IDS,
        VECTORS,
        [{"day": day}] * 2,
    )


def test_ids_can_be_declined(load):
    assert "repeats row 0" in load("id,x\n7,1\n7,2\n")
    assert load("id,x\n7,1\n7,2\n", "--id-column= --first-id 5") == ([5, 6], [[1], [2]], [{"id": 7}] * 2)


MARKS = [
    "the",
    ",",
    "(",
    '"',
    ".",
    "-",
    "?",
    "[",
    "{",
    "]",
    ")",
    "'",
    "''",
    '""',
    '"the"',
    ";",
    "|",
    ":",
    "#",
    "%",
    "$",
]


@pytest.mark.parametrize("first", range(len(MARKS)))
@pytest.mark.parametrize("top", ["", "4 2\n"])
def test_words_that_are_marks(first, top):
    words = (MARKS * 2)[first : first + 4]
    text = top + "".join(f"{word} {2 * n}.5 {2 * n + 1}.5\n" for n, word in enumerate(words))
    assert dense(text).tolist() == [[0.5, 1.5], [2.5, 3.5], [4.5, 5.5], [6.5, 7.5]]


def test_words_are_the_ids(load):
    words = [*MARKS, '"in', ',"', 'out"', "2008", "a\u00a0b"]
    assert load("".join(f"{word} 0.5 1.5\n" for word in words))[0] == words


@pytest.mark.parametrize("cell", ["(1.5)", "(1)", "($1.50)", '"(1,234.50)"', "( 1.5 )", "(1.5%)"])
@pytest.mark.parametrize(
    "form", ["x,y\n0.5,1.25\n{},0.25\n", "x,y\n{0},1.25\n{0},0.25\n", "x;y\n1;2\n0.25;{}\n"]
)
def test_an_accountants_negative_number_is_shown(cell, form):
    with pytest.raises(BadFileError, match=r"line \d, column \d: '\(.*\)' is not a number"):
        read(form.format(cell))


def test_a_folder_of_parts(load, any_tm, tmp_path, cli, tm):  # noqa: F811
    folder = tmp_path / "table.parquet"
    pq.write_to_dataset(
        pa.table(LISTS | {"year": [2019, 2024], "site": ["a b", None]}), folder, ["year", "site"]
    )
    pq.write_table(pa.table(LISTS)[:0], folder / "part-0.parquet")
    for name in ("_SUCCESS", ".part-0.parquet.crc", "README.md"):
        (folder / name).write_text("not data")
    assert load(folder) == (IDS, VECTORS, [{"year": 2019, "site": "a b", "tag": "Größe"}, {"year": 2024}])
    assert any_tm.put(folder).download().tolist() == VECTORS
    assert cli("put --json", str(folder)).json["id"] == tm.put(np.array(VECTORS)).id


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("part-1.parquet", parquet(SPREAD)[:-9], "in 'part-1.parquet', the Parquet file is truncated"),
        ("part-1.parquet", b"", "is empty"),
        ("part-1.parquet", parquet(dict(reversed(SPREAD.items()))), "in 'e1', 'e0', unlike"),
        ("part-1.parquet", parquet(SPREAD | {"e2": [1.0, 2.0]}), "3 float64 numbers"),
        ("_delta_log/0.json", b"{}", "keeps old versions"),
    ],
    ids=range(5),
)
def test_parts_that_do_not_make_one_table(name, content, cause, load, tm, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / "part-0.parquet").write_bytes(parquet(SPREAD))
    (folder / name).write_bytes(content)
    assert cause in load(folder)
    with pytest.raises(BadFileError, match=cause):
        tm.put(folder)


def test_nanosecond_times_are_loaded_without_pandas(tm, server, tmp_path):
    times = pa.array([1_740_830_400_000_000_001, None], pa.timestamp("ns", "UTC"))
    (tmp_path / "times").write_bytes(parquet({"id": IDS, "v": VECTORS, "at": times}))
    (tmp_path / "pandas.py").write_text("raise ImportError('not installed')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from tilemul_service._cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", code, "collections", "load", tmp_path / "times", "--url", server.url],
        check=True,
    )
    assert tm.collection("times").get(IDS).metadata == [{"at": "2025-03-01T12:00:00.000000001Z"}, {}]
    tm.collection("times").drop()


def test_an_arrow_file_is_read_by_its_footer():
    file = ipc(LISTS)  # Polars leaves out what stands before the first copy of the schema
    assert dense(file[:8] + bytes(8) + file[16:]).tolist() == VECTORS


def test_a_flipped_bit_in_a_page_with_a_checksum_is_refused(load):
    file = bytearray(parquet(LISTS, write_page_checksum=True, compression="none", use_dictionary=False))
    file[file.index(np.float64(VECTORS).tobytes()) + 7] ^= 0x40
    assert "checksum" in load(bytes(file))
    with pytest.raises(BadFileError, match="checksum"):
        read(bytes(file))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (json_lines([{"v": [1, 2]}, {"v": [3]}]), r"v is ragged: \[1\] has length 1"),
        (json_lines([{"v": [1, 2]}, {"w": "a"}]), r"v is ragged: \[1\] is not a list"),
        (json_lines([{"v": [1, 2]}, {"v": [3, None]}]), r"v\[1\]\[1\] is null"),
        (json_lines([{"v": ["n/a", 2]}, {"v": [3, 4]}]), r"v\[0\]\[0\] is the text 'n/a'"),
        (json_lines([{"v": ["1", "2"]}] * 2), "'v' holds numbers as text"),
        (json_lines([{"x": 1, "y": 2}, {"x": 3}]), r"\[1\]\[1\] is null"),
        (json_lines([{"n": 1, "v": "[1, 2]"}] * 2), "'v' holds numbers as text"),
        (json_lines([{"v": [1], "w": [2]}] * 2), "pick one with `tensor`: 'v', 'w'"),
        (json_lines(RECORDS * 2)[:-9], "line 4 is not valid JSON"),
        (ipc(LISTS)[:-20], "Arrow file is truncated"),
        (ipc_stream(LISTS)[:-20], "Arrow file is truncated"),
        (parquet({"v": spark((0, 2, [2], [1]))}), "damaged"),
        (parquet({"v": spark((0, 2, [-1], [1]))}), "damaged"),
        (zipped({"part-0": zipped({"part-0": zipped({"part-0": b"1"})})}), "archives within archives"),
    ],
    ids=range(14),
)
def test_faults_are_named(file, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        read(file)


def test_text_that_does_not_decode_spoils_no_id(load, monkeypatch):
    monkeypatch.setattr("tilemul_workers._files.text.CHUNK_BYTES", 8)
    assert "save it as UTF-8" in load(CSV.encode("cp1252"))


def test_what_a_small_file_would_inflate_to_is_refused_first(monkeypatch):
    monkeypatch.setattr("tilemul_workers._files.reading._memory_bytes", lambda: 1 << 20)
    monkeypatch.delattr("tilemul_workers._files.arrow_files._numbers")
    for file in (
        ipc({"x": np.zeros(100_000)}, compression="zstd", chunksize=100_000),
        parquet({"v": spark((0, 10**9, [], []))}),
    ):
        with pytest.raises(TooLargeError, match="of memory"):
            read(file)
