"""Writing to a terminal. The text may quote a file or a server, so nothing in it may steer the terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import click


def harmless(text: str) -> str:
    """Replaces line breaks and other control characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def fail(message: str, exit_code: int) -> NoReturn:
    click.echo(f"error: {harmless(message)}", err=True)
    sys.exit(exit_code)


def print_lines(text: str) -> None:
    click.echo("\n".join(map(harmless, text.split("\n"))))


def print_json(value: object) -> None:
    """Prints a value that may hold Pydantic models."""
    click.echo(json.dumps(value, indent=2, default=lambda model: model.model_dump(mode="json")))


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns, never cut short, so an id can be copied and a script can split them."""
    table = [heads, *([harmless(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_records(
    found: Any, heads: Sequence[str], row: Callable[[Any], Sequence[object]], as_json: bool
) -> None:
    """Prints one record or a list of them: as JSON, or as a table with a `row` for each."""
    if as_json:
        print_json(found)
    else:
        print_table(heads, map(row, found if isinstance(found, list) else [found]))
