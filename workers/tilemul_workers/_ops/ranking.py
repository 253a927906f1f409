"""The order of scores: best first, ties to the lower index, NaN last."""

import numpy as np

from tilemul._contract.dtypes import Array, is_float


def ranks(scores: Array, *, largest: bool) -> Array:
    """Integers that rise as the scores get worse. The two zeros are equal, and so are all NaNs."""
    if not is_float(scores.dtype):
        return ~scores if largest else scores
    bits = scores.view(f"i{scores.itemsize}")
    worst = np.iinfo(bits.dtype).max
    signs = (~bits if largest else bits) >> 8 * scores.itemsize - 1
    keys: Array = ((bits & worst) ^ signs) - signs
    keys[np.isnan(scores)] = worst
    return keys


def best_positions(keys: Array, k: int) -> Array:
    """Where each row's k lowest keys stand, from left to right. Of equal keys, the first are taken."""
    cutoff = np.partition(keys, k - 1)[:, k - 1, None]
    better, tied = keys < cutoff, keys == cutoff
    room = k - better.sum(axis=1, keepdims=True)
    if (tied.sum(axis=1, keepdims=True) > room).any():
        tied &= tied.cumsum(axis=1) <= room
    return np.nonzero(better | tied)[1].reshape(len(keys), k)


def in_order(keys: Array, indices: Array) -> Array:
    """The positions that sort each row by its keys, and then by its indices."""
    if keys.size < 2048:
        return np.lexsort((indices, keys))
    # NumPy's unstable sort is several times faster, and most keys are alone. So only ties are sorted again.
    order = keys.argsort()
    rising = np.sort(keys)
    tied = np.zeros(keys.shape, bool)
    tied[:, 1:] = rising[:, 1:] == rising[:, :-1]
    tied[:, :-1] |= tied[:, 1:]
    row, place = np.nonzero(tied)
    among = order[row, place]
    order[row, place] = among[np.lexsort((indices[row, among], rising[row, place], row))]
    return order


def passing(scores: Array, allowed: Array | None, threshold: float | None, *, largest: bool) -> Array | None:
    """Which scores are allowed and at least as good as the threshold. None: all of them."""
    if threshold is None:
        return allowed
    good: Array = scores >= threshold if largest else scores <= threshold
    return good if allowed is None else good & allowed
