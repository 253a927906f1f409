"""Starts a server, stores a matrix, multiplies against it twice, and checks the result against NumPy."""

import time

import numpy as np

import tilemul

random = np.random.default_rng(0)
weights = random.standard_normal((4096, 4096), np.float32)
x = random.standard_normal((256, 4096), np.float32)
gigaflops = 2 * len(x) * weights.size / 1e9

with tilemul.local() as tm:
    print(f"A server with {len(tm.cluster().workers)} workers is at {tm.url}")
    stored = tm.put(weights, name="weights")
    print(f"Stored {stored.name}: {stored.shape} {stored.dtype}")
    plan = tm.explain(x, stored, placement="workers")
    print(
        f"Plan: kernel {plan.kernel}, {plan.tiles} tiles in {plan.traversal} order, on the {plan.placement}"
    )

    for call in ("first", "second"):
        before, start = tm.cache(), time.perf_counter()
        y = tm.matmul(x, stored, placement="workers")
        seconds, after = time.perf_counter() - start, tm.cache()
        print(
            f"The {call} call: {seconds * 1e3:.0f} ms, {gigaflops / seconds:.0f} Gflop/s, "
            f"{after.hits - before.hits} cache hits, {after.misses - before.misses} misses"
        )

expected = x @ weights
np.testing.assert_allclose(y, expected, atol=1e-3)
print(f"It matches NumPy: the largest difference is {np.abs(y - expected).max():.1e}")
