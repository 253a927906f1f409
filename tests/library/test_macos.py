"""What the library does differently on macOS, as far as Linux can stand in for it."""

import errno
import fcntl
import os
import subprocess
import sys

import numpy as np
import pytest

import tilemul
from tilemul._contract.files import sync
from tilemul._contract.locations import Location
from tilemul_workers._storage.folder_place import FolderPlace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux stands in for macOS")

F_FULLFSYNC = 51
MANY_MATRICES = """
import resource, sys, numpy as np, tilemul
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with tilemul.embedded(data_dir=sys.argv[1]) as tm:
    stored = [tm.put(np.full((600, 64), n, np.float32), name=f"m{n}") for n in range(40)]
    print([int((np.ones((1, 64), np.float32) @ matrix.T)[0, 0]) for matrix in stored])
"""


@pytest.fixture
def flushed(monkeypatch):
    """Takes away the calls that macOS lacks. Gives the inodes for which the drive's cache was flushed."""
    inodes = set()

    def control(descriptor, command):
        assert command == F_FULLFSYNC
        inodes.add(os.fstat(descriptor).st_ino)

    tilemul.embedded().close()  # other packages must be imported as what they are
    monkeypatch.setattr(sys, "platform", "darwin")
    for name in ("posix_fallocate", "posix_fadvise", "sched_getaffinity", "fdatasync"):
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    return inodes


def inodes_in(folder):
    return {path.stat().st_ino for path in (folder, *folder.rglob("*"))}


def test_stored_data_and_backups_get_past_the_drives_cache(flushed, tmp_path):
    vectors = np.random.default_rng(0).standard_normal((5000, 64), np.float32)
    with tilemul.embedded(data_dir=tmp_path / "data") as tm:
        tm.put(vectors, name="vectors")
        assert len(stored := inodes_in(tmp_path / "data" / "matrices")) == 2
        assert stored <= flushed
        tm.create_collection("rows", dim=64).upsert(range(5000), vectors)
        tm.backup(tmp_path / "backup")
    assert inodes_in(tmp_path / "backup") <= flushed
    with tilemul.embedded(data_dir=tmp_path / "backup") as tm:
        assert tm.collection("rows").search(vectors[7], k=1).ids == [7]


def test_a_file_at_a_location_gets_past_the_drives_cache(flushed, tmp_path):
    location = Location(tmp_path.as_uri(), "file", tmp_path.parts[1:])
    FolderPlace(location, root=location).put("c/0/0", b"chunk")
    assert (tmp_path / "c/0/0").read_bytes() == b"chunk"
    assert inodes_in(tmp_path) == flushed


def test_a_large_result_is_computed_into_its_file(flushed, tmp_path, monkeypatch):
    monkeypatch.setattr("tilemul._sdk.result_file._MAPPED_BYTES", 0)
    with tilemul.embedded() as tm:
        tm.matmul(np.eye(50), np.full((50, 50), 3.0), out=tmp_path / "result.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), np.full((50, 50), 3.0))


def test_a_file_system_may_lack_the_flush_but_not_fail_it(flushed, tmp_path, monkeypatch):
    answers = [errno.EIO, errno.ENOTSUP]

    def control(*_):
        raise OSError(answers.pop(), "refused")

    monkeypatch.setattr(fcntl, "fcntl", control)
    sync(tmp_path)
    with pytest.raises(OSError, match="refused") as raised:
        sync(tmp_path)
    assert raised.value.errno == errno.EIO


def test_a_folder_holds_more_matrices_than_the_soft_limit_of_open_files(tmp_path):
    done = subprocess.run([sys.executable, "-c", MANY_MATRICES, tmp_path], capture_output=True, text=True)
    assert done.stdout.strip() == str([64 * n for n in range(40)]), done.stderr
