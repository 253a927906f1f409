"""A server in bad surroundings: a stopped raylet, a full /dev/shm, few open files, a `numpy.py` nearby."""

import os
import resource
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest

import tilemul
from tests.hosts import can_isolate, family, named, network
from tests.servers import PATIENCE_SECONDS, running_server, wait_until

pytestmark = pytest.mark.skipif(not can_isolate(), reason="needs the right to make namespaces")

MIB = 1 << 20
# The server gets a small /dev/shm of its own, a low limit of open files, and a folder to start in.
_SURROUNDINGS = 'mount -t tmpfs -o size=256m shm /dev/shm && ulimit -Sn 256 && cd "$0" && exec "$@"'
# A machine with TPUs. The function that would ask the metadata server only leaves a mark.
_PRETEND_TPUS = """
import os, pathlib, sys
if any(argument.endswith(("keeper", "tilemul_service")) for argument in sys.orig_argv):
    import importlib.abc, importlib.machinery
    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, name, path, target=None):
            if name != "ray._private.accelerators.tpu":
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            run, folder = spec.loader.exec_module, pathlib.Path(__file__).parent
            def run_and_pretend(module):
                run(module)
                module._get_tpu_metadata = lambda key: (folder / "asked").touch()
                module.TPUAcceleratorManager.get_current_node_num_accelerators = staticmethod(lambda: 4)
                (folder / f"{os.getpid()}.pretends").touch()
            spec.loader.exec_module = run_and_pretend
            return spec
    sys.meta_path.insert(0, Finder())
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, hooks = tmp_path_factory.mktemp("start"), tmp_path_factory.mktemp("hooks")
    for module in ("numpy", "ml_dtypes", "cffi", "_cffi_backend"):
        (folder / f"{module}.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nraise ImportError\n")
    (hooks / "sitecustomize.py").write_text(_PRETEND_TPUS)
    path = os.pathsep.join(filter(None, [str(hooks), os.getenv("PYTHONPATH")]))
    # -P, as the `tilemul` command has no current folder on its own path either.
    start = ["unshare", "--mount", "sh", "-c", _SURROUNDINGS, folder, sys.executable, "-P"]
    program = [*start, "-m", "tilemul_service"]
    with (
        network(1) as (host,),
        host.entered(),
        running_server("--deadline-seconds", 3, env={"PYTHONPATH": path}, program=program) as server,
        tilemul.Client(server.url, retries=0) as tm,
    ):
        yield SimpleNamespace(server=server, tm=tm, folder=folder, hooks=hooks)


def ones(*shape):
    return np.ones(shape, np.float32)


def readiness(site):
    return httpx.get(f"{site.server.url}/readyz", trust_env=False, timeout=PATIENCE_SECONDS)


def test_modules_in_the_current_folder_are_not_run(site):
    assert site.tm.matmul(ones(2, 3), ones(3, 2), placement="workers").tolist() == [[3, 3], [3, 3]]
    assert not (site.folder / "ran").exists()


def test_ray_does_not_look_for_accelerators(site):
    keeper = named(site.server.process, "raylet").parent()
    assert (site.hooks / f"{keeper.pid}.pretends").exists()
    assert not (site.hooks / "asked").exists()


def test_every_process_raises_its_limit_of_open_files(site):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for process in family(site.server.process):
        assert process.rlimit(psutil.RLIMIT_NOFILE)[0] >= min(hard, 65_536)


def test_deadlines_hold_while_the_raylet_is_stopped_and_the_server_recovers(site):
    tm, raylet, x = site.tm, named(site.server.process, "raylet"), ones(2, 1024)
    cached, doomed, uncached = (tm.put(ones(1024, 1024) * value) for value in (1, 2, 3))
    for stored in (cached, doomed):
        tm.matmul(x, stored, cache_b="always")

    raylet.suspend()
    try:
        assert (tm.matmul(x, cached) == 1024).all()
        stuck = [
            tm.submit(x, uncached, cache_b="always"),  # to be held in the store
            tm.submit(ones(200, 1024), ones(1024, 200), placement="workers"),  # too large a message
            tm.submit(ones(1024, 2), ones(2, 1024), placement="workers"),  # too large a result
        ]
        assert "raylet" in wait_until(lambda: (reply := readiness(site)).status_code == 503 and reply).text
        for job in stuck:
            with pytest.raises(tilemul.DeadlineError):
                job.result(PATIENCE_SECONDS)
        tm.clear_cache()  # Freeing shards must not wait for the store either.
        assert tm.matmul([[2.0]], [[3.0]]) == 6
    finally:
        raylet.resume()

    wait_until(lambda: readiness(site).status_code == 200)
    assert (tm.matmul(x, uncached, cache_b="always", placement="workers") == 3072).all()


def test_a_full_dev_shm_fails_the_request_and_not_the_server(site):
    tm, filler = site.tm, Path(f"/proc/{site.server.process.pid}/root/dev/shm/filler")
    x, stored, workers = ones(2, 1024), tm.put(ones(1024, 8192)), tm.cluster().workers
    cached = tm.put(ones(1024, 1024) * 5)
    tm.matmul(x, cached, cache_b="always")
    products = [
        (x, stored, {"cache_b": "always"}),
        (x, stored, {"cache_b": "never"}),
        (ones(200, 1024), ones(1024, 200), {}),
        (ones(2048, 2), ones(2, 2048), {}),
    ]
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free)
    try:
        for a, b, options in products:
            with pytest.raises(tilemul.UnavailableError, match="/dev/shm is full"):
                tm.matmul(a, b, placement="workers", **options)
        assert (tm.matmul(x, cached, placement="workers") == 5120).all()
        wait_until(lambda: "/dev/shm is full" in site.server.log.read_text())
    finally:
        filler.unlink()

    for a, b, options in products:
        assert (tm.matmul(a, b, placement="workers", **options) == a.shape[1]).all()
    assert tm.cluster().workers == workers
