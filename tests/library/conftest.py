import pytest

import tilemul


@pytest.fixture
def lib():
    with tilemul.embedded(threads=2) as embedded:
        yield embedded


@pytest.fixture
def placed(lib, ray_tm):
    """The client for each value of `placement`: the library, or a server with Ray's workers."""
    return {"auto": lib, "workers": ray_tm}
