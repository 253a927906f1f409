"""Tells whether a connection over loopback comes from the user that this process runs as.

TCP carries no credentials, but both ends are on this machine, so the system knows whose the other end is.
Linux answers that in microseconds, through the netlink interface that `ss` uses. Elsewhere, and where a
sandbox withholds that interface, the other end is looked for among the sockets of the user's processes.
"""

import asyncio
import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

_Address = tuple[Any, ...]  # a host and a port come first
PeerCheck = Callable[[socket.socket], Awaitable[bool]]

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE, _NO_COOKIE, _LOOPBACK_INTERFACE = 0xFFFFFFFF, b"\xff" * 8, 1
_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence number, sender
_REQUEST = struct.Struct("=BBxxI4s16s16sI8s")  # inet_diag_req_v2
_REPLY = struct.Struct("=4x4s56xII")  # of inet_diag_msg: the two ports, the owner and the inode


def peer_check_for(listening: socket.socket) -> PeerCheck:
    """Chooses how to check this socket's connections: by the kernel, if that knows the socket itself."""
    address = listening.getsockname()
    with contextlib.suppress(OSError):
        if _owner(listening.family, address, (address[0], 0)) == os.geteuid():
            return _ask_kernel
    return _search_processes


async def _ask_kernel(connection: socket.socket) -> bool:
    return _owner(connection.family, connection.getpeername(), connection.getsockname()) == os.geteuid()


async def _search_processes(connection: socket.socket) -> bool:
    return await asyncio.to_thread(
        _is_held_by_own_process, connection.getpeername(), connection.getsockname()
    )


def _owner(family: int, local: _Address, remote: _Address) -> int | None:
    """The uid of the TCP socket between these addresses. None if no process holds such a socket."""
    if sys.platform != "linux":
        return None
    ports = struct.pack("!HH", local[1], remote[1])
    hosts = (socket.inet_pton(family, address[0]) for address in (local, remote))
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, _ANY_STATE, ports, *hosts, _LOOPBACK_INTERFACE, _NO_COOKIE
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(
            _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request
        )
        reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    found_ports, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # For want of a connection, the kernel offers a listener on that port. And a socket that its process has
    # closed has no inode, and may pass for root's.
    return int(uid) if found_ports == ports and inode else None


def _is_held_by_own_process(local: _Address, remote: _Address) -> bool:
    """True if one of this user's processes has the TCP socket between these addresses. Blocks."""
    wanted = _plain(local), _plain(remote)
    for pid in reversed(psutil.pids()):  # a client is usually among the newest
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().effective == os.geteuid() and any(
                each.raddr and (_plain(each.laddr), _plain(each.raddr)) == wanted
                for each in process.net_connections("tcp")
            ):
                return True
    return False


def _plain(address: _Address) -> _Address:
    """The host and port, with an IPv4 address in one spelling, since Java reaches those by IPv6 sockets."""
    host = ipaddress.ip_address(address[0])
    return getattr(host, "ipv4_mapped", None) or host, address[1]
