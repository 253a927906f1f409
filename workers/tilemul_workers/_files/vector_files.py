"""The files of nearest-neighbour benchmarks: .fvecs, .bvecs and .fbin.

Each row of .fvecs (float32) or .bvecs (uint8) follows its own length. An .fbin file (float32) starts with its
numbers of rows and columns. These counts are little-endian 32-bit integers. There is no magic number, so a
file is one of the three only if its counts add up to exactly its size.
"""

import codecs
import struct

import numpy as np

from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import BadFileError
from tilemul._contract.raw import Buffer, view
from tilemul_workers._files.reading import Reading
from tilemul_workers._operands.operand import Operand

# A count this small has two zero bytes, which no text holds unless it is UTF-32.
_MAX_COLUMNS = 65_535
_COUNT_BYTES = 4
_SAMPLED_VALUES = 1 << 16
# As float32, an integer up to this size is below 1e-14; a negative one is NaN, or below -1e14.
_LARGEST_LIKELY_INTEGER = 5 << 27


def may_begin(head: bytes) -> bool:
    """True if a file that starts like this could be one of the three, at some size."""
    is_utf32 = head.startswith(codecs.BOM_UTF32_LE) and not any(head[3::4])
    counts = struct.unpack_from("<2I", head.ljust(2 * _COUNT_BYTES, b"\0"))
    return any(0 < count <= _MAX_COLUMNS for count in counts) and not is_utf32


def recognises(buffer: Buffer) -> bool:
    return may_begin(bytes(buffer[:_SAMPLED_VALUES])) and bool(_interpretations(buffer))


def read(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    found = _interpretations(buffer)
    if len(found) > 1:
        both = " and as ".join(f"{name} of shape {matrix.shape}" for name, matrix in found.items())
        raise BadFileError(f"the file is ambiguous: its sizes add up as {both}; save it as .npy")
    [(name, matrix)] = found.items()
    if matrix.dtype.kind == "f" and _holds_integers(matrix):
        raise BadFileError(
            f"the file is laid out as {name}, but its values look like the 32-bit integers of "
            f"{name.replace('f', 'i')}, and nothing in it says which they are; save it as .npy"
        )
    if not matrix.flags.aligned:
        words = view(buffer, 0, (len(buffer) // matrix.itemsize,), matrix.dtype, reading.scratch.empty)
        matrix = _interpretations(words.view(np.uint8).data)[name]
    reading.notes.append(f"read the file as {name}")
    return Operand(matrix)


def _interpretations(buffer: Buffer) -> dict[str, Array]:
    """The file's matrix under each format that fits it, as views."""
    first, second = (int.from_bytes(buffer[at : at + _COUNT_BYTES], "little") for at in (0, _COUNT_BYTES))
    float32, found = DTYPES["float32"], {}
    for name, dtype in ((".fvecs", float32), (".bvecs", DTYPES["uint8"])):
        row_bytes = _COUNT_BYTES + first * dtype.itemsize
        if 0 < first <= _MAX_COLUMNS and len(buffer) % row_bytes == 0:
            rows = np.frombuffer(buffer, np.uint8).reshape(-1, row_bytes)
            lengths = rows[:, :_COUNT_BYTES].view(np.uint32)
            if lengths.min() == lengths.max():
                found[name] = rows[:, _COUNT_BYTES:].view(dtype)
    if first and 0 < second <= _MAX_COLUMNS and len(buffer) == 2 * _COUNT_BYTES + first * second * 4:
        found[".fbin"] = np.frombuffer(buffer, float32, offset=2 * _COUNT_BYTES).reshape(first, second)
    return found


def _holds_integers(matrix: Array) -> bool:
    """True if most values other than zero make sense only as int32, as the ids of neighbours do."""
    bits = matrix[: _SAMPLED_VALUES // matrix.shape[1]].view(np.int32).astype(np.int64)
    sizes = np.abs(bits[bits != 0])
    return bool(2 * np.count_nonzero(sizes < _LARGEST_LIKELY_INTEGER) > sizes.size)
