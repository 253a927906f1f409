"""Which GPU the tests use, by the variable GPU_TESTS. `tools/check_cuda.py` sets it.

unset       the emulator
emulated    the emulator under the sanitizers, with more random examples. The engine's tests run on it too
card        the same, on a real GPU
"""

import functools
import importlib.util
import os
import shutil

import pytest

MODE = os.environ.get("GPU_TESTS")
IS_THOROUGH, IS_REAL = MODE is not None, MODE == "card"

emulated = pytest.mark.skipif(IS_REAL, reason="it steers the emulator")


@functools.cache
def prepare():
    """After this, the process has a GPU."""
    if IS_REAL:
        return
    if not IS_THOROUGH and not (importlib.util.find_spec("cuda") and shutil.which("g++")):
        pytest.skip("the emulated GPU needs cuda-bindings and g++")
    from tests.gpu import emulator

    os.environ.update(emulator.variables(sanitized="libasan" in os.environ.get("LD_PRELOAD", "")))
    emulator.plug_in()


@functools.cache
def _opened():
    from tilemul_workers._cuda.start import open_gpu

    prepare()
    return open_gpu(0)


def release_scratch(gpu):
    with gpu.working() as space:
        space.release()


class _Engine:
    """Gives back its scratch memory before each tile, so that every array has its own exact bounds."""

    def run(self, tile, buffers):
        release_scratch(_opened())
        return _opened().run(tile, buffers)


def engine():
    return _Engine()
