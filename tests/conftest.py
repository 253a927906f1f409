import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tilemul
from tests.servers import local_server, running_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the marks
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, one process runs each file, and one runs all that use `ray_server`."""
    if config.getoption("loadgroup", False):
        for item in items:
            group = (
                "ray" if "ray_server" in item.fixturenames else f"{item.path.parent.name}/{item.path.stem}"
            )
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def published():
    """The folder of test values that other projects published. It is no part of this one."""
    beside = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PUBLISHED_TEST_DATA", beside))
    if not folder.is_dir():
        pytest.skip("PUBLISHED_TEST_DATA names no folder")
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A real HTTP server over the library's backend. It starts no Ray."""
    with local_server(data_dir=tmp_path_factory.mktemp("data")) as running:
        yield running


@pytest.fixture(scope="session")
def ray_server(tmp_path_factory):
    """`tilemul serve` as it ships, for tests of Ray's workers and store."""
    with running_server(data_dir=tmp_path_factory.mktemp("data")) as running:
        yield running


@pytest.fixture(scope="session")
def tm(server):
    with tilemul.Client(server.url) as client:
        yield client


@pytest.fixture(params=["server", "memory", "folder"])
def any_tm(request, tmp_path):
    """A client of each backend in turn."""
    if request.param == "server":
        yield request.getfixturevalue("tm")
    else:
        with tilemul.embedded(data_dir=tmp_path / "data" if request.param == "folder" else None) as embedded:
            yield embedded


@pytest.fixture(scope="session")
def ray_tm(ray_server):
    with tilemul.Client(ray_server.url) as client:
        yield client


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)
