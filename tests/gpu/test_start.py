"""An unfit GPU is not used, and the message says why."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

import tilemul
from tests.gpu.device import emulated
from tests.gpu.products import gpu_of


def retained_contexts():
    return ctypes.c_int.in_dll(ctypes.CDLL(os.environ["EMULATED_LIBCUDA"]), "retained_contexts").value


@emulated
@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("FLUSH", "1", "Emulated GPU does not give the CPU's bits for a float32 product"),
        ("CAPABILITY", "75", "Emulated GPU has compute capability 7.5, and 8.0 is needed"),
        ("DRIVER", "12040", "the NVIDIA driver is for CUDA 12.4, and 13 is needed"),
        ("DEVICES", "0", "CUDA_ERROR_NO_DEVICE"),
        ("MEMORY_BYTES", "99999999", "MiB of its memory are free"),
    ],
)
def test_an_unfit_gpu_leaves_the_work_to_the_cpu(monkeypatch, caplog, variable, value, reason):
    monkeypatch.setenv(f"EMULATED_{variable}", value)
    contexts = retained_contexts()
    with tilemul.embedded(gpus=1) as lib:
        assert retained_contexts() == contexts
        [message] = caplog.messages
        assert (message.startswith("GPU 0 is not used: "), reason in message) == (True, True)
        assert lib.matmul(np.ones((300, 300)), lib.put(np.ones((300, 300))))[0, 0] == 300
        with pytest.raises(tilemul.InvalidRequestError, match="the log says why"):
            lib.matmul([[1.0]], [[1.0]], kernel="cuda")


@emulated
@pytest.mark.parametrize(("kib", "blocks"), [(228, 3), (164, 2), (100, 1)])  # an H100, an A100 and an L4
def test_a_scan_launches_as_many_blocks_as_the_card_holds(monkeypatch, kib, blocks):
    monkeypatch.setenv("EMULATED_SHARED_BYTES", str(kib << 10))
    with tilemul.embedded(gpus=1) as lib:
        space = gpu_of(lib).space
        assert space.resident_blocks("scan_float32_16", 1000) == blocks * space.multiprocessors


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("sys.modules['cuda'] = None", "the cuda extra is not installed"),
        pytest.param("pass", "no NVIDIA driver was found", marks=emulated),
    ],
)
def test_without_the_extra_or_a_driver(before, reason):
    if (
        before == "pass"
        and subprocess.run(
            [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"], capture_output=True
        ).returncode
        == 0
    ):
        pytest.skip("this machine has a driver")
    code = f"import sys, tilemul; {before}; print(tilemul.embedded(gpus=1).matmul([[2]], [[3]]))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (done.stdout, reason in done.stderr) == ("[[6]]\n", True)


def test_unless_a_gpu_is_asked_for_nothing_of_it_is_loaded():
    code = "import sys, tilemul; tilemul.matmul([[2]], [[3]]); print([x for x in sys.modules if 'cuda' in x])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
