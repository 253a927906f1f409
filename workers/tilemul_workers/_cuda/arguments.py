"""The structs of `_c/cuda/arguments.cuh`, read from that file, so that the two sides cannot differ."""

import re
from typing import Any

import cffi
import numpy as np

from tilemul._contract.dtypes import DTYPES
from tilemul_workers._generator.cuda import written

_ffi: Any = cffi.FFI()
_ffi.cdef(re.sub(r"POINTER\([^)]*\)", "uint64_t", written("arguments")))

TYPE_CODES = {DTYPES[name.lower()]: code for name, code in _ffi.typeof("enum Type").relements.items()}

ENTRY = np.dtype([("bits", np.uint64), ("row", np.int32), ("column", np.int32)])
SCANNED_SHARD = np.dtype(
    [(name, f"i{_ffi.sizeof(field.type)}") for name, field in _ffi.typeof("ScannedShard").fields]
)


def struct(name: str, **fields: Any) -> Any:
    """Makes a kernel's struct. Fields that are left out are zero, and a nested struct takes a dict."""
    return _ffi.new(f"{name} *", fields)


def selection_of(scan: Any) -> Any:
    """The `Selection` with which a `Scan` begins, as a struct that can be launched."""
    return _ffi.cast("Selection *", scan)


class ArgumentList:
    """What a launch takes: the address of a list of one struct's address."""

    def __init__(self) -> None:
        self._list = _ffi.new("void *[1]")
        self._address = int(_ffi.cast("uintptr_t", self._list))

    def of(self, arguments: Any) -> int:
        self._list[0] = arguments
        return self._address
