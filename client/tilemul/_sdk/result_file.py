"""Writes a result that was computed in this process to `out=`, in the form that a server would have sent."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import TypeAlias

import numpy as np

from tilemul._contract import json_arrays
from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.raw import Shape
from tilemul._contract.wire import npy, tensors
from tilemul._contract.wire.json_writer import json_pieces
from tilemul._sdk.bodies import Destination, destination
from tilemul._sdk.operands import FilePath

_Types: TypeAlias = Mapping[str, tuple[Shape, DType, bool]]  # by name, and whether each is sparse
_MAPPED_BYTES = 64 << 20


class ResultFile:
    """A large binary result is computed straight into the file, as `mapped`, so it need not fit in memory."""

    def __init__(self, to: Destination, types: _Types) -> None:
        self.path, self._sink, self._accept = to.path, to.sink, to.accept
        self.mapped: dict[str, Array] | None = None
        is_sparse, dense = (
            any(sparse for *_, sparse in types.values()),
            {name: x[:2] for name, x in types.items()},
        )
        is_npy = bool(types) and self._is_npy([dtype for _, dtype in dense.values()], sparse=is_sparse)
        nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in dense.values())
        if to.sink is None or to.accept == json_arrays.MEDIA_TYPE or is_sparse or nbytes <= _MAPPED_BYTES:
            return
        header, offsets = tensors.header(dense)
        if is_npy:
            header = npy.header(*dense["result"])
            offsets = {"result": len(header)}
        with open(to.sink.file.name, "r+b") as file:
            # Writing to a mapped hole on a full disk would kill the process.
            getattr(os, "posix_fallocate", lambda fd, _, size: os.truncate(fd, size))(
                file.fileno(), 0, len(header) + nbytes
            )
            memory = mmap.mmap(file.fileno(), 0)
        memory.write(header)
        self.mapped = {name: np.ndarray(*dense[name], memory, offset) for name, offset in offsets.items()}

    def write(self, arrays: Mapping[str, AnyMatrix]) -> bool:
        """Writes the arrays to the file. Returns False if there is none, and they stay in memory."""
        if self._sink is None or self.mapped is not None:
            return self._sink is not None
        first, *_ = values = list(arrays.values())
        if self._accept == json_arrays.MEDIA_TYPE:
            self._sink.file.writelines(json_pieces(arrays))
        elif self._is_npy([each.dtype for each in values], sparse=not isinstance(first, np.ndarray)):
            self._sink.file.writelines(npy.encode(np.asarray(first)))
        else:
            self._sink.file.writelines(tensors.encode(arrays))
        return True

    def _is_npy(self, dtypes: list[DType], *, sparse: bool) -> bool:
        fits = len(dtypes) == 1 and npy.holds(dtypes[0]) and not sparse
        if self._accept == npy.MEDIA_TYPE and not fits:
            raise InvalidRequestError("not .npy", status=HTTPStatus.NOT_ACCEPTABLE)  # `destination` says why
        return fits and self._accept != tensors.MEDIA_TYPE


@contextlib.contextmanager
def result_file(out: FilePath | None, types: _Types) -> Iterator[ResultFile]:
    """Opens a result's file, which appears whole or not at all. `types` describes the arrays, if known."""
    with destination(out) as to:
        yield ResultFile(to, types)
