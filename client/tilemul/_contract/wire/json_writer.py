"""Writes arrays as JSON in bounded pieces: making Python numbers takes memory and holds the GIL."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.json_arrays import dumps
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.raw import Shape

PIECE_ITEMS = 1 << 14


def _items(shape: Shape) -> int:
    """Counts an array's numbers, or its empty lists if it has no numbers."""
    return math.prod(shape[: shape.index(0)] if 0 in shape else shape)


def count_items(outputs: Mapping[str, AnyMatrix]) -> int:
    return sum(
        2 * out.data.size + out.indptr.size if isinstance(out, Csr) else _items(out.shape)
        for out in outputs.values()
    )


def json_pieces(outputs: Mapping[str, AnyMatrix]) -> Iterator[bytes]:
    """Writes each output with its shape and dtype. Several become the members of an object."""
    if len(outputs) == 1:
        yield from _matrix(*outputs.values())
        return
    for index, (name, output) in enumerate(outputs.items()):
        yield (b"," if index else b"{") + dumps(name) + b":"
        yield from _matrix(output)
    yield b"}"


def _matrix(matrix: AnyMatrix) -> Iterator[bytes]:
    yield dumps({"shape": matrix.shape, "dtype": matrix.dtype.name})[:-1]
    for member in ("data", "indices", "indptr") if isinstance(matrix, Csr) else ("data",):
        yield b"," + dumps(member) + b":"
        yield from list_pieces(getattr(matrix, member) if isinstance(matrix, Csr) else np.asarray(matrix))
    yield b"}"


def list_pieces(array: Array) -> Iterator[bytes]:
    """The array's values as nested lists."""
    if _items(array.shape) <= PIECE_ITEMS:
        yield dumps(array)
        return
    step = PIECE_ITEMS // _items(array.shape[1:])
    for start in range(0, len(array), step or 1):
        yield b"," if start else b"["
        yield from [dumps(array[start : start + step])[1:-1]] if step else list_pieces(array[start])
    yield b"]"
