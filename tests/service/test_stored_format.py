"""A format-1 data folder, written out literally. Every later release must open it: never edit it to fit."""

import contextlib
import json
import sqlite3
import struct

from blake3 import blake3

from tilemul_service._jobs.ledger import Ledger
from tilemul_service._store.folder import open_folder
from tilemul_service._store.matrices import Matrices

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


def test_a_format_1_folder_opens(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with contextlib.closing(sqlite3.connect(tmp_path / "tilemul.sqlite")) as database:
        database.executescript(SQL)

    with open_folder(tmp_path) as folder:
        matrices, ledger = Matrices(folder, lambda id: None), Ledger(folder)
        dense, sparse = (matrices.hold(ref).load().data for ref in ("w", f"b3:{SPARSE}"))
        assert dense.tolist() == [[1, 2], [3, 4]]
        assert (sparse.shape, sparse.indices.tolist(), sparse.data.tolist()) == ((1, 3), [2], [7])
        assert matrices.put(dense, "again").names == ["again", "w"]

        [unfinished] = ledger.recover()
        order = ledger.read_request(unfinished)
        assert (order.a.data.tolist(), order.b, order.options.clamp) == ([[5, 6]], f"b3:{DENSE}", (0, None))
        assert ledger.read_result(ledger.with_key("key-1"))["result"].tolist() == [[23, 34]]
