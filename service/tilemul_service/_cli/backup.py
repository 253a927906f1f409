"""`tilemul backup`."""

from pathlib import Path

import click

import tilemul
from tilemul._contract.reports import size_text
from tilemul_service._cli.connection import Connection, connected
from tilemul_service._cli.terminal import print_json, print_lines

_EXAMPLES = """\b
Examples:
  tilemul backup /mnt/backups/monday
  tilemul serve --data-dir /mnt/backups/monday
"""


@click.command(epilog=_EXAMPLES)
@click.argument("folder", type=Path)
@connected
def backup(connection: Connection, folder: Path, as_json: bool) -> None:
    """Copy all that is stored, as it is at one moment, into the new or empty FOLDER.

    Writes go on meanwhile. The copy is a data folder. A server needs its full key for this.
    """
    if not connection.url and not (connection.data_dir / "tilemul.sqlite").exists():
        raise click.ClickException(f"{connection.data_dir} is not a data folder; give --data-dir or --url")
    with connection.running() or tilemul.embedded(data_dir=connection.data_dir) as tm:
        path = tm.backup(folder)
    nbytes = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    if as_json:
        print_json({"folder": str(path), "bytes": nbytes})
    else:
        print_lines(f"backed up {size_text(nbytes)} to {path}")
