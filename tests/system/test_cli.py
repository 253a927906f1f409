"""Commands that start a private server, because they were given no URL."""

import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil

from tests.hosts import is_gone
from tests.servers import TILEMUL, clean_environment, wait_until
from tests.service.test_cli import A, B, offline  # noqa: F401 - a fixture

SLOW_FLAGS = ["--transpose-b", "--top-k", "1", "--kernel", "portable"]


def test_with_no_url_stored_matrices_are_those_of_the_data_folder(offline, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TILEMUL_WORKERS", "1")
    monkeypatch.setenv("TILEMUL_READ_KEY", "meant for another server")
    monkeypatch.setenv("TILEMUL_RAY_PORT", "tcp://127.0.0.1:80")
    assert offline("ls --json").json == []
    assert "neither a file" in offline("matmul a.npy weights").err
    assert not Path("data").exists()
    assert offline("put b.npy --name weights").code == 0
    assert offline("matmul a.npy weights --json").json["data"] == (A @ B).tolist()


def test_sigterm_ends_a_private_server_and_leaves_nothing(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((250_000, 16)))
    (scratch := tmp_path / "scratch").mkdir()
    environment = clean_environment(
        {"TMPDIR": str(scratch), "TILEMUL_DATA_DIR": "data", "TILEMUL_WORKERS": "1"}
    )
    command = [*TILEMUL, "matmul", "x.npy", "x.npy", *SLOW_FLAGS, "--progress", "-o", "c.safetensors"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as cli:
        try:
            wait_until(lambda: list(scratch.glob("tilemul-data-*/jobs/*")), 180)
            family = psutil.Process(cli.pid).children(recursive=True)
        finally:
            cli.terminate()
        assert cli.communicate()[1].endswith("error: interrupted\n")
    assert cli.returncode == 128 + signal.SIGTERM
    assert all(map(is_gone, family))
    assert {path.name for path in tmp_path.rglob("*")} == {"x.npy", "scratch"}
