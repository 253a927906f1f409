"""What an update costs as a collection grows, and the memory that long texts take. Embedded, in a folder.

Beside its text, a row has a vector of one number. The memory includes the indexes, and the caller's batch.
"""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tilemul
from benchmarks.hardware import THREADS
from benchmarks.harness import Call, heading, normal, race, row
from benchmarks.memory import proc_bytes

ROWS, DIM = 100_000, 64
TEXT_BYTES, BATCH_TEXT_BYTES, GOAL_BYTES = 10**9, 10**7, 10**8

_Steps = Callable[[tilemul.Embedded, int], Iterator[str]]  # each step yields its name when it is done


def _updating(tm: tilemul.Embedded, rows: int) -> Call:
    """Loads a collection, and returns a call that updates another of its rows each time."""
    docs, vectors = tm.create_collection(f"rows{rows}", DIM), normal(ROWS, DIM)
    for start in range(0, rows, ROWS):
        ids = range(start, start + ROWS)
        docs.upsert(ids, vectors + start, [{"tenant": n % 100, "read": 0} for n in ids])
    turns = zip(
        itertools.cycle(np.random.default_rng(0).permutation(rows)[:ROWS].tolist()), itertools.count(1)
    )

    def update() -> None:
        id, turn = next(turns)
        assert docs.update([id], set={"read": turn}) == 1

    update()
    assert docs.count({"read": 1}) == 1
    return update


def updates(_: None) -> None:
    heading("Updating metadata")
    with tempfile.TemporaryDirectory() as folder, tilemul.embedded(THREADS, data_dir=folder) as tm:
        large, small = _updating(tm, 10 * ROWS), _updating(tm, ROWS)
        time.sleep(5)  # for the packing that follows a load
        row(f"one row of {10 * ROWS:,}", race(large, {f"one of {ROWS:,}": small}), 0.9)


def _writing(tm: tilemul.Embedded, length: int) -> Iterator[str]:
    docs, rows, step = tm.create_collection("texts", 1), TEXT_BYTES // length, BATCH_TEXT_BYTES // length
    for start in range(0, rows, step):
        ids = range(start, start + step)
        texts = (f"{os.urandom(length // 2 - 5).hex()} {n:09}" for n in ids)
        docs.upsert(
            ids, normal(step, 1), [{"body": text, "part": n % 4} for n, text in zip(ids, texts, strict=True)]
        )
    yield "loading"
    assert docs.update(where={"part": 1}, set={"read": True}) == rows // 4
    yield "updating a quarter"
    assert docs.delete(where={"part": 0}) == rows // 4
    while docs.info().bytes > 0.76 * TEXT_BYTES + 80 * rows:
        time.sleep(0.1)
    yield "merging, after a quarter is deleted"


def _reading(tm: tilemul.Embedded, length: int) -> Iterator[str]:
    docs = tm.collection("texts")
    assert len(docs.search(normal(1), where={"read": True})) == 10
    yield "opening, to the first filtered search"
    assert docs.count({"body": {"$contains": " 000000007"}}) == 1
    yield "`$contains` on every text"


def _peaks(steps: _Steps, folder: Path, length: int) -> dict[str, int]:
    """The greatest resident size by the end of each step, less that with an empty collection."""
    with tilemul.embedded(THREADS) as tm:
        tm.create_collection("empty", 1).search(normal(1))
    before = proc_bytes(os.getpid(), "status", "VmRSS")
    with tilemul.embedded(THREADS, data_dir=folder) as tm:
        return {name: proc_bytes(os.getpid(), "status", "VmHWM") - before for name in steps(tm, length)}


def long_texts(_: None) -> None:
    print("\n## Memory for 1 GB of text in metadata\n")
    print("| texts of | peak up to | resident | goal |\n|---|---|---|---|")
    for length in (1000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            for steps in (_writing, _reading):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    peaks = pool.submit(_peaks, steps, Path(folder), length).result()
                for name, nbytes in peaks.items():
                    verdict = "" if nbytes < GOAL_BYTES else ", **short**"
                    print(
                        f"| {length:,} bytes | {name} | {nbytes / 1e6:.0f} MB | 100 MB{verdict} |", flush=True
                    )


SUITES = {"updates": updates, "long_texts": long_texts}
CONTEXT = contextlib.nullcontext
