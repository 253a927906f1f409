"""Crashes, full disks and damaged files lose nothing that was acknowledged, and bring back nothing."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilemul
from tests.library.collections import stores
from tests.library.collections.crashing import SCRIPT

VECTORS = np.random.default_rng(0).standard_normal((8000, 32), np.float32)


def test_sigkill_at_every_step_of_writes_seals_and_merges(tmp_path):
    command = [sys.executable, "-m", "tests.library.collections.crashing", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    model, states, seen = stores.Model(), [[]], set()
    for name, *arguments in SCRIPT:
        if name != "merge":
            getattr(model, name)(*arguments)
        states.append(model.everything())
    for log in tmp_path.glob("*.acknowledged"):
        done, root = log.stat().st_size, log.with_suffix("")
        with stores.opened(root) as collections:
            rows = stores.everything(collections["docs"])
            assert rows in states[done : done + 2], log.name
            assert collections.context.disk.used_bytes == collections["docs"].describe().bytes
        seen.add((done, rows == states[done]))
    # Each write was killed both before and after it took effect.
    writes = [number for number, (name, *_) in enumerate(SCRIPT) if name != "merge"]
    assert seen >= {(number, is_before) for number in writes for is_before in (True, False)}


def test_all_of_it_counts_against_the_quota_and_dead_rows_make_room(tmp_path):
    with stores.opened(tmp_path, quota_bytes=1_200_000) as collections:
        docs = stores.create(collections)
        stores.upsert(docs, range(8000), VECTORS)
        for count in (1000, 5000):  # to the tail, and to a file
            with pytest.raises(tilemul.StorageFullError, match="quota"):
                stores.upsert(docs, range(7500, 7500 + count), VECTORS[:count])
        assert [row[:2] for row in stores.everything(docs)] == list(enumerate(map(bytes, VECTORS)))
        assert stores.delete(docs, range(1000)) == 1000
        stores.upsert(docs, range(1000), VECTORS[:1000])
        used_bytes = collections.context.disk.used_bytes
    with stores.opened(tmp_path) as collections:
        assert collections.context.disk.used_bytes == used_bytes > VECTORS.nbytes
        collections.drop("docs")
        assert (collections.context.disk.used_bytes, os.listdir(tmp_path / "matrices")) == (0, [])


def test_a_disk_that_another_program_filled_still_searches_and_deletes(small_disk):
    root, model = small_disk / "data", stores.Model()
    with stores.opened(root) as collections:
        for ids in (range(8000), range(10)):
            stores.upsert(stores.create(collections), ids, VECTORS[: len(ids)])
            model.upsert(ids, VECTORS[: len(ids)])
    with contextlib.suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass
    with stores.opened(root) as collections:
        docs = collections["docs"]
        for count in (1, 8000):
            with pytest.raises(tilemul.StorageFullError):
                stores.upsert(docs, range(count), -VECTORS[:count])
            with pytest.raises(tilemul.StorageFullError):
                stores.update(docs, range(count), {"text": "as revisions, and in new labels"})
        assert stores.delete(docs, range(3000)) == model.delete(range(3000))
        with pytest.raises(tilemul.StorageFullError):
            stores.tidy(docs)
        assert stores.search(docs, VECTORS[[5, 4000]], 1).ids[1:] == [4000]
    (small_disk / "filler").unlink()
    with stores.opened(root) as collections:
        stores.tidy(collections["docs"])
        assert stores.everything(collections["docs"]) == model.everything()
        assert collections["docs"].describe().bytes < VECTORS.nbytes * 0.75


@pytest.mark.parametrize("which", [min, max], ids=["labels", "vectors"])
def test_a_damaged_file_is_never_served_or_merged_and_can_be_restored(tmp_path, which):
    with stores.opened(tmp_path) as collections:
        docs = stores.create(collections)
        stores.upsert(docs, range(8000), VECTORS)
        stores.delete(docs, range(4000))
        rows, path = stores.everything(docs), which((tmp_path / "matrices").iterdir(), key=os.path.getsize)
        sound = path.read_bytes()
        path.unlink()
        path.write_bytes(sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:])
        for use in (stores.everything, stores.tidy, lambda docs: stores.search(docs, VECTORS[:1])):
            with pytest.raises(tilemul.DamagedDataError, match="'docs'"):
                use(docs)
        assert docs.describe().rows == 4000
        path.write_bytes(sound)
        assert stores.everything(docs) == rows
        path.unlink()
    with stores.opened(tmp_path) as collections:
        collections.drop("docs")
        assert os.listdir(tmp_path / "matrices") == []
