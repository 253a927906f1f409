"""The server's process: what starts in which order, so that no failure or signal leaves anything behind.

What can fail quickly comes first, before Ray and even before the slow imports.
"""

import contextlib
import importlib
import ipaddress
import logging
import os
import socket
import sqlite3
import sys
import traceback
from collections.abc import Callable

from tilemul._contract.errors import Error
from tilemul_service._logs import log, logging_to_stderr
from tilemul_service._process.signals import Interrupted, Signals, stop_at_end_of
from tilemul_service._ray.errors import StartError
from tilemul_service._settings import Settings
from tilemul_workers import (
    LOAD_FAILURE,
    Folder,
    open_folder,
    raise_open_file_limit,
    reuse_freed_memory,
    usable_cores,
)

_SECRETS = ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def serve(settings: Settings, *, ready_fd: int | None = None, lifeline_fd: int | None = None) -> int:
    """Runs the server on the main thread, and gives the process's exit code.

    Once it answers requests it writes its URL, or else an error, as one line to `ready_fd`. It stops when
    `lifeline_fd` reaches its end.
    """
    reuse_freed_memory()  # before any thread has taken an arena of its own
    signals = Signals()
    if lifeline_fd is not None:
        stop_at_end_of(lifeline_fd)
    raise_open_file_limit()

    def announce(line: str) -> None:
        nonlocal ready_fd
        if ready_fd is not None:
            with contextlib.suppress(OSError), open(ready_fd, "w") as pipe:
                pipe.write(line + "\n")
            ready_fd = None

    keys = [key.get_secret_value() for key in (settings.api_key, settings.read_key) if key]
    with logging_to_stderr(settings.log_level, [*keys, *(os.getenv(name, "") for name in _SECRETS)]):
        try:
            with (
                _listen(settings) as listener,
                open_folder(settings.data_dir.expanduser(), settings.disk_quota_bytes) as folder,
            ):
                return _run(settings, listener, folder, signals, announce)
        except Interrupted:
            code, reason = 0, "the server was stopped while it started"
        except (Error, OSError, StartError, sqlite3.Error) as error:
            code, reason = 1, str(error)
        except BaseException as error:  # even a library's `sys.exit`, which would say nothing
            log(logging.ERROR, "unexpected error", traceback=traceback.format_exc())
            code, reason = 1, f"the server failed ({type(error).__name__}); its log has the traceback"
    line = "error: " + " ".join(reason.split())
    if ready_fd is None:
        print(line, file=sys.stderr)
    announce(line)
    return code


def _run(
    settings: Settings,
    listener: socket.socket,
    folder: Folder,
    signals: Signals,
    announce: Callable[[str], None],
) -> int:
    from tilemul_service._ray.cluster import Cluster

    def on_ready() -> None:
        url = _url(listener)
        log(logging.INFO, "serving", url=url, data_dir=str(settings.data_dir))
        folder.post_url(url)
        announce(url)

    if LOAD_FAILURE:
        log(logging.WARNING, LOAD_FAILURE)
    with contextlib.ExitStack() as stack:
        with signals.interrupting():
            cluster = stack.enter_context(contextlib.closing(Cluster.start(settings, _import_the_rest)))
        import uvloop

        from tilemul_service._process.server import answer
        from tilemul_service._service import Service
        from tilemul_workers import Library

        threads = min([usable_cores(), *(node.cores for node in cluster.nodes() if node.is_local)])
        limits = settings.max_result_bytes, settings.deadline_seconds, settings.memory_bytes
        library = Library(cluster, threads, folder, *limits)
        stack.callback(library.close)
        service = Service(settings, folder, cluster, library)
        uvloop.run(answer(service, listener, signals, on_ready))
        return int(cluster.failed.is_set())


def _import_the_rest() -> None:
    """Imports the HTTP server, which takes about as long as the node does to come up."""
    importlib.import_module("tilemul_service._process.server")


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
