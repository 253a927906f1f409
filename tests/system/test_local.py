import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import tilemul
from tests.hosts import is_gone
from tests.servers import wait_until


def alive(processes):
    return [process for process in processes if not is_gone(process)]


def test_keywords_are_flags_variables_are_ignored_and_close_ends_every_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEMUL_WORKERS", "not a number")
    monkeypatch.setenv("TILEMUL_URL", "http://127.0.0.1:1")
    monkeypatch.chdir(tmp_path)
    Path("click.py").write_text("raise SystemExit('the folder of the caller was imported from')")
    others = set(psutil.Process().children(recursive=True))
    keys = {"api_key": "open sesame", "read_key": 'read "sesame"'}
    with tilemul.local(workers=1, threads=1, data_dir=tmp_path / "data", **keys) as tm:
        assert tm.matmul([[2.0]], tm.put([[3.0]], "kept")).tolist() == [[6.0]]
        [worker] = tm.cluster().workers
        processes = set(psutil.Process().children(recursive=True)) - others
        assert worker.pid in {process.pid for process in processes}
        assert not any("sesame" in " ".join(process.cmdline()) for process in alive(processes))
        of_ray = [process for process in alive(processes) if process.parent() in processes]
        assert not any("sesame" in str(process.environ()) for process in of_ray)
        with tilemul.Client(tm.url, api_key=keys["read_key"]) as reader:
            assert reader.submit([[2]], [[3]]).result().tolist() == [[6]]
        with tilemul.Client(tm.url) as stranger, pytest.raises(tilemul.UnauthorizedError):
            stranger.matrices()
    assert not alive(processes)
    assert any((tmp_path / "data").iterdir())
    tm.close()


CALLER = """
    import os, signal, sys, time, tilemul

    signal.signal(signal.SIGINT, signal.default_int_handler)
    tm = tilemul.local(workers=1)
    w = tm.put([[3.0]])
    if not (closer := os.fork()):
        tm.close()
        sys.exit()
    os.waitpid(closer, 0)
    try:
        os.killpg(0, signal.SIGINT)  # as a terminal does
        time.sleep(60)
    except KeyboardInterrupt:
        pass
    if not (sleeper := os.fork()):
        time.sleep(600)
    print(sleeper, ([[2.0]] @ w).item(), flush=True)
    time.sleep(600)
"""


def test_the_server_outlives_ctrl_c_and_forks_but_not_its_caller(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(CALLER)]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as caller:
        try:
            sleeper, product = caller.stdout.readline().split()
            assert float(product) == 6
            assert list(tmp_path.glob("tilemul-data-*"))
            family = psutil.Process(caller.pid).children(recursive=True)
            caller.kill()
            wait_until(lambda: [process.pid for process in alive(family)] == [int(sleeper)])
        finally:
            os.killpg(caller.pid, signal.SIGKILL)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"), [({"wrokers": 2}, "wrokers"), ({"cache_bytes": "lots"}, "cache-bytes")]
)
def test_a_bad_keyword_is_named(flags, words):
    with pytest.raises(tilemul.InvalidRequestError, match=words):
        tilemul.local(**flags)


def test_the_client_alone_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilemul_service", None)
    with pytest.raises(tilemul.Error, match="the server, which is not installed"):
        tilemul.local()


def test_importing_the_sdk_loads_nothing_heavy():
    script = "import sys, tilemul; tilemul.Client(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    heavy = {"ray", "fastapi", "scipy", "cffi", "torch", "pandas", "anyio", "rich"}
    assert not (heavy | {"tilemul_service", "tilemul_workers"}) & set(loaded.split())
