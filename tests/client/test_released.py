"""A program written against a release keeps working."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.interface import facts
from tests.servers import clean_environment

ROOT = Path(__file__).parents[2]
RELEASE = "f7de926"


def test_every_released_name_signature_flag_and_route_is_still_there(server):
    released = set((ROOT / "tests" / "released_interface.txt").read_text().splitlines())
    assert sorted(released - facts(server.url)) == []


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "client", "examples"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


# The release's SDK, with its private server swapped for this one.
_WITH_OLD_SDK = """
import runpy, sys, tilemul
assert tilemul.__file__.startswith(sys.argv[1])
_, _, url, *sys.argv = sys.argv
tilemul.local = lambda **flags: tilemul.Client(url)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_EVERY_CALL = """
import asyncio, numpy as np, scipy.sparse, tilemul
tm, x = tilemul.local(), np.arange(12.0).reshape(3, 4)
w = tm.put(x, "released")
assert tm.matrix("released") == w and w in tm.matrices() and (w.download() == x).all()
assert (tm.matmul(w, w.T, bias=[1, 2, 3], placement="workers") == x @ x.T + [1, 2, 3]).all()
assert tm.topk(x, w.T, 1)[1].tolist() == [[2]] * 3 and tm.explain(x, w.T).b.cached
job = tm.submit(scipy.sparse.csr_array(x), w.T, store_as="released-gram")
assert (job.result().download() == x @ x.T).all() and job.trace()["traceEvents"] and tm.jobs()[0].id == job.id
assert (tm.unpack(tm.pack(w, (2, 2)), x.shape) == x).all() and tm.cache().entries and tm.cluster().workers
assert asyncio.run(tilemul.AsyncClient(tm.url).matmul([1.0] * 3, "released")).tolist() == [12, 15, 18, 21]
tm.delete("released-gram"), w.delete()
try:
    tm.matrix("released")
except tilemul.NotFoundError:
    print("done")
"""


@pytest.mark.parametrize("script", ["every_call.py", "examples/first_product.py", "examples/pagerank.py"])
def test_the_released_sdk_runs_against_this_server(release, server, script):
    (release / "every_call.py").write_text(_EVERY_CALL)
    done = subprocess.run(
        [sys.executable, "-c", _WITH_OLD_SDK, release, server.url, release / script],
        env=clean_environment({"PYTHONPATH": str(release / "client")}),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr
