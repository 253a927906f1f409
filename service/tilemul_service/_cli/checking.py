"""`tilemul check`."""

from pathlib import Path

import click

from tilemul_service._cli.connection import data_dir_flag, reporting
from tilemul_service._cli.terminal import fail, print_json, print_lines

_EXAMPLES = """\b
Examples:
  tilemul check
  tilemul check /srv/tilemul --repair
"""


@click.command(epilog=_EXAMPLES)
@click.argument("folder", type=Path, required=False)
@data_dir_flag("The data folder, if it is not given as FOLDER.")
@click.option("--repair", is_flag=True, help="Save all that is intact, and set the rest aside.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def check(folder: Path | None, data_dir: Path, repair: bool, as_json: bool) -> None:
    """Verify every stored byte of a data folder that is not in use.

    Without --repair, nothing in the folder is changed, and damage is a failure.
    """
    from tilemul_workers import check_folder

    source = click.get_current_context().get_parameter_source("data_dir")
    if folder and source == click.core.ParameterSource.COMMANDLINE:
        raise click.UsageError("give FOLDER or --data-dir, not both")
    root = (folder or data_dir).expanduser()
    with reporting():
        findings, files, rows, set_aside = check_folder(root, repair=repair)
    rows_lost = sum(finding.rows_lost for finding in findings)
    if as_json:
        found = [finding._asdict() for finding in findings]
        totals = {"files": files, "rows": rows, "rows_lost": rows_lost}
        print_json({"findings": found, **totals, "set_aside": set_aside and str(set_aside)})
    else:
        for subject, fault, outcome, _ in findings:
            print_lines(f"{subject}: {fault}; {'' if repair else 'in a repair, '}{outcome}")
        if set_aside:
            print_lines(f"{root} is repaired, with {rows:,} rows in collections; the rest is in {set_aside}")
        elif not findings:
            print_lines(f"{root} is sound: {files:,} files, and {rows:,} rows in collections")
    if findings and not repair:
        fail(f"{root} is damaged; restore it from a backup, or save what is intact with --repair", 1)
