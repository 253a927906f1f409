"""A safetensors file that is laid out first and filled in afterwards, through mapped arrays."""

import math
from collections.abc import Mapping

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.raw import Shape
from tilemul._contract.wire import tensors
from tilemul_workers import Disk, Draft


def map_results(disk: Disk, layout: Mapping[str, tuple[Shape, DType]]) -> tuple[Draft, dict[str, Array]]:
    header, offsets = tensors.header(layout)
    nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    draft = disk.draft(len(header) + nbytes, [header])
    return draft, {
        name: np.frombuffer(draft.mapping(), dtype, math.prod(shape), offsets[name]).reshape(shape)
        for name, (shape, dtype) in layout.items()
    }
