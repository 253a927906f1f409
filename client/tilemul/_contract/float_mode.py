"""Runs a function with IEEE 754's default arithmetic, whatever another library has set on the thread.

Loading a library that was built with `-ffast-math` makes a thread flush subnormals, as does PyTorch's
`set_flush_denormal`, and the threads that it starts inherit that. NumPy and Python then give other bits too.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SUBNORMAL, _NEGLIGIBLE = 5e-324, 1e-30
_ENVIRONMENT_BYTES = 256  # more than any `fenv_t`


def in_default_mode(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """A decorator. The thread has its own mode again afterwards."""

    @functools.wraps(function)
    def run(*args: _P.args, **keywords: _P.kwargs) -> _T:
        if (_SUBNORMAL + _SUBNORMAL and 1.0 + _NEGLIGIBLE == 1.0 - _NEGLIGIBLE) or os.name != "posix":
            return function(*args, **keywords)
        (libm, default), before = _c_library(), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
        libm.fegetenv(before)
        try:
            libm.fesetenv(default)
            return function(*args, **keywords)
        finally:
            libm.fesetenv(before)

    return run


@functools.cache
def _c_library() -> tuple[ctypes.CDLL, object]:
    """The functions of `fenv.h`, which Python links to, and `FE_DFL_ENV`."""
    libm = ctypes.CDLL(None)
    if sys.platform == "linux":
        return libm, ctypes.c_void_p(-1)
    name = "_FE_DFL_ENV" if sys.platform == "darwin" else "__fe_dfl_env"
    return libm, ctypes.byref(ctypes.c_char.in_dll(libm, name))
