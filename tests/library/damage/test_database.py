"""A database that is damaged, lost or behind its folder is never believed, and a repair saves the rest."""

import contextlib
import shutil
import signal
import sqlite3
import struct
import subprocess
import sys

import numpy as np
import pytest

import tilemul
from tests.library.damage.folders import digests
from tilemul_workers._check.folder import check_folder

VECTORS = np.random.default_rng(0).standard_normal((8000, 32), np.float32)

WRITER = """
import os, sys, numpy as np, tilemul
VECTORS = np.random.default_rng(0).standard_normal((8000, 32), np.float32)
tm = tilemul.embedded(data_dir=sys.argv[1])
w = tm.put(VECTORS[:9], "w")
docs = tm.create_collection("docs", 32, metric="euclidean")
docs.upsert(range(8000), VECTORS)
docs.upsert(range(7900, 15900), -VECTORS)
docs.upsert(["tail"], np.full((1, 32), 5, np.float32))
docs.delete([0])
os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    assert subprocess.run([sys.executable, "-c", WRITER, root]).returncode == -signal.SIGKILL
    return root


@pytest.fixture
def killed(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


@pytest.fixture
def stopped(killed):
    tilemul.embedded(data_dir=killed).close()
    return killed


def flip(path, at, mask=0x80):
    data = bytearray(path.read_bytes())
    data[at] ^= mask
    path.write_bytes(data)


def assert_refused(root, words):
    before = digests(root)
    with pytest.raises((tilemul.DamagedDataError, tilemul.ConflictError), match=f"{words}.*check --repair"):
        tilemul.embedded(data_dir=root)
    assert digests(root) == before


def assert_whole(root):
    with tilemul.embedded(data_dir=root) as tm:
        docs = tm.collection("docs")
        assert (docs.count(), docs.get([0, "tail"]).vectors.tolist()) == (15900, [[5] * 32])
        assert np.array_equal(tm.matrix("w").download(), VECTORS[:9])


@pytest.mark.parametrize("at", [0, 18, 30, 35, 42, 50, 2000, -4000])
def test_a_flipped_bit_in_the_log_is_refused_and_costs_nothing(killed, at):
    flip(killed / "tilemul.sqlite-wal", at)
    assert_refused(killed, "is behind")
    assert [finding.outcome for finding in check_folder(killed, repair=True).findings] == [
        "all of its rows are saved"
    ]
    assert_whole(killed)


@pytest.mark.parametrize("lost", ["tilemul.sqlite-wal", "tilemul.sqlite*", "tilemul.*", "tilemul.[sw]*[ls]"])
def test_without_the_log_or_the_database_the_files_come_back(killed, lost):
    for path in killed.glob(lost):
        path.unlink()
    (killed / "tilemul.lock").touch()
    assert_refused(killed, "")
    assert "lost" in check_folder(killed, repair=True).findings[0].outcome
    with tilemul.embedded(data_dir=killed) as tm:
        [matrix], docs = tm.matrices(), tm.collection("docs")
        assert np.array_equal(matrix.download(), VECTORS[:9])
        assert (docs.info().metric, docs.count()) == ("euclidean", 15900)
        assert np.array_equal(docs.get(range(15900)).vectors, np.vstack([VECTORS[:7900], -VECTORS]))
        docs.upsert([7950], VECTORS[:1])
        assert docs.count() == 15900


def test_a_database_that_is_put_back_with_its_witness_deletes_no_later_file(stopped, caplog):
    earlier = {path: path.read_bytes() for path in stopped.glob("tilemul.*")}
    with tilemul.embedded(data_dir=stopped) as tm:
        later = tm.put(3 * VECTORS, "later").id
        tm.collection("docs").upsert(range(20_000, 28_000), 2 * VECTORS)
    for path, data in earlier.items():
        path.write_bytes(data)
    assert_whole(stopped)
    assert "does not list some files" in caplog.text
    check_folder(stopped, repair=True)
    assert_whole(stopped)
    with tilemul.embedded(data_dir=stopped) as tm:
        assert (tm.matrix(later).shape, tm.collection("docs-recovered-1").count()) == ((8000, 32), 8000)


def test_a_flipped_bit_in_a_tail_row_is_damaged_data_for_that_collection_alone(stopped):
    path = stopped / "tilemul.sqlite"
    flip(path, path.read_bytes().index(struct.pack("<32f", *[5] * 32)) + 3)
    with tilemul.embedded(data_dir=stopped) as tm:
        docs = tm.collection("docs")
        for use in (lambda: docs.get(["tail"]), lambda: docs.search(VECTORS[0]), docs.count):
            with pytest.raises(tilemul.DamagedDataError, match="'docs'"):
                use()
        assert np.array_equal(tm.matrix("w").download(), VECTORS[:9])
    check_folder(stopped, repair=True)
    assert_whole(stopped)


def test_a_tail_row_that_is_past_mending_is_counted_as_lost(stopped):
    path = stopped / "tilemul.sqlite"
    flip(path, path.read_bytes().index(struct.pack("<32f", *[5] * 32)), 0xFF)
    assert sum(finding.rows_lost for finding in check_folder(stopped, repair=True).findings) == 1
    with tilemul.embedded(data_dir=stopped) as tm:
        assert tm.collection("docs").count() == 15899


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM dead",
        "DELETE FROM tail",
        "DELETE FROM segments WHERE serial = 0",
        "DELETE FROM state",
        "UPDATE names SET name = 'v'",
        "UPDATE collections SET metric = 'dot'",
        "UPDATE matrices SET shape = '[32, 9]'",
        "UPDATE segments SET serial = serial + 1",
        "ALTER TABLE tail RENAME COLUMN serial TO cereal",
        "PRAGMA user_version = 2",
    ],
)
def test_a_row_can_neither_change_nor_go_unnoticed(stopped, statement):
    with contextlib.closing(sqlite3.connect(stopped / "tilemul.sqlite")) as database, database:
        database.execute(statement)
    assert_refused(stopped, "")
    assert check_folder(stopped, repair=True).findings
    tilemul.embedded(data_dir=stopped).close()


@pytest.mark.parametrize("at", [0, 16, 18, 21, 28, 47, 60, 100, 103, 4000])
def test_damage_to_the_first_page_costs_nothing(stopped, at):
    flip(stopped / "tilemul.sqlite", at, 0x40)
    check_folder(stopped, repair=True)
    assert_whole(stopped)
    with tilemul.embedded(data_dir=stopped) as tm:
        tm.delete("w")
