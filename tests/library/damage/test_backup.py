"""A backup is one moment of the store, or else nothing that opens."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.library.collections import stores
from tests.library.damage.folders import History, contents, opened
from tilemul._sdk.backup_folder import backup_folder
from tilemul_workers import check_folder

KILLED_AT_EACH_STEP = """
import itertools, os, signal, sys
import tilemul
from tilemul._sdk.backup_folder import BackupFolder

def stepping(function):
    def step(*arguments):
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return step

for fatal_step in itertools.count():
    if not (child := os.fork()):
        steps = itertools.count()
        with tilemul.embedded(1, data_dir=sys.argv[1]) as tm:
            BackupFolder.write, os.fsync = stepping(BackupFolder.write), stepping(os.fsync)
            tm.backup(f"{sys.argv[2]}/{fatal_step}")
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(code)
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return History.made_in(tmp_path_factory.mktemp("history"))


@pytest.fixture
def root(history, tmp_path_factory):
    return shutil.copytree(history.copies[-1], tmp_path_factory.mktemp("source") / "data")


def test_it_holds_one_moment_whatever_is_written_meanwhile(root, tmp_path):
    with opened(root) as (library, ledger), backup_folder(tmp_path / "copy") as target:
        before, pieces = contents(library, ledger), library.backup()
        target.write(next(pieces))
        docs = library.collections["docs"]
        stores.update(docs, range(999), {"text": "new labels " * 99})
        stores.delete(docs, range(500))
        stores.tidy(docs)
        library.matrices.delete("eye")
        for piece in pieces:
            target.write(piece)
        target.finish()
    assert check_folder(target.path).findings == check_folder(root).findings == []
    with opened(target.path) as (library, ledger):
        assert contents(library, ledger) == before


def test_a_store_in_memory_becomes_a_folder(tmp_path):
    weights = tilemul.quantize(np.eye(64, dtype=np.float32), bits=4, group_size=32)
    with tilemul.embedded(1) as tm:
        ids = {name: tm.put(x, name).id for name, x in [("q", weights), ("s", scipy.sparse.eye_array(3))]}
        docs = tm.create_collection("docs", text_field="body")
        docs.upsert([1, 2], metadata=[{"body": "long " * 200_000}, {}])
        docs.update([2], set={"body": "short"})
        tm.backup(tmp_path)
    assert check_folder(tmp_path).findings == []
    with tilemul.embedded(1, data_dir=tmp_path) as tm:
        assert {matrix.name: matrix.id for matrix in tm.matrices()} == ids
        assert tm.collection("docs").search(text="long short").ids == [1, 2]


def test_damage_is_never_copied(root, tmp_path):
    with tilemul.embedded(1, data_dir=root) as tm:
        for path in itertools.chain(root.glob("matrices/*"), root.glob("jobs/*")):
            sound = path.read_bytes()
            path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
            with pytest.raises(tilemul.DamagedDataError, match="no backup was made"):
                tm.backup(tmp_path)
            assert list(tmp_path.iterdir()) == []
            path.write_bytes(sound)
        tm.backup(tmp_path)


def test_a_full_disk_is_left_as_it_was(root, small_disk):
    with tilemul.embedded(1, data_dir=root) as tm:
        tm.put(np.ones(9 << 20, np.int8), "large")
        with pytest.raises(tilemul.StorageFullError):
            tm.backup(small_disk / "copy")
    assert list(small_disk.iterdir()) == []


def test_after_sigkill_a_copy_is_whole_or_refuses_to_open(tmp_path):
    with tilemul.embedded(1, data_dir=tmp_path / "data") as tm:
        tm.put([1, 2], "w")
    subprocess.run(
        [sys.executable, "-c", KILLED_AT_EACH_STEP, tmp_path / "data", tmp_path / "to"], check=True
    )
    outcomes = set()
    for copy in (path for path in (tmp_path / "to").iterdir() if any(path.iterdir())):
        is_whole = not check_folder(copy).findings
        outcomes.add(is_whole)
        if is_whole:
            with tilemul.embedded(1, data_dir=copy) as tm:
                assert tm.matrix("w").download().tolist() == [1, 2]
        else:
            with pytest.raises((tilemul.DamagedDataError, tilemul.ConflictError)):
                tilemul.embedded(1, data_dir=copy)
    assert outcomes == {True, False}


def test_a_damaged_update_is_neither_served_nor_copied_and_a_repair_names_it(tmp_path):
    with tilemul.embedded(1, data_dir=(root := tmp_path / "data")) as tm:
        docs = tm.create_collection("docs", 1)
        docs.upsert([1, 2], [[1], [2]], [{"n": "old"}] * 2)
        docs.update([1], set={"n": "doomed"})
        docs.update([2], set={"n": "new"})
    (database := root / "tilemul.sqlite").write_bytes(database.read_bytes().replace(b"doomed", b"ruined"))
    with tilemul.embedded(1, data_dir=root) as tm:
        for use in (tm.collection("docs").count, lambda: tm.backup(tmp_path / "copy")):
            with pytest.raises(tilemul.DamagedDataError):
                use()
    assert "1 of its updates" in str(check_folder(root, repair=True).findings)
    with tilemul.embedded(1, data_dir=root) as tm:
        assert tm.collection("docs").get([1, 2]).metadata == [{"n": "old"}, {"n": "new"}]
