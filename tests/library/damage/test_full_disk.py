"""Whatever has left no room, rows can be deleted, and their space comes back."""

import contextlib
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tilemul
from tests.servers import wait_until
from tests.users import as_another_user, needs_root

VECTORS = np.random.default_rng(0).standard_normal((9000, 32), np.float32)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass


def upsert_until_full(docs, each):
    start = 0
    while True:
        ids = range(start, start + each)
        try:
            docs.upsert(ids, VECTORS[:each] + start, [{"n": n, "digit": n % 10} for n in ids])
        except tilemul.StorageFullError:
            return start
        start += each


@pytest.mark.parametrize(
    ("which", "by_another_program"),
    [("oldest", True), ("oldest", False), ("newest", True), ("scattered", True), ("scattered", False)],
)
def test_deleting_most_rows_frees_a_full_disk(small_disk, which, by_another_program):
    with tilemul.embedded(data_dir=small_disk / "data") as tm:
        docs = tm.create_collection("docs", 32)
        rows = upsert_until_full(docs, 9000)
        if by_another_program:
            fill(small_disk)
        before, free_bytes = docs.info().bytes, shutil.disk_usage(small_disk).free
        where = {
            "oldest": {"n": {"$lt": rows * 0.6}},
            "newest": {"n": {"$gte": rows * 0.4}},
            "scattered": {"digit": {"$lt": 6}},
        }
        assert docs.delete(where=where[which]) == rows * 0.6
        wait_until(lambda: docs.info().bytes < 0.45 * before)
        wait_until(lambda: shutil.disk_usage(small_disk).free > free_bytes + 0.4 * before)
        docs.upsert(["new"], VECTORS[:1])
        assert docs.count() == rows * 0.4 + 1


def test_a_lone_segment_is_written_again_on_a_disk_that_another_program_filled(small_disk):
    with tilemul.embedded(data_dir=small_disk / "data") as tm:
        docs = tm.create_collection("docs", 64)
        docs.upsert(range(9000), np.hstack([VECTORS, VECTORS]))
        before = docs.info().bytes
        fill(small_disk)
        docs.delete(range(5400))
        wait_until(lambda: shutil.disk_usage(small_disk).free > 0.6 * before)


def test_a_delete_of_any_size_fits_a_full_disk(tmp_path_factory, small_disk):
    root = small_disk / "data"
    # Only the database is on the small disk, since these rows would not fit beside it.
    root.mkdir()
    (root / "matrices").symlink_to(files := tmp_path_factory.mktemp("files") / "matrices")
    (root / "scratch").symlink_to(scratch := files.with_name("scratch"))
    files.mkdir(), scratch.mkdir()
    digits = np.random.default_rng(0).integers(0, 10, 500_000)
    with tilemul.embedded(data_dir=root) as tm:
        tm.create_collection("docs", 1).upsert(range(500_000), np.ones((500_000, 1), np.float32))
    fill(small_disk)
    with tilemul.embedded(data_dir=root) as tm:
        assert tm.collection("docs").delete(np.flatnonzero(digits < 8)) == np.sum(digits < 8)
    with tilemul.embedded(data_dir=root) as tm:
        assert tm.collection("docs").count() == np.sum(digits >= 8)


@contextlib.contextmanager
def files_limited_to(nbytes):
    """Past this size a write fails with EFBIG, which SQLite reports as it does a quota's EDQUOT."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("limit_bytes", "each"), [(150_000, 1), (200_000, 50), (300_000, 700)])
def test_deletes_work_where_the_file_system_refuses_writes(tmp_path, limit_bytes, each):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        tm.put(VECTORS, "w")
        tm.create_collection("other", 32).upsert(range(9000), VECTORS)
    with files_limited_to(limit_bytes), tilemul.embedded(data_dir=tmp_path) as tm:
        docs = tm.create_collection("docs", 32)
        rows = upsert_until_full(docs, each)
        for id in range(60):
            assert tm.collection("other").delete([id]) == 1
            with contextlib.suppress(tilemul.StorageFullError):
                docs.upsert([0], VECTORS[:1])
        assert docs.delete(range(1, rows)) == rows - 1 > 0
        tm.delete("w")
        tm.collection("other").drop()
    with tilemul.embedded(data_dir=tmp_path) as tm:
        assert (tm.matrices(), [each.count() for each in tm.collections()]) == ([], [1])


@needs_root
def test_a_folder_opens_under_a_parent_that_cannot_be_listed():
    def store():
        with tilemul.embedded(data_dir=Path(parent, "data")) as tm:
            return tm.put(VECTORS, "w").shape

    with tempfile.TemporaryDirectory() as parent:
        store()  # which also loads the modules that the other user may not be able to read
        shutil.rmtree(root := Path(parent, "data"))
        root.mkdir()
        root.chmod(0o777)
        root.parent.chmod(0o711)
        with as_another_user(store) as outcome:
            assert outcome == VECTORS.shape
