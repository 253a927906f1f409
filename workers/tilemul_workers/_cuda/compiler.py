"""Compiles the kernels with NVRTC, which needs no GPU."""

import functools
from typing import Any

from cuda.bindings import nvrtc

from tilemul_workers._engine.device_errors import DeviceError
from tilemul_workers._generator.cuda import cuda_source

_OPTIONS = (
    *("--std=c++17", "--device-int128"),
    "--device-as-default-execution-space",  # NVRTC 13.0 takes a generic lambda for host code
    *("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"),  # each would change bits
)


def _checked(status: Any, *values: Any) -> Any:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed with {status.name}")
    return values[0] if values else None


def compile_kernels(capability: int, *more_options: str) -> tuple[bytes, str]:
    """The machine code for a compute capability, such as 90, and the compiler's log."""
    try:
        program = _checked(*nvrtc.nvrtcCreateProgram(cuda_source().encode(), b"tilemul.cu", 0, [], []))
    except (RuntimeError, OSError):
        raise DeviceError("NVRTC was not found; install Tilemul with [cuda]") from None
    try:
        options = [f"--gpu-architecture=sm_{capability}", *_OPTIONS, *more_options]
        [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(*nvrtc.nvrtcGetProgramLog(program, log))
        text = log.decode(errors="replace").strip("\0\n")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC cannot compile for sm_{capability}: {text or status.name}")
        code = bytearray(_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def machine_code(capability: int) -> bytes:
    return compile_kernels(capability)[0]
