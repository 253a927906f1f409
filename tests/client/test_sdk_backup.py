"""`backup`, over HTTP and from the command line."""

import io
import tarfile
from pathlib import Path

import httpx
import numpy as np
import pytest

import tilemul
from tests.client.relay import Fault
from tests.service.test_cli import cli, offline  # noqa: F401
from tilemul_workers import check_folder


@pytest.fixture
def stored(tm):
    docs = tm.create_collection("sdk-backup", 64)
    docs.upsert(range(4000), np.ones((4000, 64)))
    docs.update([7], set={"read": True})
    tm.submit([[2]], [[3]]).result()
    yield
    docs.drop()


def check(folder):
    assert check_folder(Path(folder)).findings == []
    with tilemul.embedded(data_dir=folder) as copy:
        assert copy.collection("sdk-backup").search(np.ones(64), where={"read": True}).ids == [7]


def test_a_backup_that_breaks_off_begins_again(stored, relayed, relay, tmp_path):
    relay.faults.append(Fault("/backup", cut_after=300_000))
    check(relayed.backup(tmp_path / "copy"))


def test_the_download_is_a_plain_tar_archive(stored, tm, cli):  # noqa: F811
    with tarfile.open(fileobj=io.BytesIO(httpx.get(f"{tm.url}/v1/backup").content)) as archive:
        archive.extractall("untarred", filter="data")
    check("untarred")
    assert cli("backup copy --json").json["bytes"] > 4000 * 64 * 4
    assert "not empty" in cli("backup copy").err
    check("copy")


def test_a_reply_that_is_no_backup_leaves_nothing(relayed, relay, tmp_path):
    relay.faults.append(Fault("/backup", answer=(200, {}, b"Sign in" * 99)))
    with pytest.raises(tilemul.Error, match="not a backup"):
        relayed.backup(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
