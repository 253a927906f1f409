"""A data folder of each format, written out literally. Later releases must open them: never edit them."""

import contextlib
import json
import shutil
import sqlite3
import struct
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest
from blake3 import blake3

import tilemul
from tests.library.collections import stores
from tests.library.damage.folders import digests
from tests.servers import local_server
from tests.wire import array_of, connect, ended, submit
from tilemul_service._jobs.ledger import Ledger
from tilemul_workers._check.folder import check_folder
from tilemul_workers._store.content_files import FileContents
from tilemul_workers._store.folder import open_folder
from tilemul_workers._store.matrices import Matrices

DENSE = "47253e6a19ceee253222b1a40ece153fea6e9e7450bc92d4e7b7bb313b3d678d"
SPARSE = "ca2c3c93e6d85cbfa08289ecba6b5181aa19c090eaf858bcbb19609ecf029dc3"


def safetensors(header, data):
    return struct.pack("<Q", 504) + header.ljust(504) + data


FILES = {
    f"matrices/b3-{DENSE}.safetensors": safetensors(
        b'{"matrix":{"dtype":"I8","shape":[2,2],"data_offsets":[0,4]}}', b"\1\2\3\4"
    ),
    f"matrices/b3-{SPARSE}.safetensors": safetensors(
        b'{"matrix.indptr":{"dtype":"I64","shape":[2],"data_offsets":[0,16]},'
        b'"matrix.shape":{"dtype":"I64","shape":[2],"data_offsets":[16,32]},'
        b'"matrix.indices":{"dtype":"I32","shape":[1],"data_offsets":[32,36]},'
        b'"matrix.data":{"dtype":"I8","shape":[1],"data_offsets":[36,37]}}',
        struct.pack("<4qib", 0, 1, 1, 3, 2, 7),
    ),
    "jobs/done.result": safetensors(
        b'{"result":{"dtype":"I32","shape":[1,2],"data_offsets":[0,8]}}', struct.pack("<2i", 23, 34)
    ),
    "jobs/todo.request": safetensors(
        rb'{"__metadata__":{"options":"{\"clamp\":[0,null],\"b\":\"b3:%s\"}"},'
        b'"a":{"dtype":"I8","shape":[1,2],"data_offsets":[0,2]}}' % DENSE.encode(),
        b"\5\6",
    ),
}


def record(id, key, result_digest=None, **ending):
    job = {
        "id": id,
        "state": "queued",
        "progress": 0,
        "created": "2026-01-01T00:00:00Z",
        **dict.fromkeys(["started", "finished", "expires", "error", "a_id", "stored"]),
        "outputs": {"result": {"shape": [1, 2], "dtype": "int32"}},
        "b_id": f"b3:{DENSE}",
    }
    return json.dumps(
        {
            "job": job | ending,
            "submission": {"idempotency_key": key, "fingerprint": "f", "in_json": False},
            "request_digest": blake3(FILES["jobs/todo.request"]).hexdigest(),
            "is_short": True,
            "attempts": 1,
            "result_digest": result_digest,
        }
    )


DONE = record(
    "done",
    "key-1",
    blake3(FILES["jobs/done.result"]).hexdigest(),
    state="succeeded",
    finished="2026-01-01T00:00:01Z",
    expires="2999-01-01T00:00:00Z",
)
SQL = f"""
CREATE TABLE matrices (
    id TEXT PRIMARY KEY, shape TEXT NOT NULL, dtype TEXT NOT NULL, sparse INTEGER NOT NULL,
    nbytes INTEGER NOT NULL, created REAL NOT NULL, used REAL NOT NULL, kept INTEGER NOT NULL
);
CREATE TABLE names (name TEXT PRIMARY KEY, id TEXT NOT NULL REFERENCES matrices);
CREATE INDEX names_by_id ON names (id);
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, idempotency_key TEXT UNIQUE,
    expires REAL, finished REAL, record TEXT NOT NULL, trace TEXT
);
CREATE INDEX jobs_by_finished ON jobs (finished);
CREATE INDEX jobs_by_expires ON jobs (expires);
INSERT INTO matrices VALUES ('b3:{DENSE}', '[2, 2]', 'int8', 0, 4, 1767225600, 1767225600, 0);
INSERT INTO matrices VALUES ('b3:{SPARSE}', '[1, 3]', 'int8', 1, 21, 1767225600, 1767225600, 1);
INSERT INTO names VALUES ('w', 'b3:{DENSE}');
INSERT INTO jobs VALUES (1, 'done', 'key-1', 32472144000, 1767225601, '{DONE}', '{{"traceEvents":[]}}');
INSERT INTO jobs VALUES (2, 'todo', 'key-2', NULL, NULL, '{record("todo", "key-2")}', NULL);
PRAGMA user_version = 1;
"""


VECTORS = "576e782bc54c37479bfe4c9eb8b72ae3cdcdd0272b9046ef8cf6510815c9c914"
LABELS = "fcdf88e1379d911a86fee0a9162829eec39ea695db05313eb6992e33f3a76a65"
FILES_2 = FILES | {
    f"matrices/b3-{VECTORS}.safetensors": safetensors(
        b'{"matrix":{"dtype":"I8","shape":[3,2],"data_offsets":[0,6]}}', b"\1\2\3\4\5\6"
    ),
    f"matrices/b3-{LABELS}.safetensors": safetensors(
        b'{"matrix":{"dtype":"U8","shape":[53],"data_offsets":[0,53]}}',
        struct.pack("<3q", 0, 1, 3) + b'"a"\n7\n"7"\n{}\n{"n":1}\n{"n":2}\n',
    ),
}
SQL_2 = f"""{SQL}
CREATE TABLE collections (
    number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, dim INTEGER NOT NULL,
    metric TEXT NOT NULL, dtype TEXT NOT NULL, created REAL NOT NULL
);
CREATE TABLE segments (
    collection INTEGER NOT NULL REFERENCES collections, serial INTEGER NOT NULL, rows INTEGER NOT NULL,
    vectors TEXT NOT NULL, labels TEXT NOT NULL, PRIMARY KEY (collection, serial)
) WITHOUT ROWID;
CREATE TABLE tail (
    collection INTEGER NOT NULL REFERENCES collections, serial INTEGER NOT NULL, rows INTEGER NOT NULL,
    vectors BLOB NOT NULL, labels BLOB NOT NULL, PRIMARY KEY (collection, serial)
);
CREATE TABLE dead (
    collection INTEGER NOT NULL REFERENCES collections, serial INTEGER NOT NULL,
    PRIMARY KEY (collection, serial)
) WITHOUT ROWID;
INSERT INTO collections VALUES (1, 'docs', 2, 'dot', 'int8', 1767225600);
INSERT INTO segments VALUES (1, 10, 3, 'b3:{VECTORS}', 'b3:{LABELS}');
INSERT INTO tail VALUES (1, 14, 1, x'0708', x'0000000000000000370a7b226e223a337d0a');
INSERT INTO dead VALUES (1, 11);
PRAGMA user_version = 2;
"""


VECTORS_3 = "a2f94c4ca339ff02e4e69dd0f7cab6a131254febca57807b79ec6854f28091cc"
LABELS_3 = "581c02414977ece7564a925d3fb10b78f493a906cb05c907a20f93012d446bde"
FILES_3 = FILES | {
    f"matrices/b3-{VECTORS_3}.safetensors": safetensors(
        b'{"matrix":{"dtype":"I8","shape":[2,2],"data_offsets":[0,4]}}', b"\1\2\5\6"
    ),
    f"matrices/b3-{LABELS_3}.safetensors": safetensors(
        b'{"matrix":{"dtype":"U8","shape":[195],"data_offsets":[0,195]}}',
        struct.pack("<2q", 0, 3)
        + b'"a"\n"7"\n{}\n{"n":2}\n'
        + b'{"collection": 1, "name": "docs", "metric": "dot", "serial": 10, "rows": 2, '
        + b'"vectors": "b3:%s"}\x9d\0\0' % VECTORS_3.encode(),
    ),
    "tilemul.witness": b"62147be3c9d7e4cfa323b30532a4f869c3608c8ac09b5d6a958df4a6ea0baf73 "
    b'["8c9c650b244c7578", 4, []]\n',
}
SQL_3 = f"""
CREATE TABLE state (checksum, folder, commits, total, PRIMARY KEY (folder));
CREATE TABLE dead (checksum, collection, block, bits, PRIMARY KEY (collection, block));
CREATE TABLE revisions (checksum, collection, serial, id, metadata, PRIMARY KEY (collection, serial));
CREATE TABLE matrices (checksum, id, shape, dtype, sparse, nbytes, created, used, kept, PRIMARY KEY (id));
CREATE TABLE names (checksum, name, id, PRIMARY KEY (name));
CREATE TABLE collections (checksum, number, name, dim, metric, dtype, created, \
text_field, language, PRIMARY KEY (number));
CREATE TABLE segments (checksum, collection, serial, rows, vectors, labels, PRIMARY KEY (collection, serial));
CREATE TABLE tail (checksum, collection, serial, rows, vectors, labels, PRIMARY KEY (collection, serial));
CREATE TABLE jobs (checksum, number, id, idempotency_key, expires, finished, record, PRIMARY KEY (number));
CREATE TABLE traces (checksum, id, trace, PRIMARY KEY (id));
CREATE INDEX names_id ON names (id);
CREATE INDEX jobs_id ON jobs (id);
CREATE INDEX jobs_idempotency_key ON jobs (idempotency_key);
CREATE INDEX jobs_expires ON jobs (expires);
CREATE INDEX jobs_finished ON jobs (finished);
INSERT INTO state VALUES (2318852937432245517, '8c9c650b244c7578', 4, 4143118958250781355);
INSERT INTO dead VALUES (5242306555984376614, 1, 0, x'28156360611805A321301A022334040013FC0005');
INSERT INTO matrices VALUES
    (5323216134520892323, 'b3:{DENSE}', '[2, 2]', 'int8', 0, 4, 1767225600.0, 1767225600.0, 0),
    (5941917008104811936, 'b3:{SPARSE}', '[1, 3]', 'int8', 1, 21, 1767225600.0, 1767225600.0, 1);
INSERT INTO names VALUES (904132478591447433, 'w', 'b3:{DENSE}');
INSERT INTO collections VALUES
    (5515599349408172534, 1, 'docs', 2, 'dot', 'int8', 1767225600.0, 't', 'english');
INSERT INTO segments VALUES (6066316424158839611, 1, 10, 2, 'b3:{VECTORS_3}', 'b3:{LABELS_3}');
INSERT INTO tail VALUES (965470544598200402, 1, 14, 1, x'0708', x'0000000000000000370a7b226e223a337d0a');
INSERT INTO jobs VALUES
    (8622918442414977392, 1, 'done', 'key-1', 32472144000.0, 1767225601.0, '{DONE}'),
    (3087645853623482276, 2, 'todo', 'key-2', NULL, NULL, '{record("todo", "key-2")}');
INSERT INTO traces VALUES (8590456351119459871, 'done', '{{"traceEvents":[]}}');
PRAGMA user_version = 3;
"""
FORMATS = pytest.mark.parametrize(
    ("files", "sql"), [(FILES, SQL), (FILES_2, SQL_2), (FILES_3, SQL_3)], ids="123"
)


def write_folder(root, files, sql):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    with contextlib.closing(sqlite3.connect(root / "tilemul.sqlite")) as database:
        database.executescript(sql)


def test_a_format_2_folder_has_its_collection(tmp_path):
    write_folder(tmp_path, FILES_2, SQL_2)
    with stores.opened(tmp_path) as collections:
        docs = collections["docs"]
        assert stores.everything(docs) == [
            ("a", b"\1\2", {}),
            ("7", b"\5\6", {"n": 2}),
            (7, b"\7\10", {"n": 3}),
        ]
        found = stores.search(docs, np.ones((1, 2), np.int8), where={"n": {"$gt": 0}})
        assert (found.ids, found.scores.tolist()) == ([7, "7"], [15, 11])


def test_the_metadata_of_a_format_2_folder_compares_by_value(tmp_path):
    labels = struct.pack("<2q", 0, 1) + (
        b'"b"\n"c"\n'
        b'{"at":"2025-03-01T20:00:00-08:00","day":"2025-03-01T00:00:00","price":"9.50","whole":"25",'
        b'"lasts":"PT45M","rating":4.699999809265137,"src":{"site":"wiki"}}\n'
        b'{"at":"2025-03-02T08:00:00+09:00","day":"2025-03-02","price":"120.00","whole":"100",'
        b'"lasts":"PT9M","rating":4.599999904632568,"src":{"site":"blog"}}\n'
    )
    write_folder(
        tmp_path, FILES_2, f"{SQL_2}INSERT INTO tail VALUES (1, 15, 2, x'01010101', x'{labels.hex()}');"
    )
    with tilemul.embedded(data_dir=tmp_path) as tm:
        for where in [
            {"at": {"$gte": datetime(2025, 3, 2, tzinfo=UTC)}},
            {"day": {"$lte": date(2025, 3, 1)}},
            *({name: {"$lt": bound}} for name in ("price", "whole") for bound in (30, Decimal(30))),
            *({"price": value} for value in (9.5, Decimal("9.5"), "9.50")),
            *({"whole": value} for value in (Decimal("25.0"), "25")),
            {"lasts": {"$gt": timedelta(minutes=10)}},
            *({"rating": value} for value in (4.7, np.float32(4.7), {"$gte": 4.7})),
            {"src.site": "wiki"},
        ]:
            assert tm.collection("docs").search([1, 1], where=where).ids == ["b"], where


def test_a_format_1_folder_takes_collections_and_keeps_its_matrices(tmp_path):
    write_folder(tmp_path, FILES, SQL)
    with stores.opened(tmp_path) as collections:
        stores.upsert(stores.create(collections, dim=2, dtype="int8"), ["a"], np.ones((1, 2), np.int8))
    with stores.opened(tmp_path) as collections:
        assert stores.everything(collections["docs"]) == [("a", b"\1\1", {})]
    with contextlib.closing(sqlite3.connect(tmp_path / "tilemul.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchall() == [(3,)]
    assert [(tmp_path / name).read_bytes() for name in FILES] == list(FILES.values())


def test_a_format_3_folder_has_its_collection(tmp_path):
    write_folder(tmp_path, FILES_3, SQL_3)
    with stores.opened(tmp_path) as collections:
        assert stores.everything(collections["docs"]) == [("a", b"\1\2", {}), (7, b"\7\10", {"n": 3})]
        assert (collections["docs"].settings.text_field, collections["docs"].settings.language) == (
            "t",
            "english",
        )


@pytest.mark.parametrize("text", ["short", "long " * 30_000], ids=["revisions", "new labels"])
def test_a_format_2_collection_is_updated_and_backed_up(tmp_path, text):
    (root := tmp_path / "data").mkdir()
    write_folder(root, FILES_2, SQL_2)
    with tilemul.embedded(data_dir=root) as tm:
        [before] = (docs := tm.collection("docs")).rows()
        assert docs.update(before.ids, set={"text": text}) == len(before) > 1
        tm.backup(tmp_path / "copy")
    for folder in (root, tmp_path / "copy"):
        assert check_folder(folder).findings == []
        with tilemul.embedded(data_dir=folder) as tm:
            [after] = tm.collection("docs").rows()
        assert (after.ids, after.vectors.tolist()) == (before.ids, before.vectors.tolist())
        assert after.metadata == [fields | {"text": text} for fields in before.metadata]


def test_a_format_2_collection_gains_a_keyword_index_of_its_rows(tmp_path):
    labels = struct.pack("<q", 0) + b'"b"\n{"body":"Old words"}\n'
    write_folder(tmp_path, FILES_2, f"{SQL_2}INSERT INTO tail VALUES (1, 15, 1, x'0101', x'{labels.hex()}');")
    with tilemul.embedded(data_dir=tmp_path) as tm:
        tm.create_collection("docs", 2, "dot", "int8", exist_ok=True, text_field="body")
    with tilemul.embedded(data_dir=tmp_path) as tm:
        assert tm.collection("docs").search(text="old").ids == ["b"]
    assert check_folder(tmp_path).findings == []


@FORMATS
def test_a_server_finishes_the_job_in_a_folder_of_each_format(tmp_path, files, sql):
    write_folder(tmp_path, files, sql)
    with local_server(data_dir=tmp_path) as server, connect(server) as http:
        assert ended(http, "/v1/jobs/todo")["state"] == "succeeded"
        assert array_of(http.get("/v1/jobs/todo/result")).tolist() == [[23, 34]]
        new = submit(http, json={"a": [[1]], "b": [[2]]}).rpartition("/")[2]
        assert [job["id"] for job in http.get("/v1/jobs").json()["items"]] == [new, "todo", "done"]
    assert check_folder(tmp_path).findings == []


@FORMATS
def test_a_folder_of_each_format_is_checked_untouched_and_repaired(tmp_path, files, sql):
    write_folder(tmp_path, files, sql)
    before = digests(tmp_path)
    assert (check_folder(tmp_path).findings, digests(tmp_path)) == ([], before)
    (tmp_path / f"matrices/b3-{DENSE}.safetensors").unlink()
    findings = check_folder(tmp_path, repair=True).findings
    assert [(x.subject, x.outcome) for x in findings] == [
        ("matrix w", "it is lost"),
        ("job todo", "the job fails"),
    ]
    with open_folder(tmp_path) as folder:
        assert Ledger(folder).get("todo").job.error.type == "urn:tilemul:damaged-data"
        assert Ledger(folder).read_result(Ledger(folder).get("done"))[0]["result"].tolist() == [[23, 34]]


def test_an_older_folder_is_upgraded_on_a_full_disk(small_disk):
    write_folder(
        small_disk, FILES_2 | {"tilemul.reserve": bytes(1 << 20)}, SQL_2 + "PRAGMA journal_mode = WAL;"
    )
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free))
    with stores.opened(small_disk) as collections:
        assert stores.delete(collections["docs"], ["a", 7]) == 2


def test_an_older_folder_keeps_the_files_that_its_database_does_not_list(tmp_path):
    write_folder(tmp_path, FILES_2, SQL)
    for _ in range(2):
        with stores.opened(tmp_path):
            assert digests(tmp_path).keys() >= FILES_2.keys()


def test_an_older_folder_whose_log_is_damaged_is_refused(tmp_path):
    (live := tmp_path / "live").mkdir()
    write_folder(live, FILES, SQL + "PRAGMA journal_mode = WAL;")
    with contextlib.closing(sqlite3.connect(live / "tilemul.sqlite", isolation_level=None)) as database:
        for name in "xyz":
            database.execute(f"INSERT INTO names VALUES ('{name}', 'b3:{DENSE}')")
        root = shutil.copytree(live, tmp_path / "killed")
    log = bytearray((root / "tilemul.sqlite-wal").read_bytes())
    log[2000] ^= 1
    (root / "tilemul.sqlite-wal").write_bytes(log)
    with pytest.raises(tilemul.DamagedDataError, match="lacks changes"):
        tilemul.embedded(data_dir=root)
    check_folder(root, repair=True)
    with tilemul.embedded(data_dir=root) as tm:
        assert tm.matrix("w").shape == (2, 2)


@FORMATS
def test_a_folder_of_each_format_opens(tmp_path, files, sql):
    write_folder(tmp_path, files, sql)
    with open_folder(tmp_path) as folder:
        contents = FileContents(folder.disk, lambda id: None)
        matrices, ledger = Matrices(folder.database, contents), Ledger(folder)
        dense, sparse = (matrices.hold(ref).load().data for ref in ("w", f"b3:{SPARSE}"))
        assert dense.tolist() == [[1, 2], [3, 4]]
        assert (sparse.shape, sparse.indices.tolist(), sparse.data.tolist()) == ((1, 3), [2], [7])
        assert matrices.put(dense, "again").names == ["again", "w"]

        [unfinished] = ledger.recover()
        order = ledger.read_request(unfinished)
        assert (order.a.data.tolist(), order.b, order.options.clamp) == ([[5, 6]], f"b3:{DENSE}", (0, None))
        assert ledger.read_result(ledger.with_key("key-1"))[0]["result"].tolist() == [[23, 34]]
        assert (ledger.trace("done"), ledger.trace("todo")) == ('{"traceEvents":[]}', None)
