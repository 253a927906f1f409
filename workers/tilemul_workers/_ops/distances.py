"""From sums of squared differences to distances. It is the specification of `_c/multiply/distances.c`.

A sum that overflowed, or is so small that squares may have vanished, is made again in float64, from the first
difference to the last. Float64 differences are scaled by a power of two for that.
"""

from collections.abc import Callable

import numpy as np

from tilemul._contract.dtypes import Array

_LEAST_ROOTS = {4: 2.0**-50, 8: 2.0**-450}  # by the size of the sums' type
_SCALES = {4: 1.0, 8: 2.0**600}


def distances(sums: Array, differences: Callable[..., Array]) -> Array:
    """The roots of the sums. `differences` takes a sum's indices, and gives its terms before squaring."""
    with np.errstate(all="ignore"):
        roots: Array = np.sqrt(sums)
        for at in map(tuple, np.argwhere((roots < _LEAST_ROOTS[sums.itemsize]) | np.isinf(roots))):
            scale = _SCALES[sums.itemsize] ** (1 if roots[at] < 1 else -1)
            squares = np.square(differences(*at).astype(np.float64) * scale)
            roots[at] = np.sqrt(np.append(0, squares).cumsum()[-1]) / scale
    return roots
