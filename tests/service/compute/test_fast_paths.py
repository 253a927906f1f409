"""Batching and prepared products change only a product's time, so their counters show that they happen."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tilemul
from tests.clusters import metric
from tests.servers import wait_until


def test_a_product_finds_its_plan_prepared_from_its_second_time_on(tm):
    stored, before = tm.put(np.full((33, 35), 2.0)), metric(tm.url, "tilemul_replays_total")
    assert [(np.full(33, value) @ stored)[0] for value in (1.0, 2.0, 3.0, 4.0, 5.0)] == [
        66,
        132,
        198,
        264,
        330,
    ]
    assert metric(tm.url, "tilemul_replays_total") - before == 4


def crowd_until(tm, counter, value):
    """Sends rows of this value from many threads at once, until the counter moves."""
    stored, before = tm.put(np.full((4096, 4096), 127, np.int8)), metric(tm.url, counter)

    def ask(_):
        try:
            return int(tm.matmul(np.full(4096, value, np.uint8), stored, bias=2**31 - 10**6)[0])
        except tilemul.ResultOverflowError:
            return None

    def has_moved():
        with ThreadPoolExecutor(16) as pool:
            results = set(pool.map(ask, range(64)))
        return metric(tm.url, counter) > before and results

    return wait_until(has_moved)


def test_products_that_queue_up_merge(tm):
    assert crowd_until(tm, "tilemul_merges_total", 1) == {2**31 - 10**6 + 4096 * 127}
    assert metric(tm.url, "tilemul_merged_products_total") >= 2 * metric(tm.url, "tilemul_merges_total")


def test_a_merge_that_falls_apart_is_counted_and_logged(tm, server):
    assert crowd_until(tm, "tilemul_failed_merges_total", 255) == {None}
    wait_until(lambda: "runs apart" in server.log.read_text())
