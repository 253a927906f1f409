"""The `tilemul` command.

A command's module is imported only when that command runs, so `tilemul --help` loads nothing but Click.
"""

import importlib
import signal
import sys
from typing import NamedTuple, NoReturn

import click

from tilemul_service._cli.terminal import fail


class _Entry(NamedTuple):
    module: str
    summary: str


_COMMANDS = {
    "serve": _Entry("nodes", "Run the server."),
    "worker": _Entry("nodes", "Add this machine's cores and memory to a cluster."),
    "matmul": _Entry("products", "Multiply two files or stored matrices."),
    "explain": _Entry("products", "Show how a product would run, without running it."),
    "put": _Entry("matrices", "Store a matrix from a file."),
    "ls": _Entry("matrices", "List the stored matrices."),
    "rm": _Entry("matrices", "Delete stored matrices."),
    "prune": _Entry("matrices", "Free the old content of names that have moved."),
    "collections": _Entry("collections", "Create, load, search and delete collections."),
    "jobs": _Entry("monitoring", "List jobs, or cancel, trace or collect one."),
    "status": _Entry("monitoring", "Show a server's workers and cache."),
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
        module = importlib.import_module(f"{__name__}.{_COMMANDS[cmd_name].module}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in _COMMANDS.items()])


def _print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from tilemul._contract.version import VERSION

        click.echo(f"tilemul {VERSION}")
        context.exit()


@click.group(
    cls=_LazyGroup,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "--version", is_flag=True, expose_value=False, callback=_print_version, help="Show the release and exit."
)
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
