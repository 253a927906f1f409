"""The life of the server's process: what starts in which order, and how it all stops.

SIGTERM drains: new work is refused while requests and running jobs finish. Ctrl-C, a second signal or a
closed lifeline stops at once. Either way, unfinished jobs run at the next start.
"""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn
import uvloop

from tilemul._errors import Error
from tilemul_service._cluster.cluster import Cluster
from tilemul_service._cluster.errors import StartError
from tilemul_service._compute.runtime import Runtime
from tilemul_service._logs import log, logging_to_stderr
from tilemul_service._routes.app import create_app
from tilemul_service._routes.connection import Connection
from tilemul_service._service import Service
from tilemul_service._settings import Settings
from tilemul_service._store.folder import Folder, open_folder
from tilemul_workers._native import LOAD_FAILURE

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 0.5  # a drain waits this long after a job's end, for its client to ask for the result
_LAST_WORDS_SECONDS = 2
_BLOCKING_THREADS = 64  # they mostly wait for the disk, or for one another's check of a file
_OPEN_FILES = 65_536


class _Interrupted(BaseException):
    """Breaks into a start-up that was told to stop."""


class _Signals:
    def __init__(self) -> None:
        self.drain = self.stop = self._raising = False
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """The first signal raises in here. Anywhere else it only sets a flag, so no clean-up is cut short."""
        self._raising = True
        try:
            if self.drain:
                raise _Interrupted
            yield
        finally:
            self._raising = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.stop = self.drain or number == signal.SIGINT
        self.drain = True
        if self._raising:
            self._raising = False
            raise _Interrupted


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours


def serve(settings: Settings, *, ready_fd: int | None = None, lifeline_fd: int | None = None) -> int:
    """Runs the server on the main thread, and gives the process's exit code.

    Once it answers requests it writes its URL, or else an error, as one line to `ready_fd`. It stops when
    `lifeline_fd` reaches its end.
    """
    signals = _Signals()
    if lifeline_fd is not None:
        threading.Thread(target=_stop_at_end_of, args=(lifeline_fd,), name="lifeline", daemon=True).start()

    def announce(line: str) -> None:
        if ready_fd is not None:
            with contextlib.suppress(OSError), open(ready_fd, "w") as pipe:
                pipe.write(line + "\n")

    secrets = [
        settings.api_key.get_secret_value() if settings.api_key else "",
        os.getenv("RAY_AUTH_TOKEN", ""),
    ]
    with logging_to_stderr(settings.log_level, secrets), contextlib.ExitStack() as stack:
        try:
            listener, folder, service = _start(settings, signals, stack)
        except _Interrupted:
            announce("error: the server was stopped while it started")
            return 0
        except (Error, OSError, StartError) as error:
            line = "error: " + " ".join(str(error).split())
            if ready_fd is None:
                print(line, file=sys.stderr)
            announce(line)
            return 1

        def on_ready() -> None:
            url = _url(listener)
            log(logging.INFO, "serving", url=url, data_dir=str(settings.data_dir))
            folder.post_url(url)
            announce(url)

        uvloop.run(_run(service, listener, signals, on_ready))
        return int(service.cluster.failed.is_set())


def _stop_at_end_of(lifeline_fd: int) -> None:
    while os.read(lifeline_fd, 4096):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _start(
    settings: Settings, signals: _Signals, stack: contextlib.ExitStack
) -> tuple[socket.socket, Folder, Service]:
    """What can fail quickly comes before Ray, which takes seconds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    listener = stack.enter_context(_listen(settings))
    folder = stack.enter_context(open_folder(settings.data_dir.expanduser(), settings.disk_quota_bytes))
    if LOAD_FAILURE:
        log(
            logging.WARNING,
            f"{LOAD_FAILURE}. NumPy serves until then: it is slower, and its float bits differ",
        )
    with signals.interrupting():
        cluster = stack.enter_context(contextlib.closing(Cluster.start(settings)))
    runtime = stack.enter_context(contextlib.closing(Runtime(cluster, settings)))
    stack.callback(folder.disk.settle)  # a removal tells the runtime, so it must come before that closes
    return listener, folder, Service(settings, folder, cluster, runtime)


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.http_port
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if settings.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise StartError(f"listening on {host} needs an API key; set TILEMUL_API_KEY, or pass --api-key")
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = os.strerror(code) if (code := getattr(error, "errno", 0) or 0) > 0 else error
        raise StartError(f"cannot listen on {host} port {port}: {reason}; check --host and --port") from None


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _run(
    service: Service, listener: socket.socket, signals: _Signals, on_ready: Callable[[], None]
) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_BLOCKING_THREADS, "blocking"))
    config = uvicorn.Config(
        create_app(service),
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=service.settings.client_timeout_seconds,
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    sweeping = asyncio.create_task(service.sweep_forever())
    service.jobs.resume()
    gc.freeze()  # a full collection over all that the imports made would stall requests for 100 ms
    on_ready()

    def must_stop() -> bool:
        return signals.stop or service.cluster.failed.is_set() or serving.done()

    await _until(lambda: signals.drain or must_stop())
    log(logging.INFO, "stopping" if must_stop() else "draining")
    service.drain()
    await _drained(service, must_stop)
    service.products.stop()
    sweeping.cancel()
    await _until(lambda: not service.jobs.running, _LAST_WORDS_SECONDS)
    server.should_exit = True
    await serving


async def _drained(service: Service, must_stop: Callable[[], bool]) -> None:
    quiet_at = 0.0

    def is_idle() -> bool:
        nonlocal quiet_at
        if service.jobs.running:
            quiet_at = time.monotonic() + _QUIET_SECONDS
        return service.is_idle() and time.monotonic() > quiet_at

    await _until(lambda: must_stop() or is_idle(), service.settings.drain_seconds)


async def _until(condition: Callable[[], bool], seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
