"""The safetensors format: a JSON header, then the tensors' bytes.

The safetensors library copies whatever it reads from memory or writes, so it serves only as the tests' peer.
A sparse or quantized matrix `x` is several tensors, such as `x.data` and `x.indices`. See `KINDS`.
"""

import math
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tilemul._contract import json_arrays, long_json
from tilemul._contract.dtypes import DTYPES, Array, DType
from tilemul._contract.errors import BadFileError
from tilemul._contract.kinds import KINDS, AnyMatrix, Kind, kind_of
from tilemul._contract.raw import Allocate, Body, Buffer, Shape, checked_shape, view

MEDIA_TYPE = "application/x-safetensors"

DTYPE_OF_CODE = {
    name.replace("float", "f").replace("uint", "u").replace("int", "i").upper(): dtype
    for name, dtype in DTYPES.items()
}
_CODE_OF_DTYPE = {dtype: code for code, dtype in DTYPE_OF_CODE.items()}
_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_OPENING = re.compile(rb'.{4}\0{4}[ \t\r\n]{0,4096}\{[ \t\r\n]{0,4096}(?:["}]|\Z)', re.DOTALL)


class _Entry(NamedTuple):
    """Where a tensor lies in the file."""

    code: str
    shape: Shape
    start: int  # from the beginning of the file
    stop: int


class TensorFile(NamedTuple):
    """A file whose header is checked. Only the tensors that are asked for are touched."""

    buffer: Buffer
    entries: Mapping[str, _Entry]
    metadata: Mapping[str, str]
    max_bytes: int  # of a matrix in parts, which may grow as they take their canonical types

    @property
    def names(self) -> list[str]:
        """The matrices in the file. The parts of a sparse or quantized one count as one."""
        stem_of = {
            f"{stem}.{part}": stem
            for stem in {name.rpartition(".")[0] for name in self.entries if "." in name}
            if (kind := self._kind(stem))
            for part in (*kind.required, *kind.optional)
        }
        return list({stem_of.get(name, name): None for name in self.entries})

    def matrix(self, name: str, allocate: Allocate = np.empty) -> AnyMatrix:
        """The matrix of that name, of any kind."""
        if (kind := self._kind(name)) is None:
            return self.array(name, allocate)
        if name in self.entries:
            raise BadFileError(f"{name[:60]!r} is given both as a dense tensor and as {kind.name} parts")
        present = (part for part in kind.optional if f"{name}.{part}" in self.entries)
        parts = {part: self.array(f"{name}.{part}", allocate) for part in (*kind.required, *present)}
        return kind.checked(parts, name[:60], self.max_bytes)

    def _kind(self, name: str) -> Kind | None:
        for kind in KINDS.values():
            if f"{name}.{kind.mark}" in self.entries:
                return kind
        return None

    def array(self, name: str, allocate: Allocate = np.empty) -> Array:
        """One tensor, aligned for its type: a view of the buffer where it can be."""
        if name not in self.entries:
            raise BadFileError(f"the safetensors data has no tensor {name[:60]!r}")
        entry = self.entries[name]
        if entry.code not in DTYPE_OF_CODE:
            raise BadFileError(
                f"tensor {name[:60]!r} has type {entry.code[:20]!r}; use one of {', '.join(DTYPE_OF_CODE)}"
            )
        return view(self.buffer, entry.start, entry.shape, DTYPE_OF_CODE[entry.code], allocate)


def recognises(buffer: Buffer) -> bool:
    """True if the buffer starts as a safetensors file does. No text holds four zero bytes there."""
    return _OPENING.match(buffer) is not None


def header(
    tensors: Mapping[str, tuple[Shape, DType]], metadata: Mapping[str, str] | None = None
) -> tuple[bytes, dict[str, int]]:
    """The header for tensors of these shapes and types, and the offset of each in the file.

    The header's length is a multiple of 64 and the widest types come first, so every tensor is aligned.
    """
    members: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    starts, end = {}, 0
    for name, (shape, dtype) in sorted(tensors.items(), key=lambda item: -item[1][1].itemsize):
        starts[name] = end
        end += math.prod(shape) * dtype.itemsize
        code = _CODE_OF_DTYPE.get(dtype) or _CODE_OF_DTYPE[DTYPES[dtype.name]]
        members[name] = {"dtype": code, "shape": shape, "data_offsets": (starts[name], end)}
    text = json_arrays.dumps(members)
    text += b" " * (-(len(text) + 8) % 64)
    lead = len(text).to_bytes(8, "little") + text
    return lead, {name: len(lead) + start for name, start in starts.items()}


def encode(matrices: Mapping[str, AnyMatrix], metadata: Mapping[str, str] | None = None) -> Body:
    """The file that holds these matrices."""
    arrays: dict[str, Array] = {}
    for name, matrix in matrices.items():
        if kind := kind_of(matrix):
            arrays |= {f"{name}.{part}": array for part, array in kind.parts(matrix).items()}
        else:
            arrays[name] = np.asarray(matrix)
    lead, offsets = header({name: (array.shape, array.dtype) for name, array in arrays.items()}, metadata)
    return Body(MEDIA_TYPE, lead, tuple(arrays[name] for name in offsets))


def decode(buffer: Buffer, max_bytes: int = sys.maxsize) -> TensorFile:
    """Check a file's header against its length."""
    if not recognises(buffer):
        raise BadFileError("this is not safetensors data: it must start with a length and a JSON header")
    length = int.from_bytes(buffer[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise BadFileError(
            f"the safetensors header claims {length:,} bytes; the most is {_MAX_HEADER_BYTES:,}"
        )
    if 8 + length > len(buffer):
        raise BadFileError("the safetensors data is truncated within its header")
    entries, metadata, end = _parse_header(memoryview(buffer)[8 : 8 + length])
    if end != len(buffer):
        fault = "is truncated" if len(buffer) < end else "goes on after its last tensor"
        raise BadFileError(
            f"the safetensors data {fault}: its header describes {end:,} bytes, and there are {len(buffer):,}"
        )
    return TensorFile(buffer, entries, metadata, max_bytes)


def _parse_header(text: Buffer) -> tuple[dict[str, _Entry], Mapping[str, str], int]:
    members = long_json.loads(text, "the safetensors header")
    metadata = members.get("__metadata__") or {}
    if not isinstance(metadata, Mapping) or set(map(type, metadata.values())) - {str}:
        raise BadFileError("the safetensors __metadata__ must map names to strings")
    end = 8 + len(text)
    entries = {name: _entry(name, member, end) for name, member in members.items() if name != "__metadata__"}
    for start, stop, name in sorted([(entry.start, entry.stop, name) for name, entry in entries.items()]):
        if start != end:
            raise BadFileError(f"tensor {name[:60]!r}: its data_offsets overlap another's, or leave a gap")
        end = stop
    return entries, metadata, end


def _entry(name: str, member: object, base: int) -> _Entry:
    what = f"tensor {name[:60]!r}"
    match member:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [int(start), int(stop)]} if (
            0 <= start <= stop < 2**63
        ):
            shape = checked_shape(sizes, what)
        case _:
            raise BadFileError(f"{what} needs a dtype, a shape and two rising data_offsets")
    if code in DTYPE_OF_CODE and math.prod(shape) * DTYPE_OF_CODE[code].itemsize != stop - start:
        raise BadFileError(f"{what} claims {code} of shape {shape}, but has {stop - start:,} bytes")
    return _Entry(code, shape, base + start, base + stop)
