"""What NVRTC makes of the kernels, which needs no GPU."""

import os
import re
import subprocess
import sys

import pytest

from tests.gpu import emulator
from tests.gpu.device import IS_THOROUGH, emulated
from tilemul_workers._generator.cuda import ENTRIES


@emulated
@pytest.mark.parametrize("capability", [80, 90, 100, 120] if IS_THOROUGH else [80, 120])
def test_every_kernel_compiles_and_keeps_to_its_registers(capability):
    from tilemul_workers._cuda.compiler import compile_kernels

    code, log = compile_kernels(capability, "--ptxas-options=--verbose")
    frames = dict(re.findall(r"Function properties for (\w+)_entry\n.*?(\d+) bytes stack frame", log))
    assert frames == dict.fromkeys(ENTRIES, "0")
    assert (code[:4], "warning" in log) == (b"\x7fELF", False)


@emulated
def test_a_gpu_starts_with_nothing_replaced_but_the_drivers_library():
    variables = emulator.variables()
    code = "import tilemul; print(tilemul.embedded(gpus=1).matmul([[2.0]], [[3.0]], kernel='cuda'))"
    environment = os.environ | variables | {"LD_PRELOAD": variables["EMULATED_LIBCUDA"]}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "[[6.]]\n"
