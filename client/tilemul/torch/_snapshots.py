"""Notices every change to a weight, without reading it.

A tensor's version misses writes through `.data` and NumPy. A snapshot instead shares the weight's memory,
copy on write. Whatever asks to write to the weight moves it to new memory, and leaves the snapshot as it was.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilemul._contract.dtypes import BFLOAT16, Array

_OWN_USES = 2  # of a storage: the weight's, and that of the object through which it is asked


def place_of(weight: Tensor) -> tuple[Any, ...]:
    """A weight's address and layout. While its snapshot lives, these change whenever its values do."""
    return weight.const_data_ptr(), weight.shape, weight.stride()


class _Snapshot:
    """Shows a tensor to NumPy without asking to write, and keeps it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.const_data_ptr(), True),
            "typestr": np.dtype(np.float32).str,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.element_size() for stride in tensor.stride()),
        }


def snapshot(weight: Tensor) -> Array | None:
    """A float32 weight's values, which will never change. None if NumPy or another process can write them."""
    storage = weight.untyped_storage()
    was_exported = not storage.resizable()
    if was_exported and torch._C._storage_Use_Count(storage._cdata) > _OWN_USES:
        return None
    try:
        return np.asarray(_Snapshot(torch._lazy_clone(weight.detach())))
    except RuntimeError:  # PyTorch does not own its memory
        return None


def narrowest(values: Array) -> Array:
    """A bfloat16 view of float32 values, if that loses no bit. Most language models were published so."""
    halves = values[..., None].view(np.uint16)
    low, high = (0, 1) if sys.byteorder == "little" else (1, 0)
    return values if halves[..., low].any() else halves[..., high].view(BFLOAT16)
