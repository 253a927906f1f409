"""Runs a script of writes, seals and merges again and again, and kills it one step later each time.

    python -m tests.library.collections.crashing FOLDER

Run n leaves the data folder FOLDER/n, and in FOLDER/n.acknowledged a byte for each call that returned.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np

from tests.library.collections import stores
from tilemul_workers._collections import merge_policy

_VECTORS = np.random.default_rng(0).standard_normal((60, 8), np.float32)
SCRIPT = [
    ("upsert", [1, 2, 3], _VECTORS[:3]),
    ("upsert", [3, "a"], _VECTORS[3:5]),
    ("update", [1, "a"], {"n": 1}),
    ("merge",),  # seals the tail
    ("upsert", list(range(2, 40)), _VECTORS[5:43]),  # a segment at once
    ("update", [1, 2], {"n": 2}),
    ("update", list(range(40)), {"text": "new labels for two segments"}, ["n"]),
    ("delete", [1, 7, 8]),
    ("merge",),  # two files, with dead rows
    ("upsert", [9], _VECTORS[50:51]),
]


def _run(root, acknowledged, fatal_step):
    steps = itertools.count()

    def step(*_):
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def stepping(function):
        return lambda *arguments, **options: (step(), function(*arguments, **options))[1]

    with stores.opened(root) as collections, acknowledged.open("wb", buffering=0) as log:
        collection = stores.create(collections, dim=8)
        collections.context.database._connection.set_trace_callback(step)  # before each, and each COMMIT
        os.fsync, os.replace, os.unlink = map(stepping, (os.fsync, os.replace, os.unlink))
        for name, *arguments in SCRIPT:
            if name == "merge":
                collection.merger.merge(lambda snapshot: range(len(snapshot.parts)))
                collections.context.reap()
                collections.context.disk.settle()
            else:
                getattr(stores, name)(collection, *arguments)
            step()
            log.write(b".")


if __name__ == "__main__":
    merge_policy.MOST_UNSEALED_BYTES, merge_policy._LEAST_REVISED_BYTES = 1000, 30
    folder = Path(sys.argv[1])
    for number in itertools.count():
        if not (child := os.fork()):
            _run(folder / str(number), folder / f"{number}.acknowledged", number)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(code)
