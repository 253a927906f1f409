"""A server contacts nothing that it was not told of, leaves nothing behind, and does not outlive its Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import tilemul
from tests.hosts import family, is_gone, named, network
from tests.servers import PATIENCE_SECONDS, clean_environment, running_server, wait_until
from tests.users import as_another_user, needs_root

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

_PRIVATE_SESSION = """
import numpy as np, tilemul
with tilemul.local() as tm:
    w = tm.put(np.ones((512, 1024), np.float32))
    assert tm.matmul(np.ones((4, 512), np.float32), w, placement="workers").sum() == 4 * 512 * 1024
"""
_CLUSTER_SESSION = """
from tests.clusters import SMALL_CACHE, running_cluster, spread_product
with running_cluster(2, *SMALL_CACHE) as nodes:
    spread_product(nodes.tm)
"""

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def ray_folder(server):
    return Path(named(server.process, "raylet").environ()["HOME"])


def addresses_used(session, trace):
    """The addresses that the script and all its descendants bind, and those that they connect or send to."""
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    subprocess.run(
        ["strace", "-f", "--seccomp-bpf", "-e", calls, "-s0", "-o", trace, sys.executable, "-c", session],
        env=clean_environment(),
        cwd=Path(__file__).parents[2],
        check=True,
        timeout=PATIENCE_SECONDS,
    )
    bound, contacted = set(), set()
    for call, address in re.findall(
        r' (\w+)\(.*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()
    ):
        (bound if call == "bind" else contacted).add(address.removeprefix("::ffff:"))
    return bound, contacted


@needs_strace
def test_a_default_server_connects_and_listens_on_loopback_only(tmp_path):
    # On a test host there is another interface to be tempted by, and a stray packet has nowhere to go.
    with network(1) as (host,), host.entered():
        bound, contacted = addresses_used(_PRIVATE_SESSION, tmp_path / "calls")
    assert bound - {"::1"} == contacted - {"::1"} == {"127.0.0.1"}


@needs_strace
def test_a_cluster_contacts_its_own_nodes_only(tmp_path):
    _, contacted = addresses_used(_CLUSTER_SESSION, tmp_path / "calls")
    assert "127.0.0.1" in contacted
    assert contacted <= {"127.0.0.1", "::1", "10.77.0.1", "10.77.0.2"}


def test_workers_are_processes_at_normal_priority_within_the_cores(server, tm):
    workers, cores = tm.cluster().workers, len(psutil.Process().cpu_affinity())
    assert sum(worker.threads for worker in workers) <= cores
    assert len({worker.pid for worker in workers} - {server.process.pid}) == len(workers)
    for worker in workers:
        assert worker.kernels
        process = psutil.Process(worker.pid)
        assert process.nice() == psutil.Process(server.process.pid).nice()


@needs_root
def test_another_user_cannot_reach_rays_files(server):
    [store] = (part for part in named(server.process, "raylet").cmdline() if "store_socket_name" in part)
    socket_path = Path(store.partition("=")[2])
    assert socket_path.is_socket()
    for path in (
        socket_path,
        socket_path.parents[1] / "logs",
        ray_folder(server) / "ray_bootstrap_config.yaml",
    ):
        with as_another_user(os.stat, path) as outcome:
            assert isinstance(outcome, PermissionError), path


def test_ray_takes_no_call_without_the_token_which_no_command_line_shows(server):
    raylet = named(server.process, "raylet")
    token = raylet.environ()["RAY_AUTH_TOKEN"]
    for process in set(family(server.process)) - {psutil.Process(server.process.pid)}:
        assert token not in " ".join(process.cmdline())
    [address] = (part.partition("=")[2] for part in raylet.cmdline() if part.startswith("--gcs-address"))
    ask = f"import ray._raylet as r; r.GcsClient(address={address!r}).get_all_node_info(timeout=60)"
    for given, works in ((token, True), ("0" * 64, False)):
        variables = raylet.environ() | {"RAY_AUTH_TOKEN": given}
        done = subprocess.run([sys.executable, "-c", ask], env=variables, capture_output=True, text=True)
        assert (done.returncode == 0, "Authentication" in done.stderr) == (works, not works), done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_no_signal_leaves_a_process_a_folder_or_shared_memory(number):
    with running_server() as server, tilemul.Client(server.url) as tm:
        w = tm.put(np.ones((1024, 1024), np.float32))
        tm.matmul(np.ones((2, 1024), np.float32), w, placement="workers", cache_b="always")
        processes, folder = family(server.process), ray_folder(server)
        store = [area.path for area in named(server.process, "raylet").memory_maps() if "plasma" in area.path]
        psutil.Process(tm.cluster().workers[0].pid).suspend()  # It cannot notice anything by itself.

        server.process.send_signal(number)
        status = server.process.wait(PATIENCE_SECONDS)
        if number == signal.SIGKILL:
            wait_until(lambda: all(map(is_gone, processes)))
        assert status == (-number if number == signal.SIGKILL else 0)
        assert all(map(is_gone, processes))
        assert not folder.exists()
        assert store
        assert all(path.endswith("(deleted)") or not Path(path).exists() for path in store)


@pytest.mark.parametrize("victim", ["raylet", "gcs_server", "keeper"])
def test_the_server_exits_when_ray_dies(victim):
    with running_server("--workers", 1) as server:
        processes, folder = family(server.process), ray_folder(server)
        keeper = named(server.process, "raylet").parent()
        (keeper if victim == "keeper" else named(server.process, victim)).kill()
        assert server.process.wait(PATIENCE_SECONDS) != 0
        wait_until(lambda: all(map(is_gone, processes)))
        assert not folder.exists()


def test_evicted_shards_leave_the_store_though_workers_kept_views_of_them():
    x = np.ones((2, 1024), np.float32)
    with running_server("--object-store-bytes", "128MiB") as server, tilemul.Client(server.url) as tm:
        for value in range(16):
            w = tm.put(np.full((1024, 4096), value, np.float32))
            assert (tm.matmul(x, w, placement="workers", cache_b="always") == 1024 * value).all()
        assert tm.cache().evictions
        # A full store would have made Ray map a second file, on disk.
        assert sum("plasma" in area.path for area in named(server.process, "raylet").memory_maps()) == 1
