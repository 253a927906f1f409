"""The data folder, on real files and SQLite."""

import contextlib
import os
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import BFLOAT16
from tilemul._contract.errors import (
    ConflictError,
    DamagedDataError,
    InvalidRequestError,
    NotFoundError,
    StorageFullError,
)
from tilemul._contract.sparse import canonical
from tilemul_workers._store.content_files import FileContents
from tilemul_workers._store.folder import open_folder, stored_names
from tilemul_workers._store.lock import serving_url
from tilemul_workers._store.matrices import Matrices

X = np.arange(12, dtype=np.float32).reshape(3, 4)
Y = X + 1


def matrices_of(folder, forget=lambda id: None):
    matrices = Matrices(folder.database, FileContents(folder.disk, forget))
    folder.disk.prunable_bytes = matrices.prunable_bytes
    return matrices


@contextlib.contextmanager
def opened(root, quota_bytes=None, forget=lambda id: None):
    with open_folder(root, quota_bytes) as folder:
        yield matrices_of(folder, forget)


def read(matrices, ref):
    content = matrices.hold(ref)
    try:
        return content.load().data
    finally:
        content.release()


def files(root):
    return sorted(path for part in ("matrices", "scratch") for path in (root / part).iterdir())


@pytest.mark.parametrize(
    "array", [X, X.T, X[0], X.reshape(3, 2, 2), X.astype(BFLOAT16), X > 4, np.empty((0, 3), np.int8)]
)
def test_a_dense_matrix_comes_back_mapped_after_a_restart(tmp_path, array):
    with opened(tmp_path) as matrices:
        stored = matrices.put(array, "w")
    with opened(tmp_path) as matrices:
        assert matrices.describe("w") == stored
        back = read(matrices, stored.id)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert not back.flags.owndata
    assert not back.flags.writeable


def test_a_sparse_matrix_comes_back_mapped(tmp_path):
    sparse = canonical(scipy.sparse.random_array((30, 20), density=0.2, rng=0))
    with opened(tmp_path) as matrices:
        assert matrices.put(sparse, "s").sparse
    with opened(tmp_path) as matrices:
        back = read(matrices, "s")
    assert content_id(back) == content_id(sparse)
    assert not any(part.flags.writeable for part in (back.data, back.indices, back.indptr))


def test_content_goes_with_its_last_name(tmp_path):
    forgotten = []
    with opened(tmp_path, forget=forgotten.append) as matrices:
        id = matrices.put(X, "one").id
        assert matrices.put(X, "two").names == ["one", "two"]
        assert len(files(tmp_path)) == 1
        with pytest.raises(ConflictError, match="one, two"):
            matrices.delete(id)
        matrices.delete("one")
        assert (matrices.describe(id).name, forgotten) == ("two", [])
        matrices.delete("two")
        assert (files(tmp_path), forgotten) == ([], [id])
        with pytest.raises(NotFoundError):
            matrices.describe(id)


def test_content_stored_without_a_name_stays_until_its_id_is_deleted(tmp_path):
    with opened(tmp_path) as matrices:
        id = matrices.put(X, None).id
        matrices.put_known(id, "w")
    with opened(tmp_path) as matrices:
        matrices.delete("w")
        matrices.expire(unused_since=time.time())
        assert matrices.describe(id).names == []
        matrices.delete(id)
        assert files(tmp_path) == []


def test_content_whose_name_moved_lasts_while_it_is_used(tmp_path):
    with opened(tmp_path) as matrices:
        old = matrices.put(X, "w").id
        before_move = time.time()
        matrices.put(Y, "w")
        matrices.expire(unused_since=before_move)
        before_use = time.time()
        np.testing.assert_array_equal(read(matrices, old), X)
        matrices.expire(unused_since=before_use)
    with opened(tmp_path) as matrices:
        matrices.expire(unused_since=before_use)
        held = matrices.hold(old)
        matrices.expire(unused_since=time.time())
        assert len(matrices) == 2
        held.release()
        matrices.expire(unused_since=time.time())
        assert len(matrices) == 1
        np.testing.assert_array_equal(read(matrices, "w"), Y)
    assert len(files(tmp_path)) == 1


def test_a_holder_keeps_deleted_content(tmp_path):
    with opened(tmp_path) as matrices:
        matrices.put(X, "w")
        held = matrices.hold("w")
        matrices.delete("w")
        np.testing.assert_array_equal(held.load().data, X)
        held.release()
    assert files(tmp_path) == []


def test_puts_and_deletes_of_one_content_may_race(tmp_path):
    def churn(name):
        for _ in range(25):
            matrices.put(X, name)
            np.testing.assert_array_equal(read(matrices, name), X)
            matrices.delete(name)

    with open_folder(tmp_path) as folder, ThreadPoolExecutor(3) as pool:
        matrices = matrices_of(folder)
        list(pool.map(churn, "abc"))
    assert (files(tmp_path), folder.disk.used_bytes) == ([], 0)


def test_pages_cover_every_name_and_nameless_content(tmp_path):
    with opened(tmp_path) as matrices:
        for name in "cab":
            matrices.put(X, name)
        matrices.put(Y, None)
        first, after = matrices.page(3, None)
        second, end = matrices.page(3, after)
    assert ([item.name for item in first + second], end) == (["a", "b", "c", None], None)


@pytest.mark.parametrize("name", ["", "../x", "a/b", ".x", "a:b", "x" * 129, "é", "a\n", "matmul"])
def test_a_bad_name_is_refused(tmp_path, name):
    with opened(tmp_path) as matrices, pytest.raises(InvalidRequestError, match="name"):
        matrices.put(X, name)
    assert files(tmp_path) == []


def flip_last_byte(path):
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\xff")
    os.utime(path, (1, 1))  # a clock may not have ticked since the file was written


DAMAGE = {
    "flipped": flip_last_byte,
    "truncated": lambda path: os.truncate(path, 70),
    "emptied": lambda path: os.truncate(path, 0),
    "removed": os.unlink,
    "retyped": lambda path: (
        path.write_bytes(path.read_bytes().replace(b"F32", b"I32")),
        os.utime(path, (1, 1)),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_noticed_while_warm_and_putting_again_repairs_it(tmp_path, damage):
    with opened(tmp_path) as matrices:
        id = matrices.put(X, "w").id
        read(matrices, "w")
        DAMAGE[damage](*files(tmp_path))
        with pytest.raises(DamagedDataError, match="store it again"):
            read(matrices, "w")
        with pytest.raises(NotFoundError, match="damaged"):
            matrices.put_known(id, "other")
        matrices.put(X, "w")
        np.testing.assert_array_equal(read(matrices, "w"), X)


def test_the_quota_refuses_and_is_given_back(tmp_path):
    big = np.ones((100, 100))
    with opened(tmp_path, 100_000) as matrices:
        matrices.put(big, "one")
    with opened(tmp_path, 100_000) as matrices:
        with pytest.raises(StorageFullError, match="quota"):
            matrices.put(big + 1, "two")
        assert len(files(tmp_path)) == 1
        matrices.delete("one")
        matrices.put(big + 1, "two")


def test_prune_frees_what_a_quota_error_promised_and_nothing_else(tmp_path):
    def version(number):
        return np.full((100, 100), float(number))

    with opened(tmp_path, 450_000) as matrices:
        nameless = matrices.put(version(0), None).id
        in_use = matrices.hold(matrices.put(version(1), "w").id)
        for number in (2, 3, 4):
            matrices.put(version(number), "w")
        two_files = 2 * in_use.path.stat().st_size
        with pytest.raises(StorageFullError, match=f"prune` would free {two_files:,} bytes"):
            matrices.put(version(5), "w")
        assert matrices.prune().model_dump() == {"matrices": 2, "bytes": two_files}
        assert len(files(tmp_path)) == 3
        assert [read(matrices, ref)[0, 0] for ref in (nameless, in_use.id, "w")] == [0, 1, 4]
        with pytest.raises(StorageFullError, match="in use; delete"):
            matrices.put(np.ones((200, 200)), "w")
        matrices.put(version(5), "w")


def test_a_full_disk_loses_nothing(small_disk):
    root, filler = small_disk / "data", small_disk / "filler"
    with opened(root) as matrices:
        id = matrices.put(X, "w").id
        with pytest.raises(StorageFullError, match="disk is full"):
            matrices.put(np.ones((1024, 1024)), "w")
        filler.write_bytes(bytes(shutil.disk_usage(root).free))
        with pytest.raises(StorageFullError, match="disk is full"):
            matrices.put_known(id, "other")
        assert (matrices.describe("w").names, len(files(root))) == (["w"], 1)
        filler.unlink()
        assert matrices.put_known(id, "other").names == ["other", "w"]


def test_a_disk_that_another_program_filled_opens_serves_and_deletes(small_disk):
    root = small_disk / "data"

    def fill():
        with (small_disk / "filler").open("ab") as filler:
            filler.write(bytes(shutil.disk_usage(root).free))

    with opened(root) as matrices:
        for number in range(40):
            matrices.put(X + number, f"w{number}")
    fill()
    assert len(stored_names(root)) == 40
    with opened(root) as matrices:
        np.testing.assert_array_equal(read(matrices, "w1"), Y)
        for number in range(40):
            fill()
            matrices.delete(f"w{number}")
    with opened(root) as matrices:
        assert (len(matrices), files(root)) == (0, [])


@pytest.mark.parametrize("stored_again", [True, False])
@pytest.mark.parametrize("damage", ["removed", "truncated"])
def test_a_damaged_file_stops_counting_when_it_is_deleted(tmp_path, damage, stored_again):
    with open_folder(tmp_path) as folder:
        matrices = matrices_of(folder)
        matrices.put(X, "w")
        counted = folder.disk.used_bytes
        DAMAGE[damage](*files(tmp_path))
        if stored_again:
            matrices.put(X, "w")
        assert folder.disk.used_bytes == counted > 0
        matrices.delete("w")
        assert folder.disk.used_bytes == 0


def test_what_a_crash_left_is_removed(tmp_path):
    with opened(tmp_path) as matrices:
        matrices.put(X, "w")
        kept = files(tmp_path)
        matrices.contents.store(Y)  # never listed
        matrices.hold(matrices.put(-Y, "deleted").id)
        matrices.delete("deleted")
    (tmp_path / "scratch" / "half").write_bytes(b"half")
    assert len(files(tmp_path)) == 4
    with opened(tmp_path):
        assert files(tmp_path) == kept


def test_files_are_not_taken_for_leftovers_when_the_database_is_gone(tmp_path):
    with opened(tmp_path) as matrices:
        matrices.put(X, "w")
    (tmp_path / "tilemul.sqlite").unlink()
    with pytest.raises(ConflictError, match="holds files but no"), opened(tmp_path):
        pass
    assert len(files(tmp_path)) == 1


def test_a_newer_format_is_refused_untouched(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "tilemul.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "tilemul.sqlite").read_bytes()
    with pytest.raises(ConflictError, match=r"format 99.*upgrade"), opened(tmp_path):
        pass
    assert (tmp_path / "tilemul.sqlite").read_bytes() == before


def test_a_folder_takes_one_server_and_tells_its_url(tmp_path):
    assert serving_url(tmp_path) is None
    with open_folder(tmp_path) as folder:
        folder.post_url("http://127.0.0.1:1234")
        with pytest.raises(ConflictError, match="another server"), opened(tmp_path):
            pass
        assert serving_url(tmp_path) == "http://127.0.0.1:1234"
    assert serving_url(tmp_path) is None


def test_names_can_be_read_without_a_server(tmp_path):
    assert (stored_names(tmp_path), os.listdir(tmp_path)) == (set(), [])
    with opened(tmp_path) as matrices:
        matrices.put(X, "w")
    assert stored_names(tmp_path) == {"w"}
