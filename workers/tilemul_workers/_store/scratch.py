"""Room for what a server reads and converts: large data lies in drafts, which the quota counts."""

import math
from collections.abc import Iterable

import numpy as np

from tilemul._contract.dtypes import Array, DType
from tilemul._contract.raw import Buffer, Shape
from tilemul_workers._files.scratch import Scratch
from tilemul_workers._store.disk import Disk

_IN_MEMORY_BYTES = 32 << 20


class DiskScratch(Scratch):
    """Keeps large data in mapped files, each of which goes when its last array does."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk

    def empty(self, shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= _IN_MEMORY_BYTES:
            return np.empty(shape, dtype)
        with self._disk.draft(nbytes) as draft:
            return np.frombuffer(draft.detach(), dtype).reshape(shape)

    def join(self, pieces: Iterable[Buffer]) -> Buffer:
        start, rest = bytearray(), iter(pieces)
        for piece in rest:
            start += piece
            if len(start) > _IN_MEMORY_BYTES:
                with self._disk.draft(len(start), [start]) as draft:
                    del start
                    draft.append(rest)
                    return draft.detach()
        return start
