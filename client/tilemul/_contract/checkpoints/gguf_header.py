"""A GGUF file's list of tensors, from the `gguf` package's reader.

That reader opens only a path, reads past the end of a cut file, and makes arrays for each word of a
vocabulary, which takes seconds. So we start it on a buffer, and replace two of its private methods.
"""

import math
import struct
from typing import Any, NamedTuple

import gguf
import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, Error
from tilemul._contract.raw import Buffer, Shape, checked_shape

_PREAMBLE = struct.Struct("<4sIQQ")
_MOST_ENTRIES = 1 << 16
_MOST_HEADER_BYTES = 256 << 20
_TYPES = {int(kind): kind for kind in gguf.GGMLQuantizationType}


class Tensor(NamedTuple):
    type: str
    shape: Shape
    start: int
    block_values: int = 1
    block_bytes: int = 0  # also for a type that the package does not know

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) // self.block_values * self.block_bytes


class _Reader(gguf.GGUFReader):
    def __init__(self, buffer: Buffer) -> None:
        self.data = np.frombuffer(buffer, np.uint8)  # type: ignore[assignment]
        self.fields, self._buffer = {}, buffer  # type: ignore[assignment]

    def expect_bytes(self, stop: int) -> int:
        if stop > len(self.data):
            raise BadFileError("the GGUF file is truncated within its header")
        if stop > _MOST_HEADER_BYTES:
            raise BadFileError(f"the GGUF header is longer than {_MOST_HEADER_BYTES:,} bytes")
        return stop

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        self.expect_bytes(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        return self._past_array(orig_offs) - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]

    def _past_array(self, start: int) -> int:
        at = self.expect_bytes(start + 12)
        code, count = struct.unpack_from("<IQ", self._buffer, start)
        if scalar := self.gguf_scalar_to_np.get(kind := gguf.GGUFValueType(code)):
            return self.expect_bytes(at + count * np.dtype(scalar).itemsize)
        for _ in range(count):
            if kind is gguf.GGUFValueType.ARRAY:
                at = self._past_array(at)
            else:
                at = self.expect_bytes(at + 8 + int.from_bytes(self._buffer[at : at + 8], "little"))
        return at


def tensors_of(buffer: Buffer) -> dict[str, Tensor]:
    """Checks the header against the file's length."""
    reader = _Reader(buffer)
    reader.expect_bytes(_PREAMBLE.size)
    _, version, tensor_count, field_count = _PREAMBLE.unpack_from(buffer)
    if version not in gguf.READER_SUPPORTED_VERSIONS:
        kind = "big-endian" if version and not version % 2**16 else f"of version {version}"
        raise BadFileError(f"the GGUF file is {kind}; little-endian files of versions 2 and 3 are supported")
    if max(tensor_count, field_count) > _MOST_ENTRIES:
        raise BadFileError(f"the GGUF header claims more than {_MOST_ENTRIES:,} tensors or fields")
    try:
        end, fields = reader._build_tensor_info(
            reader._build_fields(_PREAMBLE.size, field_count), tensor_count
        )
    except Error:
        raise
    except (KeyError, RecursionError, ValueError) as error:
        raise BadFileError(f"the GGUF header is damaged: {str(error)[:200]}") from None
    base = end + -end % _alignment(reader)
    tensors = {field.name: _tensor(field, base) for field in fields}
    if len(tensors) < len(fields):
        raise BadFileError("the GGUF file holds two tensors of the same name")
    if (needed := max((tensor.stop for tensor in tensors.values()), default=0)) > len(buffer):
        raise BadFileError(
            f"the GGUF file is truncated: its header describes {needed:,} bytes, and it has {len(buffer):,}"
        )
    return tensors


def _alignment(reader: _Reader) -> int:
    if (field := reader.get_field(gguf.Keys.General.ALIGNMENT)) is None:
        return int(gguf.GGUF_DEFAULT_ALIGNMENT)
    if field.types != [gguf.GGUFValueType.UINT32] or int(field.contents()).bit_count() != 1:
        raise BadFileError("the GGUF header is damaged: general.alignment must be a power of two")
    return int(field.contents())


def _tensor(field: gguf.ReaderField, base: int) -> Tensor:
    *_, sizes, [code], [offset] = (part.tolist() for part in field.parts)
    shape = checked_shape(sizes[::-1], f"tensor {field.name[:60]!r}")
    if (kind := _TYPES.get(code)) is None:
        return Tensor(f"{code}, which is unknown", shape, base + offset)
    return Tensor(kind.name, shape, base + offset, *gguf.GGML_QUANT_SIZES[kind])
