"""Where the arrays lie in a binary body. The next body with the same header and length needs no decoding."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import DType
from tilemul._contract.wire import npy
from tilemul._contract.wire.raw import Buffer, Shape

_MOST_HEADER_BYTES = 2048


class Place(NamedTuple):
    """`np.ndarray(shape, dtype, body, offset, strides)` is the array, in a body that is aligned."""

    name: str
    shape: Shape
    dtype: DType
    offset: int
    strides: tuple[int, ...]


def short_header(body: Buffer) -> bytes | None:
    """What would stand before the values, if the body is .npy or safetensors. None if that is long."""
    lead = bytes(body[:10])
    is_npy = lead[:6] == npy.MAGIC
    length = 10 + int.from_bytes(lead[8:], "little") if is_npy else 8 + int.from_bytes(lead[:8], "little")
    return bytes(body[:length]) if length <= _MOST_HEADER_BYTES else None


def find_places(decoded: Mapping[str, object], body: Buffer, header: bytes) -> list[Place] | None:
    """None unless what was decoded are views of the body, and all that follows its header."""
    places, sizes, start = [], {}, np.frombuffer(body, np.uint8).ctypes.data
    for name, array in decoded.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind == "b":  # a bool's byte must be checked
            return None
        offset = array.ctypes.data - start
        if not len(header) <= offset < len(body):
            return None
        places.append(Place(name, array.shape, array.dtype, offset, array.strides))
        sizes[offset] = array.nbytes
    return places if len(header) + sum(sizes.values()) == len(body) else None


def arrays_at(places: list[Place], body: Buffer) -> dict[str, np.ndarray]:
    return {
        name: np.ndarray(shape, dtype, body, offset, strides)
        for name, shape, dtype, offset, strides in places
    }
