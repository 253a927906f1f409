"""The `tilemul` command.

A command's module is imported only when that command runs, so `tilemul --help` loads little but Click.
"""

import importlib
import signal
import sys
from typing import NoReturn

import click

from tilemul._contract.version import VERSION
from tilemul_service._cli.terminal import fail

_COMMANDS = {  # each with its module and its summary
    "serve": ("nodes", "Run the server."),
    "worker": ("nodes", "Add this machine's cores and memory to a cluster."),
    "matmul": ("products", "Multiply two files or stored matrices."),
    "explain": ("products", "Show how a product would run, without running it."),
    "put": ("matrices", "Store a matrix from a file."),
    "download": ("download", "Write a stored matrix to a file."),
    "ls": ("matrices", "List the stored matrices."),
    "rm": ("matrices", "Delete stored matrices."),
    "prune": ("matrices", "Free the old content of names that have moved."),
    "collections": ("collections", "Create, load, search and export collections."),
    "jobs": ("monitoring", "List jobs, or cancel, trace or collect one."),
    "status": ("monitoring", "Show a server's workers and cache."),
    "backup": ("backup", "Copy all that is stored, while writes go on."),
    "check": ("checking", "Verify a data folder, or repair it."),
}

_EXAMPLES = """\b
Examples:
  tilemul matmul a.npy b.npy -o c.npy
  tilemul serve
  tilemul put weights.npy --name weights
  tilemul matmul x.npy weights -o y.npy
"""


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name][0]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])


@click.group(
    cls=_LazyGroup,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(VERSION, message="tilemul %(version)s", help="Show the release and exit.")
def _tilemul() -> None:
    """Store a big matrix once, then multiply against it from any process or machine."""


def main() -> NoReturn:
    """Run the command line. A failure is one line on standard error and a non-zero exit."""
    try:
        sys.exit(_tilemul.main(prog_name="tilemul", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        fail(error.format_message(), error.exit_code)
    except click.Abort:
        fail("interrupted", 128 + signal.SIGINT)
