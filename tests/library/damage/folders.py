"""A data folder with some of everything, copied at several moments, and what each copy must hold."""

import contextlib
import hashlib
import json
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import scipy.sparse

import tilemul
from tests.library.collections import stores
from tilemul._contract.options import parse_options
from tilemul._contract.records import JobRecord
from tilemul._contract.sparse import canonical
from tilemul._contract.wire import tensors
from tilemul_service._jobs.ledger import Ledger
from tilemul_service._jobs.row import JobRow, Submission
from tilemul_workers._library import Library
from tilemul_workers._operands.operand import Operand
from tilemul_workers._running.local_backend import LocalBackend
from tilemul_workers._store.folder import open_folder

VECTORS = np.random.default_rng(0).standard_normal((400, 512), np.float32)
DAMAGED = "damaged"


@contextlib.contextmanager
def opened(root):
    """The library and the ledger of jobs, with nothing running in the background."""
    backend = LocalBackend(1, 1 << 30, 1 << 30)
    with open_folder(root) as folder, contextlib.closing(Library(backend, 1, folder, 1 << 30)) as library:
        for id in folder.job_operands():
            library.matrices.contents.hold(id)
        yield library, Ledger(folder)


def contents(library, ledger):
    """All that is stored, by what it is asked for under. What cannot be read is `DAMAGED`."""
    found = {}

    def read(key, items, *arguments):
        try:
            found.update(items(*arguments))
        except tilemul.DamagedDataError:
            found[key] = DAMAGED

    def matrix(ref):
        yield ref, bytes(tensors.encode({"x": library.matrices.operand(ref).data}))

    def rows(collection):
        yield collection.name, collection.settings.model_dump_json()
        for id, vector, metadata in stores.everything(collection):
            yield (collection.name, id), (vector, json.dumps(metadata))

    def job(row):
        if row.job.finished is None:
            yield row.job.id, ledger.read_request(row).a.data.tobytes()
        elif row.job.expires is not None:
            yield row.job.id, ledger.read_result(row)[0]["result"].tobytes()
        if trace := ledger.trace(row.job.id):
            yield f"trace of {row.job.id}", trace

    for record in library.matrices.page(99, None)[0]:
        if record.name:
            read(record.name, matrix, record.name)
    for collection in library.collections.all():
        read(collection.name, rows, collection)
    for row in ledger.page(99, 2**62)[0]:
        read(row.job.id, job, row)
    return found


def digests(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): hashlib.md5(path.read_bytes()).digest() for path in files}


def add_job(library, ledger, id, *, finishes):
    a, b = Operand(VECTORS[len(id) : 9, :9]), library.matrices.operand("w")
    outputs = {"result": {"shape": a.data.shape, "dtype": "float32"}}
    job = JobRecord(id=id, created=datetime.now(UTC), outputs=outputs, a_id=None, b_id=b.stored_id)
    submission = Submission(idempotency_key=id, fingerprint="f", in_json=False)
    accepted = SimpleNamespace(
        a=a,
        b=b,
        options=parse_options({}),
        result_bytes=0,
        tensor=None,
        a_ref=None,
        b_ref=None,
        check_files=lambda: None,
    )
    row = ledger.add(JobRow(job=job, submission=submission, request_digest="", is_short=True), accepted)
    if finishes:
        with library.collections.context.disk.draft_of(tensors.encode({"result": -a.data})) as draft:
            row = row.model_copy(update={"result_digest": ledger.publish_result(id, draft)})
        ending = {"finished": datetime.now(UTC), "expires": datetime(2999, 1, 1, tzinfo=UTC)}
        ledger.update(row.with_job(state="succeeded", **ending), json.dumps({"traceEvents": [id] * 999}))


@dataclass
class History:
    """Copies of one folder, oldest first. The last two are as a kill and then a clean stop left it."""

    copies: list
    states: list  # the `contents` after each step

    @classmethod
    def made_in(cls, parent):
        self, root = cls([], []), parent / "data"

        def copy():
            self.copies.append(shutil.copytree(root, parent / f"copy {len(self.copies)}"))

        def upsert(collection, ids, step):
            stores.upsert(collection, ids, VECTORS[: len(ids)] + step, [{"step": step}] * len(ids))
            note()

        def note():
            library.collections.context.reap()
            library.collections.context.disk.settle()
            self.states.append(contents(library, ledger))

        with opened(root) as (library, ledger):
            library.matrices.put(VECTORS[:9, :9], "w")
            library.matrices.put(VECTORS[:2], "doomed")
            docs = stores.create(library.collections, dim=512)
            upsert(docs, range(300), 0)
            upsert(docs, ["a", 5], 1)
            stores.update(docs, ["a", 200], {"read": True})
            add_job(library, ledger, "done", finishes=True)
            note()
            copy()
        copy()
        with opened(root) as (library, ledger):
            docs = library.collections["docs"]
            library.matrices.delete("doomed")
            library.matrices.put(canonical(scipy.sparse.eye_array(9)), "eye")
            upsert(docs, range(250, 550), 2)
            stores.delete(docs, range(100))
            stores.tidy(docs)
            note()
            copy()
            library.matrices.put(VECTORS[1:10, :9], "w")
            add_job(library, ledger, "todo", finishes=False)
            stores.delete(docs, range(300, 310))
            stores.update(docs, [200, 500], {"read": False})
            for step in (3, 4, 5):
                upsert(docs, [400, f"b{step}"], step)
            copy()  # a kill leaves just this, since every write has reached the operating system
        copy()
        return self
