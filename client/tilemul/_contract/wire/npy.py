"""NumPy's .npy format.

`numpy.load` would copy the data. NumPy parses the header, which takes longer than a small product, so parsed
headers are cached.
"""

import functools
import io
import math
from dataclasses import dataclass

import numpy as np

from tilemul._contract.dtypes import BFLOAT16, Array, DType, supported_dtype
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.raw import Allocate, Body, Buffer, Shape, checked_shape, view

MEDIA_TYPE = "application/x-npy"
MAGIC = b"\x93NUMPY"

_LENGTH_BYTES = {b"\x01": 2, b"\x02": 4, b"\x03": 4}  # by the format's major version
_MAX_HEADER_BYTES = 10_000  # NumPy's own limit


@dataclass(frozen=True)
class _Header:
    shape: Shape
    dtype: DType
    fortran_order: bool


def holds(dtype: DType) -> bool:
    """True if NumPy reads this type back from an .npy file."""
    return bool(dtype != BFLOAT16)


@functools.lru_cache(maxsize=256)
def header(shape: Shape, dtype: DType) -> bytes:
    """The file's header. Its length is a multiple of 64."""
    if not holds(dtype):
        raise InvalidRequestError("an .npy file cannot hold bfloat16; use safetensors, or ask for float32")
    descr, sizes = dtype.newbyteorder("<").str, tuple(map(int, shape))
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {sizes}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


def encode(array: Array) -> Body:
    """Encodes an array as a row-major file."""
    return Body(MEDIA_TYPE, header(array.shape, array.dtype), (array,))


def decode(buffer: Buffer, allocate: Allocate = np.empty) -> Array:
    """The array in a file, aligned and in native byte order: a view of the buffer where it can be."""
    found, offset = inspect(buffer, len(buffer))
    if found.fortran_order:
        return view(buffer, offset, found.shape[::-1], found.dtype, allocate).T
    return view(buffer, offset, found.shape, found.dtype, allocate)


def inspect(buffer: Buffer, file_bytes: int) -> tuple[_Header, int]:
    """Check the start of a file against the whole file's length. Gives the header and the data's offset."""
    lead = bytes(buffer[:12])
    if not lead.startswith(MAGIC):
        raise BadFileError("this is not an .npy file")
    if len(lead) < 12:
        raise BadFileError("the .npy file is truncated within its header")
    if lead[6:7] not in _LENGTH_BYTES:
        raise BadFileError(f"the .npy file has format version {lead[6]}; versions 1 to 3 can be read")
    start = 8 + _LENGTH_BYTES[lead[6:7]]
    length = int.from_bytes(lead[8:start], "little")
    if length > _MAX_HEADER_BYTES:
        raise BadFileError(f"the .npy header claims {length:,} bytes; the most is {_MAX_HEADER_BYTES:,}")
    offset = start + length
    if offset > len(buffer):
        raise BadFileError("the .npy file is truncated within its header")
    found = _parse_header(bytes(buffer[:offset]))
    needed, present = math.prod(found.shape) * found.dtype.itemsize, file_bytes - offset
    if present != needed:
        fault = "is truncated" if present < needed else "holds more than one array's data"
        raise BadFileError(
            f"the .npy file {fault}: {found.dtype.name} of shape {found.shape} takes {needed:,} bytes, "
            f"and {present:,} follow the header"
        )
    return found, offset


@functools.lru_cache(maxsize=256)
def _parse_header(lead: bytes) -> _Header:
    # Version 3 differs from 2 only in how the names of fields are encoded.
    read = np.lib.format.read_array_header_1_0 if lead[6] == 1 else np.lib.format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read(io.BytesIO(lead[8:]))
    except Exception:  # NumPy lets through whatever Python's parser and tokenizer raise
        raise BadFileError(
            "the .npy header is damaged: it needs 'descr', 'fortran_order' and 'shape'"
        ) from None
    if dtype.names is not None:
        raise BadFileError("the .npy file holds records with named fields; save a plain array of numbers")
    if dtype.hasobject:
        raise BadFileError(
            "the .npy file holds pickled Python objects, which are refused because loading them can run "
            "code; save an array of numbers"
        )
    if dtype == "V2" and b"<V2" in lead:  # how `numpy.save` writes bfloat16; two raw bytes are "|V2"
        dtype = BFLOAT16
    supported_dtype(dtype, "the .npy file's type")
    return _Header(checked_shape(shape, "the .npy file"), dtype, fortran_order)
