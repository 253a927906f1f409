"""A product that takes far longer than any test waits, though its operand and result are small."""

import numpy as np

SLOW_OPTIONS = {"transpose_b": True, "top_k": 1, "kernel": "portable"}


def slow_operand(tm):
    """Multiply this by itself with `SLOW_OPTIONS`, and cancel."""
    return tm.put(np.random.default_rng(0).standard_normal((250_000, 16)), "slow-operand")
