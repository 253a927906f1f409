"""The benchmark's own code, small, so that the first card does not meet a slip in it."""

import pytest

from tests.gpu.device import emulated


@emulated
def test_every_row_is_checked_and_printed(capsys):
    pytest.importorskip("torch")
    from benchmarks import gpu

    gpu.products("cpu", 144)
    gpu.searches("cpu", 5200, 32, [1, 40])
    assert capsys.readouterr().out.count("x (") == 6
