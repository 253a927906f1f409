"""A private server in a child process.

The child reports its URL on one pipe, and watches another: the lifeline. The kernel closes that when
this process ends, however it ends, and the child then shuts down and tidies up by itself.
"""

import contextlib
import importlib.util
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from tilemul._contract.errors import Error, InvalidRequestError, ServerError
from tilemul._sdk.client import Client

_STOP_SECONDS = 60
_USAGE_EXIT_CODE = 2

_log = logging.getLogger("tilemul")
_children: set["_Child"] = set()


def local(**flags: Any) -> Client:
    """Start a private server, and connect to it. Keywords are the flags of `tilemul serve`.

        with tilemul.local(workers=2, cache_bytes="1GiB") as tm:
            c = tm.matmul(a, b)

    It ignores TILEMUL_* variables, and its data is temporary unless `data_dir` is given. Closing the
    client ends every process, and so does the caller's death.
    """
    if importlib.util.find_spec("tilemul_service") is None:
        raise Error(
            "tilemul.local() needs the server, which is not installed; "
            "install the full tilemul, or connect to a server with tilemul.Client(url)"
        )
    given = {name: value for name, value in flags.items() if value is not None}
    keys = {name: given.pop(name, "") for name in ("api_key", "read_key")}
    child = _Child(given, keys)
    try:
        return _LocalClient(child, child.wait_until_ready(), keys["api_key"])
    except BaseException:
        child.stop()
        raise


class _LocalClient(Client):
    def __init__(self, child: "_Child", url: str, api_key: str) -> None:
        super().__init__(url, api_key=api_key)
        # Matrices and jobs hold the backend, so the server stays for as long as anything can reach it.
        self._stop = weakref.finalize(self._backend, child.stop)

    def close(self) -> None:
        super().close()
        self._stop()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain client, since another process may not end the server."""
        return object.__new__, (Client,), {"_backend": self._backend}


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = ["--port=0", "--log-level=warning"]
    for name, value in flags.items():  # the last of a flag counts
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple):
            arguments += [f"--{flag}={each}" for each in value]
        else:
            arguments.append(f"--{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    return arguments


class _Child:
    def __init__(self, flags: Mapping[str, Any], keys: Mapping[str, str]) -> None:
        self._temporary_dir = None
        if "data_dir" not in flags:  # the child removes it if this process is killed, and the other way round
            self._temporary_dir = os.path.join(tempfile.gettempdir(), f"tilemul-data-{os.urandom(8).hex()}")
            flags = {**flags, "temporary_dir": self._temporary_dir}
        self._owner = os.getpid()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - open for as long as the child runs
        self._output_seen = 0
        ready, ready_for_child = os.pipe()
        lifeline_for_child, lifeline = os.pipe()
        self._ready, self._lifeline = os.fdopen(ready, "rb", 0), os.fdopen(lifeline, "wb", 0)
        _children.add(self)
        pipes = [f"--ready-fd={ready_for_child}", f"--lifeline-fd={lifeline_for_child}"]
        # Settings take variables in any letter case. The keys go this way since `ps` shows arguments.
        environment = {
            name: text for name, text in os.environ.items() if not name.upper().startswith("TILEMUL_")
        }
        try:
            self._process = subprocess.Popen(
                # -P: a numpy.py or random.py in the caller's folder is not for the server to import.
                [sys.executable, "-P", "-m", "tilemul_service", "serve", *pipes, *_arguments(flags)],
                env=environment | {f"TILEMUL_{name.upper()}": key for name, key in keys.items()},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=(ready_for_child, lifeline_for_child),
                start_new_session=True,  # Ctrl-C at the caller's terminal or notebook is not for the server
            )
        finally:
            os.close(ready_for_child)
            os.close(lifeline_for_child)

    def wait_until_ready(self) -> str:
        """The server's URL."""
        with self._ready:
            answer = self._ready.readline().decode(errors="replace").strip()
        if answer.startswith("http"):
            self._relay_output()
            return answer
        exit_code = self._process.wait()
        lines = self._new_output()
        reason = (answer or (lines[-1] if lines else f"it ended with status {exit_code}")).removeprefix(
            "error: "
        )
        kind = InvalidRequestError if exit_code == _USAGE_EXIT_CODE else ServerError
        raise kind(f"the private server did not start: {reason}")

    def cut_lifeline(self) -> None:
        _children.discard(self)
        self._lifeline.close()

    def stop(self) -> None:
        self.cut_lifeline()
        if self._owner == os.getpid():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            if self._process.returncode != 0:  # it may not have ended its own children
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            if self._temporary_dir:
                shutil.rmtree(self._temporary_dir, ignore_errors=True)
            self._relay_output()
        self._output.close()

    def _new_output(self) -> list[str]:
        # By offset: the child shares this file's position.
        descriptor = self._output.fileno()
        output = os.pread(descriptor, os.fstat(descriptor).st_size - self._output_seen, self._output_seen)
        self._output_seen += len(output)
        return output.decode(errors="replace").strip().splitlines()

    def _relay_output(self) -> None:
        for line in self._new_output():
            _log.warning("server: %s", line)


def _cut_inherited_lifelines() -> None:
    """A forked process may use the server, but must not keep it alive."""
    for child in list(_children):
        child.cut_lifeline()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cut_inherited_lifelines)
