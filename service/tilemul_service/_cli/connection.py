"""What the commands that talk to a server share: their flags, which server, and how they fail.

With no URL, stored matrices and jobs are those of the data folder. The server that is running on
that folder answers, or else a private one does for as long as the command lasts.
"""

import contextlib
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import click

import tilemul
from tilemul_service._cli.terminal import fail, harmless
from tilemul_service._settings import Settings
from tilemul_workers import serving_url

_T = TypeVar("_T")

# A private server heeds every other setting's variable.
_NOT_FOR_PRIVATE_SERVERS = {
    "api_key",
    "read_key",
    "data_dir",
    "host",
    "http_port",
    "head",
    "ray_address",
    "ray_port",
    "node_ip",
}


@dataclass(frozen=True)
class Connection:
    url: str | None
    api_key: str | None
    data_dir: Path

    def running(self) -> tilemul.Client | None:
        """A client for the server that was named, or that is running on the data folder."""
        url = self.url or serving_url(self.data_dir)
        return tilemul.Client(url, api_key=self.api_key) if url else None

    def open(self) -> tilemul.Client:
        return self.running() or _private(data_dir=self.data_dir)

    def open_for_files(self, *, on_workers: bool) -> tilemul.Client:
        """Opens a client that leaves the data folder alone, for work that needs nothing stored.

        It runs in this process, unless it asks for workers or the environment sets a server's limits.
        """
        if self.url:
            return self.open()
        return _private() if on_workers or _variables() else tilemul.embedded()

    def ask(self, question: Callable[[tilemul.Client], _T]) -> _T | None:
        """Asks about what is stored. Without a data folder it returns None, and starts no server."""
        if self.is_empty:
            return None
        with self.open() as tm:
            return question(tm)

    def may_hold(self, argument: str) -> bool:
        """Guesses, with no server started, whether the argument is a stored name or id. False is sure."""
        from tilemul_workers import stored_names

        if os.sep in argument or self.is_empty:
            return False
        if self.url or ":" in argument:
            return True
        if (tm := self.running()) is None:
            return argument in stored_names(self.data_dir)
        with tm, contextlib.suppress(tilemul.Error):
            return bool(tm.matrix(argument))
        return not os.path.exists(argument)  # a product of files needs nothing of that server, nor its key

    @property
    def is_empty(self) -> bool:
        """True if no server is named and the data folder does not exist, so nothing is stored."""
        return not self.url and not self.data_dir.exists()


def _variables() -> dict[str, str]:
    """The settings that the environment gives a private server."""
    heeded = Settings.model_fields.keys() - _NOT_FOR_PRIVATE_SERVERS
    return {name: value for name in heeded if (value := os.environ.get(f"TILEMUL_{name.upper()}"))}


def _private(**flags: Any) -> tilemul.Client:
    return tilemul.local(**_variables(), **flags)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"note: {harmless(record.getMessage())}", err=True)


class _Signalled(KeyboardInterrupt):
    """Raised by SIGTERM and SIGHUP. As with Ctrl-C, the job is cancelled and partial files go."""


def _unwind(number: int, _: FrameType | None) -> None:
    raise _Signalled(number)


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Notes, and then a failure or an interruption, each reach standard error as one line."""
    with contextlib.ExitStack() as stack:
        log, notes = logging.getLogger("tilemul"), _Notes()
        log.addHandler(notes)
        stack.callback(log.removeHandler, notes)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands
                stack.callback(signal.signal, number, signal.signal(number, _unwind))
        try:
            yield
        except KeyboardInterrupt as stop:
            fail("interrupted", 128 + (stop.args[0] if isinstance(stop, _Signalled) else signal.SIGINT))
        except BrokenPipeError:  # Click ends quietly, as `tilemul ls | head` expects
            raise
        except (tilemul.Error, OSError, MemoryError) as error:
            fail(str(error) or type(error).__name__, 1)


def data_dir_flag(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    default = Settings.model_fields["data_dir"].default_factory
    return click.option(
        "--data-dir",
        envvar="TILEMUL_DATA_DIR",
        metavar="DIR",
        type=Path,
        default=default,
        show_envvar=True,
        help=help,
    )


def connected(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --url, --api-key and --data-dir as one `connection`, and --json as `as_json`."""

    @click.option("--url", envvar="TILEMUL_URL", metavar="URL", show_envvar=True, help="The server.")
    @click.option("--api-key", envvar="TILEMUL_API_KEY", metavar="KEY", show_envvar=True, help="Its key.")
    @data_dir_flag("With no URL, the folder of stored matrices and jobs.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def run(url: str | None, api_key: str | None, data_dir: Path, **arguments: Any) -> None:
        with reporting():
            command(Connection(url, api_key, data_dir.expanduser()), **arguments)

    return run


progress_flag = click.option(
    "--progress/--no-progress",
    default=lambda: sys.stderr.isatty(),
    help="Show progress bars. [default: on a terminal]",
)
