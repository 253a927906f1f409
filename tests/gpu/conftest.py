import pytest

import tilemul
from tests.gpu import device


@pytest.fixture(scope="session", autouse=True)
def _has_a_gpu():
    device.prepare()


@pytest.fixture(scope="module")
def shared_lib():
    """For tests that leave no mark on it, as opening a GPU takes a while."""
    with tilemul.embedded(threads=2, gpus=1) as embedded:
        yield embedded


@pytest.fixture
def lib():
    with tilemul.embedded(threads=2, gpus=1) as embedded:
        yield embedded
