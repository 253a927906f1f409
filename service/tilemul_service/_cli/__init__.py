"""The `tilemul` command.

A command's module is imported only when that command runs, so `tilemul --help` loads nothing but Click.
"""

import importlib
import sys
from typing import NamedTuple, NoReturn

import click


class _Entry(NamedTuple):
    module: str
    summary: str


_COMMANDS = {
    "serve": _Entry("nodes", "Run the server."),
    "worker": _Entry("nodes", "Add this machine's cores and memory to a cluster."),
}

_EXAMPLES = """\b
Examples:
  tilemul serve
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
        from tilemul._version import VERSION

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


def _fail(message: str, exit_code: int) -> NoReturn:
    # The message may quote a file or a server, so nothing in it may steer the terminal.
    line = "".join(character if character.isprintable() else " " for character in message)
    click.echo(f"error: {line}", err=True)
    sys.exit(exit_code)


def main() -> NoReturn:
    """Run the command line. A failure is one line on standard error and a non-zero exit."""
    try:
        sys.exit(_tilemul.main(prog_name="tilemul", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
