"""However the server ends, it says why."""

import signal
import subprocess
import sys

import pytest

from tests.servers import clean_environment

SABOTAGED = """
import ctypes, sys
from tilemul_service._cli import main
from tilemul_service._process import serve
serve._run = lambda *_: {}
main()
"""


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        ("sys.exit()", 1, "the server failed (SystemExit)"),
        ("ctypes.string_at(0)", -signal.SIGSEGV, "Segmentation fault"),
    ],
)
def test_a_fault_of_its_own(tmp_path, fault, code, words):
    command = [sys.executable, "-c", SABOTAGED.format(fault), "serve", "--port=0", f"--data-dir={tmp_path}"]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == code
    assert words in done.stderr
