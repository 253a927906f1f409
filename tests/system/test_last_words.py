"""However the server ends, it says why."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.servers import clean_environment, local_server
from tests.wire import connect, put, raw_socket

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


def test_a_stored_file_that_is_cut_short_while_it_is_read():
    with local_server() as server, connect(server) as http, raw_socket(server) as client:
        put(http, "w", np.random.default_rng(0).random((4000, 1000)))  # as JSON, more than sockets can hold
        client.sendall(
            b"GET /v1/matrices/w/data HTTP/1.1\r\nHost: localhost\r\nAccept: application/json\r\n\r\n"
        )
        assert client.recv(12) == b"HTTP/1.1 200"
        os.truncate(*(server.data_dir / "matrices").iterdir(), 0)
        with contextlib.suppress(ConnectionError):
            while client.recv(1 << 20):
                pass
        assert server.process.wait(120) == -signal.SIGBUS
        assert "Fatal Python error: Bus error" in server.log.read_text()
