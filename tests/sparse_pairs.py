"""Sparse operands for tests of sparse times sparse, and their exact product."""

from fractions import Fraction

import numpy as np
import scipy.sparse

from tilemul_workers._engine.reference import finish_in_any_order
from tilemul_workers._ops.epilogue import Epilogue, finish


def skewed(random, lines, depth, terms, dtype, values="normal", vocabulary=60):
    """Lines of about so many terms, a few of them common. Some lines are empty, zero, or repeated."""
    shares = 1 / np.arange(1, vocabulary + 1)
    stored = random.random((lines, vocabulary)) < shares * terms / shares.sum()
    stored[random.random(lines) < 0.1] = False
    if values == "ties" or np.dtype(dtype).kind != "f":
        full = random.integers(-1 if np.dtype(dtype).kind in "if" else 0, 4, stored.shape).astype(dtype)
    else:
        full = random.standard_normal(stored.shape).astype(dtype)
        full = np.abs(full) if values == "positive" else -np.abs(full) if values == "negative" else full
        if values == "special":
            odd = random.random(stored.shape) < 0.05
            full[odd] = random.choice([np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, -1e-30], odd.sum())
    full[random.random(lines) < 0.05] = 0
    stored[lines // 2 :: 7], full[lines // 2 :: 7] = stored[:1], full[:1]
    # In a huge depth, the terms come in clusters of neighbours.
    places = np.arange(vocabulary) // 4 * ((depth - 4) // (vocabulary // 4 - 1)) + np.arange(vocabulary) % 4
    places = np.random.default_rng(depth).permutation(places)
    rows, columns = np.nonzero(stored)
    return scipy.sparse.csr_array((full[stored], (rows, places[columns])), shape=(lines, depth))


def _fma32(a, b, c):
    """The product is exact in float64, and a sum that is rounded to odd rounds well again."""
    product, c = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + c
    moved = total - product
    error = (product - (total - moved)) + (c - moved)
    is_off = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(is_off, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def _fma64(a, b, c):
    total = a * b + c
    for at in np.flatnonzero(np.isfinite(total) & (a * b != 0) & (c != 0)):
        total[at] = Fraction(a[at]) * Fraction(b[at]) + Fraction(c[at])
    return total


def exact_sums(a, b, sums, fused=True):
    """Of each line of `a` with each line of `b`, and whether they share an index."""
    total, shared = np.zeros((a.shape[0], b.shape[0]), sums), np.zeros((a.shape[0], b.shape[0]), bool)
    add = {"float32": _fma32, "float64": _fma64}.get(fused and np.dtype(sums).name, lambda x, y, z: x * y + z)
    a_lines, b_lines = (np.repeat(np.arange(x.shape[0]), np.diff(x.indptr)) for x in (a, b))
    for term in np.intersect1d(a.indices, b.indices):
        left, right = (x.ravel() for x in np.meshgrid(*(np.flatnonzero(x.indices == term) for x in (a, b))))
        where = a_lines[left], b_lines[right]
        with np.errstate(all="ignore"):
            total[where] = add(a.data[left].astype(sums), b.data[right].astype(sums), total[where])
        shared[where] = True
    return total, shared


def inverse_norms(lines, dtype):
    with np.errstate(all="ignore"):
        rows = np.split(lines.data.astype(np.float64) ** 2, lines.indptr[1:-1])
        norms = np.sqrt([np.append(0, row).cumsum()[-1] for row in rows])
        inverses = np.where(norms == 0, 0, np.where(np.isinf(norms), np.nan, 1 / norms))
        return inverses.clip(max=np.finfo(dtype).max).astype(dtype)


def cosine_steps(a, b, dtype):
    """The arrays of a cosine's epilogue."""
    steps = {}
    for name, lines, shape in [("row", a, (-1, 1)), ("column", b, (1, -1))]:
        inverses, sums = inverse_norms(lines, dtype), np.zeros(lines.shape[0], dtype)
        add, lengths = _fma32 if dtype == np.float32 else _fma64, np.diff(lines.indptr)
        with np.errstate(all="ignore"):
            for at in range(lengths.max(initial=0)):
                values = lines.data[lines.indptr[:-1][lengths > at] + at].astype(dtype)
                sums[lengths > at] = add(values, values, sums[lengths > at])
            selves = sums * (inverses * inverses)
        steps[f"{name}_norm"] = inverses.reshape(shape)
        steps[f"{name}_self"] = np.where((selves > 0) & (selves < 1), selves, 1).reshape(shape)
    return steps


def _levelled(lines):
    """The lines, with those of extreme norms scaled by a power of two."""
    lines = lines.copy()
    for row in np.split(lines.data, lines.indptr[1:-1]):
        if 0 < np.linalg.norm(row.astype(np.float64)) < 2.0**-40:
            row[:] = np.ldexp(row, -np.frexp(np.abs(row).max())[1])
    return lines


def exact_scores(a, b, options, fused=True):
    """The scores as they are ranked, and which of them are candidates."""
    is_whole = a.dtype.kind != "f"
    if is_cosine := options.get("metric") == "cosine":
        a, b = _levelled(a), _levelled(b)
    dtype, steps = np.dtype(np.int64) if is_whole else a.dtype, {}
    in_float64 = is_cosine and not (fused or is_whole)  # as the reference sums
    sums, shared = exact_sums(a, b, np.float64 if in_float64 else dtype, fused)
    if is_cosine:
        dtype = np.dtype(np.float64) if is_whole else dtype
        steps = cosine_steps(a, b, dtype)
    steps |= {
        name: np.atleast_2d(options[name]).astype(dtype) for name in ("bias", "scale") if name in options
    }
    epilogue = Epilogue(dtype, is_whole, **steps)
    return finish_in_any_order(sums, epilogue, 0) if in_float64 else finish(sums, epilogue), shared
