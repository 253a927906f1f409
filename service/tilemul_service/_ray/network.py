"""A node's place on the network: private, head or member, with its address and ports."""

import ipaddress
import logging
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from tilemul_service._ray.errors import StartError

if TYPE_CHECKING:  # The keeper imports this module too, and starts sooner without Pydantic.
    from tilemul_service._settings import NodeSettings

_LOOPBACK = "127.0.0.1"
PORT_COUNT = 100
"""A node of a cluster listens on this many ports from `ray_port` up, so that a firewall can name them."""

_log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.5
_ATTEMPTS_PER_WARNING = 120


@dataclass(frozen=True)
class Place:
    """A node's address and ports, and those of its head."""

    node_ip: str = _LOOPBACK
    head_address: str | None = None
    """IP:PORT of the head to join. None where this node is the head."""
    head_port: int = 0
    """Where this head listens; 0 for any port."""
    first_port: int | None = None
    """The first of the fixed ports for the node's other processes. None for any ports."""
    is_private: bool = False


def locate_patiently(settings: "NodeSettings", *, head: bool, seconds: float) -> Place:
    """Waits this long for the head of a cluster to join, which may well be starting at the same time."""
    deadline, attempts = time.monotonic() + seconds, 0
    while True:
        try:
            return _locate(settings, head)
        except OSError as error:
            silence = f"Ray's head at {settings.ray_address} does not answer ({error.strerror or error})"
        if time.monotonic() > deadline:
            raise StartError(silence)
        if attempts % _ATTEMPTS_PER_WARNING == 0:
            _log.warning("%s; waiting for it", silence)
        attempts += 1
        time.sleep(_PAUSE_SECONDS)


def is_silent(address: tuple[str, int], seconds: float) -> bool:
    """True if the server there neither greets nor hangs up on a caller who says nothing, as when stopped."""
    try:
        with socket.create_connection(address, seconds) as probe:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


def _locate(settings: "NodeSettings", head: bool) -> Place:
    if head and settings.ray_address:
        raise StartError("--head and --ray-address exclude each other: head a cluster, or attach to one")
    if not head and not settings.ray_address:
        return Place(is_private=True)
    node_ip = settings.node_ip and _own_address(settings.node_ip)
    if head:
        node_ip = node_ip or _sole_address()
        if not _is_free(node_ip, settings.ray_port):
            raise StartError(f"port {settings.ray_port} is in use: choose another with --ray-port")
        return Place(node_ip, head_port=settings.ray_port, first_port=_first_port(node_ip, settings))
    with socket.socket() as probe:
        probe.settimeout(3)
        probe.connect(_split(str(settings.ray_address)))
        own_ip, (head_ip, head_port) = probe.getsockname()[0], probe.getpeername()
    node_ip = node_ip or own_ip
    if _is_loopback(node_ip) and not _is_loopback(own_ip) and own_ip != head_ip:
        raise StartError(f"the head at {head_ip} could not reach this node at {node_ip}: check --node-ip")
    return Place(node_ip, head_address=f"{head_ip}:{head_port}", first_port=_first_port(node_ip, settings))


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise StartError(f"--ray-address must be HOST:PORT of Ray's head, such as head:6379, not {address!r}")
    return host, int(port)


def _own_address(name: str) -> str:
    try:
        with socket.socket() as probe:
            probe.bind((name, 0))
            address: str = probe.getsockname()[0]
    except (OSError, TypeError) as error:
        raise StartError(f"--node-ip {name!r} is no IPv4 address of this machine ({error})") from None
    if ipaddress.ip_address(address).is_unspecified:
        raise StartError("--node-ip must be the one address at which other nodes reach this one")
    return address


def _sole_address() -> str:
    """Finds this machine's one address among its interfaces. Ray would ask the way to a public server."""
    addresses = [
        address.address
        for interface in psutil.net_if_addrs().values()
        for address in interface
        if address.family == socket.AF_INET and not _is_loopback(address.address)
    ]
    if len(addresses) > 1:
        raise StartError(
            f"this machine has several addresses ({', '.join(addresses)}): pick one with --node-ip"
        )
    return addresses[0] if addresses else _LOOPBACK


def _first_port(node_ip: str, settings: "NodeSettings") -> int | None:
    """Chooses the first fixed port, or None for any, as for a second node on one machine."""
    first = settings.ray_port + 1
    return first if not _is_loopback(node_ip) and _is_free(node_ip, first) else None


def _is_free(node_ip: str, port: int) -> bool:
    with suppress(OSError), socket.create_server((node_ip, port)):
        return True
    return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
