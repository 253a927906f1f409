"""Ctrl-C may come at any point of a product, and a thread may go on after the main one has returned."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import tilemul
from tests.servers import wait_until

WEIGHTS = np.random.default_rng(0).integers(-9, 9, (40, 600)).astype(np.float32)
X = np.ones((2, 40), np.float32)


def is_interrupted(work, at, handler):
    """Calls the handler at the nth point where Python looks for signals: around every call."""
    points = itertools.count()

    def interrupt(frame, event, argument):
        if event == "c_return" and argument.__name__ == "__enter__" and sys.version_info[:2] != (3, 14):
            return  # no other version looks there
        if event in ("call", "c_return") and next(points) == at:
            handler()

    try:
        sys.setprofile(interrupt)
        work()
    except (KeyboardInterrupt, TimeoutError):
        pass
    finally:
        sys.setprofile(None)
    return next(points) > at


def raising(kind):
    def handler():
        raise kind

    return handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("way", ["prepared", "planned", "queued", "in tiles", "search"])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])  # the second is an ordinary exception
def test_after_an_interrupt_at_any_point_the_next_product_works_and_nothing_stays_pinned(
    lib, way, kind, monkeypatch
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
        if not is_interrupted(work, at, raising(kind)):
            break
        work()
    assert at > 50
    with scheduler.batcher.turn:
        lib.clear_cache()
    cache, admission = scheduler.cache, scheduler._executor._admission
    assert (cache._entries, cache._pinned, sum(cache._used.values())) == ({}, {}, 0)
    assert (admission._small, admission._large) == ({}, {})


@pytest.mark.parametrize("way", ["product", "prepared", "planned", "search", "listing"])
def test_a_handler_may_multiply_search_and_read_at_any_point_of_another_call(way, tmp_path):
    with tilemul.embedded(data_dir=tmp_path) as tm:
        w, docs = tm.put(WEIGHTS, "w"), tm.create_collection("docs", dim=40, metric="dot")
        docs.upsert(range(50), WEIGHTS.T[:50], [{"n": n} for n in range(50)])
        layer, numbers = tm.prepare(w), itertools.count()

        def search():
            n = next(numbers)  # so that no filter is remembered
            assert docs.search(X[0], where={"n": {"$in": [n % 50, -n - 1]}}).ids == [n % 50]

        def product(x):
            assert (x @ w == x @ WEIGHTS).all()

        ways = {
            "product": lambda: product(X),
            "prepared": lambda: np.testing.assert_equal(layer(X)[0, 0], WEIGHTS[:, 0].sum()),
            "planned": lambda: product(X),
            "search": search,
            "listing": lambda: (tm.matrices(), tm.collections(), tm.cache()),
        }

        def handler():
            product(3 * X)
            ways[way]()

        ways[way]()
        for at in itertools.count():
            if way == "planned":
                tm.clear_cache()
            if not is_interrupted(ways[way], at, handler):
                break
        assert at > 30


def test_a_handler_within_a_call_is_refused_a_write_and_may_close(lib, monkeypatch):
    docs, scheduler = lib.create_collection("docs", dim=40), lib._library.scheduler
    docs.upsert([1], X[:1])

    def handler(*_):
        with pytest.raises(tilemul.ConflictError, match="signal handler"):
            docs.upsert([2], X[:1])
        lib.close()
        sys.exit()

    monkeypatch.setattr(scheduler._executor, "run_small", handler)
    with pytest.raises(SystemExit):
        docs.search(X[0])
    wait_until(lambda: scheduler._closed)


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

_HANDLER_THAT_MULTIPLIES = """
import signal, numpy as np, tilemul
tm, x, sums = tilemul.embedded(), np.ones((1, 64), np.float32), []
w = tm.put(np.ones((64, 64), np.float32))
x @ w
signal.signal(signal.SIGALRM, lambda *_: sums.append((2 * x @ w).sum()))
for turn in range(300):
    signal.setitimer(signal.ITIMER_REAL, 1e-5 + turn % 97 * 1e-6)
    while len(sums) == turn:
        assert (x @ w).sum() == 4096
print(*set(sums))
"""

_FIRST_USE_AFTER_THE_MAIN_THREAD = """
import pathlib, tempfile, threading

def work():
    threading.main_thread().join()
    import tilemul
    with tempfile.TemporaryDirectory() as folder, tilemul.embedded(data_dir=folder + "/data") as tm:
        (table := pathlib.Path(folder, "x.csv")).write_text("1,2")
        print(tilemul.matmul([2], [3]), (tm.put(table) @ [1, 1]).sum())

threading.Thread(target=work).start()
"""

_FINALIZER_AT_EXIT = """
import sys, tilemul

class Owner:
    def __init__(self):
        self.tm = tilemul.embedded()
        self.w, self.itself = self.tm.put([1], "w"), self

    def __del__(self, is_finalizing=sys.is_finalizing):
        self.w.delete()
        self.tm.close()
        print(is_finalizing())

owner = Owner()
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
    [
        (_REAL_SIGNALS, "4096.0"),
        (_HANDLER_THAT_MULTIPLIES, "8192.0"),
        (_AFTER_THE_MAIN_THREAD, "2048.0 8.0 ['a']"),
        (_FIRST_USE_AFTER_THE_MAIN_THREAD, "6 3.0"),
        (_FINALIZER_AT_EXIT, "True"),
    ],
    ids=["signals", "handler", "exit", "first use at exit", "finalizer"],
)
def test_in_a_process_of_its_own(script, printed):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (printed.split(), "")
