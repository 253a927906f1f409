"""Finds the principal axes along which a scan should read its matrix first, and how many of them.

Real embeddings keep most of their energy in few directions. Gaussian data does not, and queries may be unlike
the matrix. So the choice is made by trial, on a sample. No result depends on it: `_c/multiply/scan.c` needs
only axes that together lengthen no vector.
"""

import numpy as np
from blake3 import blake3

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.packed_side import Axes
from tilemul_workers._machine.blas import NO_FORK

SAMPLED_LINES = 8192
DEPTHS = range(96, 2049)
"""Where PCA prefixes are tried. Shorter lines gain too little, and longer ones need too long a search."""

_STEP = 32  # a whole window of the 8-bit kernels
_TRIED_LINES = 128
_TYPICAL_K = 10
_QUANTIZATION_SLACK = 0.015  # of |q| |x|
_SURVIVOR_COST = 25  # in lines read whole, for a batch of queries, with those that a low cutoff lets through
_MOST_COST = 0.75  # of reading every line whole


def _norms(lines: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", lines, lines))
    return norms


def _usable(lines: Array, *, unit: bool) -> Array:
    """The lines that are neither zero nor too long to be bounded, as float32 of a moderate size."""
    norms = _norms(lines)
    keep = (norms > 2.0**-30) & (norms < 2.0**30)
    usable: Array = (lines[keep] / (norms[keep, None] if unit else 1)).astype(np.float32)
    return usable


def _costs(queries: Array, lines: Array, rank: int, *, nearest: bool) -> Array:
    """What a scan would read with each number of axes, as a share of all. Both sides are along the axes."""
    depth, squares = lines.shape[1], [_norms(side) ** 2 for side in (queries, lines)]
    bias = -squares[1] / 2 if nearest else 0
    cutoffs = -np.partition(-(queries @ lines.T + bias), rank - 1, axis=1)[:, rank - 1 : rank]
    known = bias + _QUANTIZATION_SLACK * np.outer(*map(np.sqrt, squares))
    costs = []
    for stop in range(_STEP, depth // 2 + 1, _STEP):
        prefixes = [side[:, stop - _STEP : stop] for side in (queries, lines)]
        known += prefixes[0] @ prefixes[1].T
        squares = [
            (rest - _norms(prefix) ** 2).clip(min=0) for rest, prefix in zip(squares, prefixes, strict=True)
        ]
        survivors = (known + np.outer(*map(np.sqrt, squares)) >= cutoffs).mean()
        costs.append(stop / depth + _SURVIVOR_COST * survivors)
    return np.array(costs)


def _contraction(axes: Array) -> Axes:
    """The same span, mixed so that a prefix's coordinates are alike in size, which suits one int8 scale."""
    mixing, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((len(axes), len(axes))))
    exact = mixing @ axes
    while True:
        rows = exact.astype(np.float16)
        longest = np.linalg.norm(rows.astype(np.float64), 2)
        if longest <= 1 - 2.0**-30:
            return Axes(rows, blake3(rows.tobytes()).digest())
        exact /= longest + 2.0**-13


def find_axes(sample: Array, lines: int, queries: Array, *, unit: bool, nearest: bool) -> Axes | None:
    """From a float64 sample of so many lines. None if prefixes would not pay, for its lines or these queries.

    With `unit` the scores are cosines, and with `nearest` they are distances.
    """
    with NO_FORK, np.errstate(all="ignore"):
        sample, queries = _usable(sample, unit=unit), _usable(queries, unit=unit)
        tried = np.zeros(len(sample), bool)
        tried[:: max(1, len(sample) // _TRIED_LINES)] = True
        own, sample = sample[tried], sample[~tried]
        if len(sample) < 2 * sample.shape[1] or not len(queries):
            return None
        directions = _usable(sample, unit=True)
        axes = np.linalg.eigh((directions.T @ directions).astype(np.float64))[1].T[::-1]
        turn, rank = axes.T.astype(np.float32), max(1, round(_TYPICAL_K * len(sample) / lines))
        rotated = sample @ turn
        for_own, for_queries = (_costs(x @ turn, rotated, rank, nearest=nearest) for x in (own, queries))
        best = int(for_own.argmin())
        if max(for_own[best], for_queries[best]) > _MOST_COST:
            return None
        return _contraction(axes[: (best + 1) * _STEP])
