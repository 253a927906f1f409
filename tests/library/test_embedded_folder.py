"""`embedded(data_dir=)` keeps a server's folder, with its promises, through kills, forks and Ctrl-C."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import scipy.sparse

import tilemul
from tests.servers import local_server, wait_until
from tests.slow_product import SLOW_OPTIONS, slow_operand

VECTORS = np.random.default_rng(0).standard_normal((8000, 32), np.float32)

PRELUDE = """
import gc, os, signal, sys, threading, numpy as np, tilemul
VECTORS = np.random.default_rng(0).standard_normal((8000, 32), np.float32)
tm = tilemul.embedded(data_dir=sys.argv[1] or None)
docs = tm.create_collection("docs", 32, exist_ok=True)
"""


def python(code, folder):
    forks = "-Wignore:This process:DeprecationWarning"  # Python 3.12 warns of any fork beside a thread
    return [sys.executable, forks, "-c", PRELUDE + code, str(folder)]


def run(code, folder=""):
    done = subprocess.run(python(code, folder), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(params=["memory", "folder"])
def folder_or_memory(request, tmp_path):
    return tmp_path if request.param == "folder" else ""


def test_what_was_stored_is_there_when_the_folder_is_opened_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tilemul.embedded(data_dir="new/index") as tm:
        monkeypatch.chdir("/")
        w = tm.put(VECTORS, "w")
        tm.put(scipy.sparse.eye_array(3), "eye")
        tm.matmul(w.T, w, store_as="gram")
        docs = tm.create_collection("docs", 32)
        docs.upsert(range(8000), VECTORS, [{"n": n % 5} for n in range(8000)])
        docs.upsert(["last"], VECTORS[:1])
        docs.delete(where={"n": 1})
        hits = docs.search(VECTORS[0])
    with tilemul.embedded(data_dir=tmp_path / "new/index") as tm:
        assert [matrix.name for matrix in tm.matrices()] == ["eye", "gram", "w"]
        assert np.array_equal(tm.matrix("gram").download(), tm.matmul(VECTORS.T, "w"))
        again = tm.collection("docs").search(VECTORS[0])
        assert (again.ids, again.scores.tobytes()) == (hits.ids, hits.scores.tobytes())
        assert (again.ids[:2], tm.collection("docs").count()) == ([0, "last"], 6401)


def test_old_content_has_a_servers_grace_period(tmp_path, monkeypatch):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        ids = [tm.put(VECTORS[:n], "w").id for n in (1, 2, 3)]
        assert tm.matrix(ids[0]).shape == (1, 32)
        assert tm.prune().matrices == 2
        tm.put(VECTORS[:4], "w")
        later = time.time() + 25 * 3600
        monkeypatch.setattr(time, "time", lambda: later)
        tm.put(VECTORS[:5], "other")
        assert [matrix.name for matrix in tm.matrices()] == ["other", "w"]
    assert len(os.listdir(tmp_path / "matrices")) == 2


def test_a_server_and_the_library_open_each_others_folder_and_a_job_keeps_its_operand(tmp_path):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        tm.create_collection("docs", 32).upsert(range(8000), VECTORS)
    with local_server(data_dir=tmp_path) as running, tilemul.Client(running.url) as server:
        assert server.collection("docs").search(VECTORS[7], 1).ids == [7]
        server.collection("docs").upsert(["served"], -VECTORS[:1])
        with pytest.raises(tilemul.ConflictError, match=f"connect to it at {server.url}"):
            tilemul.embedded(data_dir=tmp_path)
        operand = slow_operand(server)
        job = server.submit(operand, operand, **SLOW_OPTIONS)
        operand.delete()
    files = sorted(tmp_path.glob("*/*"))
    assert {path.name for path in files} >= {f"{job.id}.request", f"b3-{operand.id[3:]}.safetensors"}
    with tilemul.embedded(data_dir=tmp_path) as tm:
        assert tm.collection("docs").search(-VECTORS[0], 1).ids == ["served"]
        assert (tm.matrices(), tm.prune().matrices) == ([], 0)
        slow_operand(tm).delete()
    assert sorted(tmp_path.glob("*/*")) == files


def test_a_second_opener_is_told_to_use_a_server_until_the_first_is_closed_or_dropped(tmp_path):
    first = tilemul.embedded(data_dir=tmp_path)
    refused = subprocess.run(python("", tmp_path), capture_output=True, text=True)
    assert "ConflictError" in refused.stderr
    assert "use a server" in refused.stderr
    with pytest.raises(tilemul.ConflictError, match="use a server"):
        tilemul.embedded(data_dir=tmp_path)
    first.close()
    before = set(threading.enumerate())
    tilemul.embedded(data_dir=tmp_path).create_collection("docs", 32).upsert([1], VECTORS[:1])
    wait_until(lambda: not set(threading.enumerate()) - before)
    assert run("print(docs.count())", tmp_path) == "1\n"


def test_scikit_learns_fitted_samples_do_not_stay_in_the_folder(tmp_path):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        fitted = tilemul.sklearn.KNeighborsTransformer(n_neighbors=1, client=tm).fit(VECTORS)
        assert fitted.kneighbors(VECTORS[5:7])[1].tolist() == [[5], [6]]
        assert len(tm.matrices()) == 1
    assert os.listdir(tmp_path / "matrices") == []


def test_a_bad_data_dir_is_named(tmp_path):
    (tmp_path / "file").touch()
    for bad in ("", 3, b"x", "s3://bucket/index", "a\0b", tmp_path / "file", tmp_path / "file" / "below"):
        with pytest.raises(tilemul.InvalidRequestError, match="folder"):
            tilemul.embedded(data_dir=bad)


def test_errors_about_the_disk_do_not_speak_of_a_server(small_disk, caplog):
    with tilemul.embedded(data_dir=small_disk) as tm:
        with pytest.raises(tilemul.StorageFullError) as full:
            tm.put(np.ones((1024, 1024)))
        tm.put(VECTORS, "w")
    [path] = (small_disk / "matrices").iterdir()
    os.truncate(path, 1000)
    with tilemul.embedded(data_dir=small_disk) as tm, pytest.raises(tilemul.DamagedDataError) as damaged:
        tm.matmul("w", VECTORS[0])
    assert "server" not in f"{full.value} {damaged.value}"
    assert str(path) in caplog.text


@pytest.mark.parametrize("acknowledged", [1, 14, 45])
def test_sigkill_of_a_writer_loses_nothing_that_it_acknowledged(tmp_path, acknowledged):
    code = """
for step in range(10**6):
    rows = 5000 if step % 7 == 6 else 300
    docs.upsert(range(rows), VECTORS[:rows] + step, [{"step": step}] * rows)
    tm.put(VECTORS[:100] + step, "w")
    print(step, flush=True)
"""
    with subprocess.Popen(python(code, tmp_path), stdout=subprocess.PIPE) as writer:
        lines = [writer.stdout.readline() for _ in range(acknowledged)]
        writer.kill()
        last = int([*lines, *writer.stdout][-1])
    with tilemul.embedded(data_dir=tmp_path) as tm:
        rows = tm.collection("docs").get(range(5000))
        steps = np.float32([fields["step"] for fields in rows.metadata])
        assert set(steps[:300]) in ({last}, {last + 1})
        assert set(steps[300:]) == ({steps[0] - (steps[0] + 1) % 7} if steps[0] >= 6 else set())
        assert np.array_equal(rows.vectors, VECTORS[: len(rows)] + steps[:, None])
        assert any(np.array_equal(tm.matrix("w").download(), VECTORS[:100] + x) for x in (last, last + 1))
    assert os.listdir(tmp_path / "scratch") == []


def test_a_forked_child_reads_and_can_neither_write_nor_harm_the_folder(tmp_path):
    run("docs.upsert(range(8000), VECTORS)", tmp_path)
    code = """
tm.put(VECTORS, "w")
for closes in (True, False):
    if not (child := os.fork()):
        assert docs.search(VECTORS[5], 1).ids == [5] and tm.matmul("w", VECTORS[0]).shape == (8000,)
        for write in (lambda: docs.delete([5]), lambda: tm.put([1]), lambda: tm.delete("w"), docs.drop):
            try:
                write()
            except tilemul.ConflictError as error:
                assert "use a server" in str(error)
            else:
                sys.exit("it wrote")
        if closes:
            tm.close()
        del tm, docs
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    docs.upsert([str(closes)], VECTORS[:1])
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run(python(code, tmp_path)).returncode == -signal.SIGKILL
    assert run("print(docs.count(), tm.matrix('w').shape)", tmp_path) == "8002 (8000, 32)\n"


def test_a_child_that_outlives_its_parents_client_does_not_keep_the_folder(tmp_path):
    code = """
docs.upsert(range(8000), VECTORS)
closed, says_closed = os.pipe()
if not (child := os.fork()):
    os.read(closed, 1)
    os._exit(docs.count() != 8000)
tm.close()
with tilemul.embedded(data_dir=sys.argv[1]) as again:
    again.collection("docs").drop()
os.write(says_closed, b".")
print(os.waitpid(child, 0)[1])
"""
    assert run(code, tmp_path) == "0\n"


def test_a_child_forked_amid_writes_has_a_whole_copy_of_what_is_in_memory():
    code = """
def write():
    while True:
        docs.upsert(range(600), VECTORS[:600])
        tm.put(np.random.rand(9), "w")
docs.upsert(range(600), VECTORS[:600])
threading.Thread(target=write, daemon=True).start()
for _ in range(15):
    if not (child := os.fork()):
        signal.alarm(100)
        docs.upsert(range(600, 8000), VECTORS[600:])
        tm.put(VECTORS, "w")
        os._exit(docs.count() != 8000 or docs.search(VECTORS[7000], 1).ids != [7000])
    assert os.waitpid(child, 0)[1] == 0
print(docs.count(), flush=True)
os._exit(0)
"""
    assert run(code) == "600\n"


def test_a_child_forked_while_a_thread_reads_a_cached_mask_can_filter():
    code = """
docs.upsert(range(600), VECTORS[:600], [{"n": n} for n in range(600)])
tm._library.collections.stop_upkeep()
where = {"n": {"$lt": 9}, "$id": {"$gte": 2}}
assert docs.count(where=where) == 7
def hold():
    for segment, *_ in tm._library.collections["docs"].snapshot().parts:
        segment.columns()._lock.acquire(), segment.id_columns()._lock.acquire()
(holder := threading.Thread(target=hold)).start(), holder.join()
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(docs.count(where=where))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run(code) == "7\n"


def test_an_interrupt_in_a_write_leaves_no_lock_held_and_memory_as_the_database(folder_or_memory):
    code = """
import random
def interrupt(*_):
    global is_interrupted
    is_interrupted = True  # Python drops an exception that is raised within a finalizer
    raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
def state(tm):
    rows = tm.collection("docs").get(range(40))
    return rows.ids, rows.vectors.tobytes(), [(x.name, x.id) for x in tm.matrices()]
random.seed(0)
tm.put(VECTORS[0], "w")
for step in range(300):
    is_interrupted = False
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
        while not is_interrupted:
            docs.upsert(range(step % 20, step % 20 + 20), VECTORS[step : step + 20])
            tm.put(VECTORS[step], "w")
            docs.delete([step % 40])
    except KeyboardInterrupt:
        pass
tm.prune()
before = state(tm)
assert tm._library.collections["docs"]._tables.live_rows() == docs.count() == len(before[0])
tm.close()
print(not sys.argv[1] or state(tilemul.embedded(data_dir=sys.argv[1])) == before)
"""
    done = subprocess.run(python(code, folder_or_memory), capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def test_it_writes_after_the_main_thread_has_returned_and_in_exit_handlers(folder_or_memory):
    code = """
import atexit
def work(name):
    docs.upsert(range(8000), VECTORS)
    docs.delete(range(10))
    tm.put(VECTORS, name).delete()
    print(name, docs.count())
atexit.register(work, "handler")
threading.Thread(target=lambda: (threading.main_thread().join(), work("thread"))).start()
"""
    assert run(code, folder_or_memory) == "thread 7990\nhandler 7990\n"


def test_opening_and_searching_start_no_process_and_import_nothing_heavy(tmp_path):
    run("docs.upsert(range(8000), VECTORS)", tmp_path)
    code = """
assert docs.search(VECTORS[3], 1).ids == [3]
heavy = {"scipy", "pyarrow", "pandas", "chardet", "rich", "httpx", "ssl", "asyncio", "ray", "tilemul_service"}
print(sorted(heavy & sys.modules.keys()))
import psutil
print(psutil.Process().children())
"""
    assert run(code, tmp_path) == "[]\n[]\n"


def test_without_a_folder_segments_merge_in_memory_and_go_with_their_collection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tilemul.embedded() as tm:
        docs, vectors = tm.create_collection("docs", 32), VECTORS.copy()
        for _ in range(6):
            docs.upsert(range(8000), vectors)
        vectors[:] = 0
        wait_until(lambda: docs.info().bytes < 1.2 * VECTORS.nbytes)
        assert np.array_equal(docs.get(range(8000)).vectors, VECTORS)
        docs.drop()
        contents = tm._library.matrices.contents
        wait_until(lambda: gc.collect() >= 0 and not contents._by_id)
    assert os.listdir(tmp_path) == []
