"""Requests that a server batches still get their own answers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilemul


@pytest.mark.parametrize("side", ["a", "b"])
def test_concurrent_requests_keep_their_own_bits_and_errors(ray_tm, side):
    weights = np.random.default_rng(0).integers(-128, 128, (4096, 4096), np.int8)
    stored, rows = ray_tm.put(weights), np.random.default_rng(1).integers(0, 3, (96, 4096), np.uint8)
    rows[::16] = 255
    bias = 2**31 - 1 - 100_000  # only the large rows overflow

    def ask(row):
        try:
            return (
                ray_tm.matmul(row, stored, bias=bias)
                if side == "a"
                else ray_tm.matmul(stored.T, row, bias=bias)
            ).tolist()
        except tilemul.ResultOverflowError:
            return None

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(ask, rows))
    expected = (rows.astype(np.float64) @ weights + bias).astype(int).tolist()
    assert results == [None if index % 16 == 0 else row for index, row in enumerate(expected)]
