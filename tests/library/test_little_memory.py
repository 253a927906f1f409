"""Under `ulimit -v`, what does not fit is a `TooLargeError`, and the next call works."""

import json
import subprocess
import sys

import pytest

_PROGRAM = """
import json, resource, sys, numpy as np, psutil, scipy.sparse, tilemul
from tilemul_workers._ops.threshold import SparseJoiner

gathered, add = [], SparseJoiner.add
SparseJoiner.add = lambda self, at, part: gathered.append(len(part["data"])) or add(self, at, part)
tm, rows = tilemul.embedded(threads=1, data_dir=sys.argv[1] or None), np.ones((12_000, 4), np.float32)
huge, large = np.broadcast_to(np.float32(1), (60_000, 10_000)), np.ones((10_000, 8000), np.float32)
docs, sparse = tm.create_collection("docs", 10_000), scipy.sparse.csr_array(rows[:, :1])
tm.matmul(rows[:9], tm.put(rows).T, threshold=0)
limit = psutil.Process().memory_info().vms + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
calls = {
    "put": lambda: np.ones(10_000, np.float32) @ tm.put(large),
    "converting put": lambda: tm.put(huge, dtype="float64"),
    "pack": lambda: tm.pack(huge, (4, 4)),
    "prepare": lambda: tm.prepare(huge),
    "upsert": lambda: docs.upsert(range(60_000), huge.view(np.int32)),
    "dense": lambda: rows @ tm.put(rows).T,
    "list": lambda: tm.matmul([huge[0]] * 60_000, huge[0]),
    "threshold": lambda: tm.matmul(rows, rows.T + 1, threshold=0),
    "symmetric": lambda: tm.matmul(rows, rows.T, threshold=0, metric="cosine"),
    "sparse": lambda: tm.matmul(sparse, sparse.T, threshold=0),
}
outcomes = {}
for name, call in calls.items():
    gathered.clear()
    try:
        call()
    except Exception as error:
        outcomes[name] = type(error).__name__, sum(gathered) < 3_000_000
print(json.dumps([list(calls), outcomes, tm.matmul(rows[:2000], rows[:1500].T, threshold=0).nnz]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce the limit")
@pytest.mark.parametrize("has_folder", [False, True])
def test_each_call_is_refused_before_much_is_gathered(has_folder, tmp_path):
    command = [sys.executable, "-c", _PROGRAM, str(tmp_path) * has_folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names, outcomes, entries = json.loads(done.stdout)
    assert outcomes == {name: ["TooLargeError", True] for name in names}
    assert entries == 3_000_000
