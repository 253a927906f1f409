"""Ctrl-C may come at any point of a product, and a thread may go on after the main one has returned."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

WEIGHTS = np.random.default_rng(0).integers(-9, 9, (40, 600)).astype(np.float32)
X = np.ones((2, 40), np.float32)


def is_interrupted(work, at):
    """Raises KeyboardInterrupt at the nth point where Python looks for signals: around every call."""
    points = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(points) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(points) > at  # a finalizer swallowed it


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["prepared", "planned", "queued", "in tiles", "search"])
def test_after_an_interrupt_at_any_point_the_next_product_works_and_nothing_stays_pinned(
    lib, way, monkeypatch
):
    w, scheduler = lib.put(WEIGHTS), lib._library.scheduler
    if way == "search":
        docs = lib.create_collection("docs", dim=40, metric="dot")
        docs.upsert(range(600), WEIGHTS.T)
    if way == "in tiles":
        monkeypatch.setattr("tilemul_workers._running.executor.INLINE_SECONDS", 0)
        monkeypatch.setattr(scheduler, "_small_operations", 0)
    if way == "queued":
        monkeypatch.setattr(scheduler.batcher, "call", scheduler.batcher._wait_for)

    def work():
        if way == "search":
            assert docs.search(X[0], 1).ids == [int((X[0] @ WEIGHTS).argmax())]
        else:
            assert (X @ w == X @ WEIGHTS).all()

    work()
    for at in itertools.count():
        if way in ("planned", "in tiles"):
            lib.clear_cache()
        if not is_interrupted(work, at):
            break
        work()
    assert at > 50
    with scheduler.batcher.turn:
        lib.clear_cache()
    cache, admission = scheduler.cache, scheduler._executor._admission
    assert (cache._entries, cache._pinned, sum(cache._used.values())) == ({}, {}, 0)
    assert (admission._small, admission._large) == ({}, {})


_REAL_SIGNALS = """
import signal, numpy as np, tilemul
tm, x = tilemul.embedded(), np.ones((1, 64), np.float32)
w = tm.put(np.ones((64, 64), np.float32))
x @ w
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(2000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-5 + turn % 97 * 1e-6)
        while True:
            x @ w
    except KeyboardInterrupt:
        pass
print((x @ w).sum())
"""

_AFTER_THE_MAIN_THREAD = """
import threading, numpy as np, tilemul
tm = tilemul.embedded(threads=2)

def work():
    threading.main_thread().join()
    w, x = tm.put(np.ones((2048, 4096), np.float32)), np.ones((1, 2048), np.float32)
    print((x @ w).max(), tm.matmul(np.ones((20_000, 8)), np.ones((8, 1000))).max())
    docs, batcher = tm.create_collection("docs", dim=2), tm._library.scheduler.batcher
    docs.upsert(["a"], [[1, 0]])
    with batcher.turn:
        queued = threading.Thread(target=lambda: print(docs.search([1, 0]).ids))
        queued.start()
        while not batcher._waiting:
            pass
    queued.join()

threading.Thread(target=work).start()
"""


@pytest.mark.parametrize(
    ("script", "printed"),
    [(_REAL_SIGNALS, "4096.0"), (_AFTER_THE_MAIN_THREAD, "2048.0 8.0 ['a']")],
    ids=["signals", "exit"],
)
def test_in_a_process_of_its_own(script, printed):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (printed.split(), "")
