"""SIGTERM asks for a drain. Ctrl-C, a second signal or a closed lifeline asks for a stop at once.

No signal that can be caught ends the server in silence. Those that would kill it drain it instead, and a
fault, such as SIGBUS or SIGSEGV, prints its name and the stack.
"""

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_LIKE_SIGTERM = (
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
)


class Interrupted(BaseException):
    """Breaks into a start-up that was told to stop."""


class Signals:
    """Turns signals into flags, which the server polls."""

    def __init__(self) -> None:
        self.drain = self.stop = self._raising = False
        self.last: signal.Signals | None = None
        faulthandler.enable()
        for number in _LIKE_SIGTERM:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                signal.signal(number, self._handle)
        signal.signal(signal.SIGINT, self._handle)
        signal.signal(signal.SIGTERM, self._handle)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """The first signal raises in here. Anywhere else it only sets a flag, so no clean-up is cut short."""
        self._raising = True
        try:
            if self.drain:
                raise Interrupted
            yield
        finally:
            self._raising = False

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.stop = self.drain or number == signal.SIGINT
        self.drain, self.last = True, signal.Signals(number)
        if self._raising:
            self._raising = False
            raise Interrupted


def stop_at_end_of(lifeline_fd: int) -> None:
    """Stops the server when the pipe's other end is closed, as it is when its holder dies."""

    def watch() -> None:
        while os.read(lifeline_fd, 4096):
            pass
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
