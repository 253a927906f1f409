"""A job's journal gives back the records that reached the disk whole, and keeps to the quota."""

import numpy as np
import pytest

import tilemul
from tilemul._contract.file_options import BY_CONTENT
from tilemul._contract.wire import tensors
from tilemul_workers import Journal, Operand, Storage, open_folder
from tilemul_workers._planning.stream_plan import Workers
from tilemul_workers._planning.streaming import plan_stream
from tilemul_workers._running import finished
from tilemul_workers._running.pieces import StepDone


def record(number):
    return tensors.encode({"x": np.full(100, number)})


def numbers(journal):
    return [int(tensors.decode(each).array("x")[0]) for each in journal.records()]


def test_a_torn_or_damaged_record_ends_the_journal_and_is_written_over(tmp_path):
    path = tmp_path / "journal"
    with open_folder(tmp_path / "data") as folder:
        journal = Journal(path, folder.disk)
        assert numbers(journal) == []
        for number in range(3):
            journal.append(record(number))
        whole = path.read_bytes()
        each = len(whole) // 3
        for at in range(0, len(whole), 7):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]):
                path.write_bytes(damaged)
                assert numbers(journal) == [*range(at // each)]
                journal.append(record(9))
                assert numbers(journal) == [*range(at // each), 9]
                assert folder.disk.used_bytes == path.stat().st_size
        journal.remove()
        assert (path.exists(), folder.disk.used_bytes) == (False, 0)


def test_recording_ends_at_the_quota(tmp_path):
    with open_folder(tmp_path / "data", quota_bytes=2000) as folder:
        journal = Journal(tmp_path / "journal", folder.disk)
        for number in range(4):
            journal.append(record(number))
        assert numbers(journal) == [0, 1]


def test_a_journal_counts_after_a_restart_and_gives_way_to_what_then_fits(tmp_path):
    path = tmp_path / "journal"
    with open_folder(tmp_path / "data", quota_bytes=2000) as folder:
        Journal(path, folder.disk).append(record(0))
    with open_folder(tmp_path / "data", quota_bytes=2000) as folder:
        journal = Journal(path, folder.disk)
        assert folder.disk.used_bytes == path.stat().st_size
        folder.disk.take(500)
        with pytest.raises(tilemul.StorageFullError):
            folder.disk.take(1501)
        assert numbers(journal) == [0]
        folder.disk.take(1500)
        folder.disk.give_back(2000)
        journal.append(record(1))
        assert (path.exists(), folder.disk.used_bytes) == (False, 0)


@pytest.mark.parametrize("pieces", [0, 1])
def test_a_changed_source_fails_the_job_though_its_plan_has_changed_too(lib, tmp_path, pieces):
    def plan(memory_bytes):
        source = Storage().operand((tmp_path / "x.npy").as_uri(), "a", BY_CONTENT)
        product = lib._library.check(source, Operand(np.ones((8, 8))), {})
        return plan_stream(product, Workers(1, 1, memory_bytes, False), None, is_written=False)

    np.save(tmp_path / "x.npy", np.ones((20_000, 8)))
    with open_folder(tmp_path / "data") as folder:
        journal, first = Journal(tmp_path / "journal", folder.disk), plan(1 << 20)
        answer = StepDone({"result": np.ones((first.edges[0], 8))}, 0, 0)
        assert not [*finished.replay(journal, first)]
        for _ in range(pieces):
            finished.record(journal, first, finished.Finished(first.steps[:1], [answer], True))
        assert [piece.steps for piece in finished.replay(journal, plan(1 << 20))] == [
            first.steps[:1]
        ] * pieces
        assert not [*finished.replay(journal, plan(1 << 30))]
        np.save(tmp_path / "x.npy", np.zeros((20_001, 8)))
        with pytest.raises(tilemul.ConflictError, match=r"x\.npy' changed after the job began"):
            next(finished.replay(journal, plan(1 << 30)))
