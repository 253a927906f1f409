"""Vectors that keep their energy in few directions, as real embeddings do, and searching them often."""

import re
import time

import numpy as np

LINES, DEPTH = 33_000, 128  # just large enough for prefixes


def embeddings(count, seed=0):
    mixing = np.linalg.qr(np.random.default_rng(0).standard_normal((DEPTH, DEPTH)))[0]
    spread = np.where(np.arange(DEPTH) < 24, 1, 0.05)
    return np.float32(np.random.default_rng(seed).standard_normal((count, DEPTH)) * spread @ mixing)


def prefix_share(plan):
    """The percentage of the last search's scores that were taken by their prefixes."""
    return int(re.search(r"(\d+)% by PCA prefixes", plan.scan)[1])


def search_until(tm, queries, stored, is_reached, **options):
    """Gives the first plan that shows what was waited for."""
    for _ in range(1000):
        tm.matmul(queries, stored, **options)
        if is_reached(plan := tm.explain(queries, stored, **options)):
            return plan
        time.sleep(0.02)
    raise AssertionError(plan)
