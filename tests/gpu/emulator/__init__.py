"""A GPU for tests: the kernels' own source built for this CPU, behind a stand-in for NVIDIA's driver.

The product runs unchanged on it, down to cuda-bindings. Only NVRTC is left out, as its code would
not be run.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import subprocess
from pathlib import Path

from tilemul_workers._generator.cuda import ENTRIES, cuda_source

HERE = Path(__file__).parent
_BUILT = HERE.parents[2] / "build" / "emulated-gpu"
_COMPILER = ("g++", "-std=c++17", "-shared", "-fPIC", "-w", f"-I{HERE}")
_EXACT = ("-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
# A misaligned vector stops a real kernel. A fiber's stack is no place that the sanitizer knows.
_SANITIZED = (
    *("-O1", "-g1", "-fsanitize=address,alignment,bounds,shift-exponent,signed-integer-overflow"),
    *("-fno-sanitize-recover=all", "--param=asan-stack=0"),
)


@functools.cache
def build(*, sanitized=False):
    """The driver's library and the kernels'. They are built once for each state of their sources."""
    exports = "".join(f"EMULATED({name}_entry, {entry.arguments})\n" for name, entry in ENTRIES.items())
    source = f'#include "cuda.h"\n{cuda_source()}{exports}'
    written = [path.read_text() for path in sorted(HERE.glob("*.*"))]
    digest = hashlib.sha256("".join([source, platform.node(), *written]).encode()).hexdigest()[:16]
    folder = _BUILT / digest
    folder.mkdir(parents=True, exist_ok=True)
    driver, kernels = folder / "libcuda.so.1", folder / ("sanitized.so" if sanitized else "kernels.so")
    commands = {
        driver: [
            "-O1",
            "-Wl,-soname,libcuda.so.1",
            "-Wl,-Bsymbolic-functions",
            HERE / "driver.cpp",
            HERE / "block.cpp",
        ],
        kernels: [*_EXACT, *(_SANITIZED if sanitized else ["-O1"]), folder / "kernels.cpp"],
    }
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "kernels.cpp").write_text(source)
        compiling = {
            path: subprocess.Popen([*_COMPILER, *arguments, "-o", f"{path}.new"])
            for path, arguments in commands.items()
            if not path.exists()
        }
        for path, process in compiling.items():
            assert process.wait() == 0, f"{path.name} did not compile"
            os.rename(f"{path}.new", path)
    return driver, kernels


def variables(*, sanitized=False):
    """With these in its environment, a process that calls `plug_in` has the emulated GPU."""
    driver, kernels = build(sanitized=sanitized)
    return {"EMULATED_LIBCUDA": str(driver), "EMULATED_KERNELS": str(kernels)}


def plug_in():
    """Before cuda-bindings first calls the driver, which it then finds loaded."""
    from tilemul_workers._cuda import compiler

    ctypes.CDLL(os.environ["EMULATED_LIBCUDA"], ctypes.RTLD_GLOBAL)
    compiler.machine_code = lambda capability: b"\x7fELF"
