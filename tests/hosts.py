"""Test hosts: network namespaces on one bridge, with no route to anywhere else.

A thread that has entered a host makes its sockets there, and the threads and processes that it starts live
there too. Without the right to make namespaces, all hosts are this machine's loopback interface.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import psutil

_CLONE_NEWNET = 0x40000000
_LINK = "eth0"


@dataclass(frozen=True)
class Host:
    ip: str
    namespace: int | None

    def entered(self):
        return contextlib.nullcontext() if self.namespace is None else _entered(self.namespace)

    def set_link(self, *, up):
        _ip(self.namespace, f"link set {_LINK} {'up' if up else 'down'}")

    def sent_bytes(self):
        with self.entered(), open("/proc/thread-self/net/dev") as table:
            return next(int(row.split(":")[1].split()[8]) for row in table if _LINK in row)


@functools.cache
def can_isolate():
    if sys.platform != "linux" or not shutil.which("ip"):
        return False
    try:
        with network(1, isolated=True):
            return True
    except (OSError, subprocess.CalledProcessError):
        return False


@contextlib.contextmanager
def network(count, *, isolated=None):
    """Gives `count` hosts. The kernel removes them when the last process in them has ended."""
    if not (isolated or can_isolate()):
        yield [Host("127.0.0.1", None)] * count
        return
    with contextlib.ExitStack() as stack:
        switch = _new_namespace(stack)
        _ip(switch, "link add bridge0 type bridge", "link set bridge0 up")
        hosts = [Host(f"10.77.0.{number + 1}", _new_namespace(stack)) for number in range(count)]
        for number, host in enumerate(hosts):
            peer = f"peer name {_LINK} netns /proc/{os.getpid()}/fd/{host.namespace}"
            _ip(switch, f"link add port{number} type veth {peer}", f"link set port{number} master bridge0 up")
            _ip(host.namespace, "link set lo up", f"address add {host.ip}/24 dev {_LINK}")
            host.set_link(up=True)
        yield hosts


def family(process):
    """A process that is running, and all its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def named(process, name):
    """The descendant with this name, such as `raylet`."""
    return next(member for member in family(process) if member.name() == name)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _new_namespace(stack):
    with _restoring_namespace():
        _call("unshare", _CLONE_NEWNET)
        namespace = _this_namespace()
    stack.callback(os.close, namespace)
    return namespace


@contextlib.contextmanager
def _entered(namespace):
    with _restoring_namespace():
        _call("setns", namespace, _CLONE_NEWNET)
        yield


@contextlib.contextmanager
def _restoring_namespace():
    original = _this_namespace()
    try:
        yield
    finally:
        try:
            _call("setns", original, _CLONE_NEWNET)
        finally:
            os.close(original)


def _this_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _ip(namespace, *commands):
    with _entered(namespace):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
