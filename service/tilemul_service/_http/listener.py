"""Accepts connections, but only as many as the process has file descriptors for.

The event loop's own listener closes whatever arrives once they run out, with no reply. Here the excess waits
in the kernel's backlog instead. Connections may take half of the descriptors, and files have the rest. The
last quarter of those connections each serve one request, so the wait moves on even if the others stay open.
"""

import asyncio
import logging
import math
import resource
import socket
from collections.abc import Callable, Sized

from tilemul_service._http.connection import Connection
from tilemul_service._http.peers import peer_check_for
from tilemul_service._logs import log

_RETRY_SECONDS = 0.01
_WARNING_SECONDS = 60


class Listener:
    """Hands each socket that it accepts to a new `Connection`, until it is closed."""

    def __init__(
        self,
        listening: socket.socket,
        connect: Callable[[], Connection],
        established: Sized,
        *,
        checks_user: bool,
    ) -> None:
        """With `checks_user`, each connection learns whether it comes from this process's own user."""
        self._is_own_user = peer_check_for(listening) if checks_user else None
        self._socket, self._connect, self._established = listening, connect, established
        self._loop = asyncio.get_running_loop()
        self._arriving: set[asyncio.Task[object]] = set()
        self._warned_at = -math.inf
        listening.setblocking(False)
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit this
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = math.inf if limit == resource.RLIM_INFINITY else limit // 2
        count = len(self._established) + len(self._arriving)
        if count >= most:
            self._wait(
                f"{count:,} are open, under a limit of {limit:,} open files; raise it with `ulimit -n`"
            )
            return
        try:
            client, _ = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            self._wait(f"one could not be accepted ({error.strerror})")
            return
        task = self._loop.create_task(self._adopt(client, reusable=count < most * 3 / 4))
        self._arriving.add(task)
        task.add_done_callback(self._arriving.discard)

    async def _adopt(self, client: socket.socket, *, reusable: bool) -> None:
        connection = self._connect()
        connection.reusable = reusable
        try:
            if self._is_own_user:
                connection.is_own_user = await self._is_own_user(client)
            await self._loop.connect_accepted_socket(lambda: connection, client)
        except OSError:  # the client has gone already
            client.close()

    def _wait(self, reason: str) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(_RETRY_SECONDS, self._listen)
        if self._loop.time() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = self._loop.time()
            log(logging.WARNING, f"new connections must wait: {reason}")
