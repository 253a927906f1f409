import pytest

import tilemul


@pytest.fixture
def lib():
    with tilemul.embedded(threads=2) as embedded:
        yield embedded
