"""The order of top-k: best value first, ties to the lower index, NaN last."""

from dataclasses import dataclass

import numpy as np

from tilemul_workers._types import Array, DType, is_integer


@dataclass(frozen=True)
class TopK:
    k: int
    largest: bool = True


def worst_value(dtype: DType, top: TopK) -> float:
    """With the highest index beside it, a blank that every candidate beats."""
    if not is_integer(dtype):
        return np.nan
    return int(np.iinfo(dtype).min if top.largest else np.iinfo(dtype).max)


def best(values: Array, indices: Array, top: TopK) -> dict[str, Array]:
    """The k best of each row's candidates, sorted. It also merges the candidates of several tiles."""
    if is_integer(values.dtype):
        keys = ~values if top.largest else values
    else:
        keys = values.astype(np.float64) * (-1 if top.largest else 1)  # NumPy sorts NaN last
    indices = np.broadcast_to(indices, values.shape)
    order = np.arange(len(values))[:, None], np.lexsort((indices, keys))[:, : top.k]
    return {"values": values[order], "indices": indices[order]}
