"""System tests run against the server as it ships, with its Ray."""

import pytest


@pytest.fixture(scope="session")
def server(ray_server):
    return ray_server


@pytest.fixture(scope="session")
def tm(ray_tm):
    return ray_tm
