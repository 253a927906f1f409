"""The compiled kernels, where this installation has them, and the instruction sets that they may use."""

import importlib
from typing import Any

from tilemul_workers._engine.kernel_table import KERNELS, MATRIX_UNITS, unbuilt

ffi: Any = None
lib: Any = None
LOAD_FAILURE: str | None = None
try:
    _module = importlib.import_module("tilemul_workers._kernels")
    ffi, lib = _module.ffi, _module.lib
except ImportError as error:
    LOAD_FAILURE = f"the compiled kernels are missing ({error}); reinstall with a C compiler at hand"
    LOAD_FAILURE += ". Until then NumPy serves: it is slower, and float bits differ"

_FEATURE_NAMES = (
    "avx2",
    "avx512",
    "avx_vnni",
    "avx512_vnni",
    "avx512_bf16",
    "neon",
    "neon_dot",
    *MATRIX_UNITS,
)
FEATURE_BITS: dict[str, int] = (
    {"portable": 0} | {name: getattr(lib, f"TM_{name.upper()}") for name in _FEATURE_NAMES} if lib else {}
)

_OF_THE_CPU = {name for name, bit in FEATURE_BITS.items() if lib.tm_cpu_features() & bit == bit}
_BUILT = {kernel.feature for kernel in KERNELS if lib and lib.tm_find_kernel(kernel.name.encode())}

FEATURES = frozenset({"numpy"} | {name if name in _BUILT else unbuilt(name) for name in _OF_THE_CPU})
"""What this process can run: instruction sets, `portable` with any compiled build, and always `numpy`."""

FAMILIES = ("avx512", "avx2", "neon", "portable", "numpy")
"""The kernel families, best first."""


def families(features: frozenset[str] = FEATURES) -> list[str]:
    return [family for family in FAMILIES if family in features]


_POINTER = ffi and ffi.typeof("void *")


def address(array: Any) -> Any:
    """A C pointer to a NumPy array's first element. The caller keeps the array alive."""
    try:
        return ffi.from_buffer(_POINTER, array)  # several times faster, where it is allowed
    except ValueError:  # strided, or bfloat16
        return ffi.cast(_POINTER, array.__array_interface__["data"][0])
