"""`tilemul put`, `ls`, `rm` and `prune`."""

from pathlib import Path
from typing import Any

import click

from tilemul import Client, Pruned, Quantized, quantize
from tilemul._contract.dtypes import supported_dtype
from tilemul._contract.file_options import BY_CONTENT, FileOptions, parse_file_options
from tilemul._contract.files import map_file, report_notes
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.locations import is_location
from tilemul._contract.quantized_parts import GROUP_SIZES
from tilemul._contract.records import MatrixRecord
from tilemul._contract.reports import shape_text, size_text
from tilemul_service._cli.connection import Connection, connected, progress_flag
from tilemul_service._cli.flags import file_flags
from tilemul_service._cli.terminal import print_json, print_lines, print_records

_PUT_EXAMPLES = """\b
Examples:
  tilemul put weights.npy --name weights
  tilemul put model.safetensors --tensor wte.weight --name table --dtype float16
  tilemul put model.gguf --tensor blk.0.ffn_up.weight --name up
  tilemul put weights.npy --bits 4 --group-size 32 --name small
  tilemul put from_pandas.csv --header --index-column
  tilemul put graph.mtx.gz --name graph
"""


def print_matrices(found: MatrixRecord | list[MatrixRecord], as_json: bool) -> None:
    def row(m: MatrixRecord) -> tuple[object, ...]:
        return m.name or "-", shape_text(m.shape), m.type_text, size_text(m.nbytes), m.id

    print_records(found, ("NAME", "SHAPE", "TYPE", "SIZE", "ID"), row, as_json)


def _file_or_location(context: click.Context, parameter: click.Parameter, text: str) -> Any:
    return (
        text
        if is_location(text)
        else click.Path(exists=True, path_type=Path).convert(text, parameter, context)
    )


@click.command(params=file_flags(), epilog=_PUT_EXAMPLES)
@click.argument("file", callback=_file_or_location)
@click.option("-n", "--name", metavar="NAME", help="What to call it. A name in use moves to the new matrix.")
@click.option("--dtype", metavar="TYPE", help="Convert it to this type.")
@click.option("--bits", type=click.Choice(["4", "8"]), help="Quantize it, along its rows, to this many bits.")
@click.option(
    "--group-size",
    type=click.Choice([*map(str, GROUP_SIZES), "row"]),
    help="With --bits: weights to a scale. [default: 32]",
)
@click.option("--asymmetric", is_flag=True, help="With --bits: give each group a zero point.")
@progress_flag
@connected
def put(
    connection: Connection,
    file: Path | str,
    name: str | None,
    dtype: str | None,
    bits: str | None,
    group_size: str | None,
    asymmetric: bool,
    progress: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Store the matrix in FILE, or at a location under a --storage-root.

    It may be .npy, .npz, safetensors, GGUF, Parquet, Arrow IPC, .fvecs, .bvecs, .fbin, Matrix Market, CSV,
    TSV, word2vec or GloVe text, JSON or JSON Lines, and may be gzipped.
    """
    checked_dtype = None if dtype is None else supported_dtype(dtype, "--dtype")
    source: Path | str | Quantized = file
    options = parse_file_options(**flags)
    if bits is None and (group_size or asymmetric):
        raise click.UsageError("--group-size and --asymmetric need --bits")
    if bits is not None:
        if dtype is not None:
            raise click.UsageError("give --bits or --dtype, not both")
        if isinstance(file, str):
            raise click.UsageError("--bits needs a file, not a location")
        size = None if group_size == "row" else int(group_size or 32)
        source, options = (
            quantize(_weights(file, options), int(bits), size, symmetric=not asymmetric),
            BY_CONTENT,
        )
    with connection.open() as tm:
        stored = tm.put(source, name, dtype=checked_dtype, progress=progress, **options.given())
    print_matrices(stored._record, as_json)


def _weights(file: Path, options: FileOptions) -> AnyMatrix:
    from tilemul_workers import convert, read_matrix

    reading = read_matrix(map_file(file).data.data, options)
    report_notes(reading.notes)
    return convert(reading.data, None)


@click.command(epilog="\b\nExample:\n  tilemul ls --json")
@connected
def ls(connection: Connection, as_json: bool) -> None:
    """List the stored matrices."""
    print_matrices([matrix._record for matrix in connection.ask(Client.matrices) or []], as_json)


@click.command(epilog="\b\nExample:\n  tilemul rm weights graph")
@click.argument("references", metavar="NAME_OR_ID...", nargs=-1, required=True)
@connected
def rm(connection: Connection, references: tuple[str, ...], as_json: bool) -> None:
    """Delete names, or by id a matrix that has none. Content goes with its last name."""
    unique = list(dict.fromkeys(references))
    with connection.open() as tm:
        for reference in unique:  # so that a slip in one deletes none
            tm.matrix(reference)
        for reference in unique:
            tm.delete(reference)
            if not as_json:
                print_lines(f"deleted {reference}")
    if as_json:
        print_json({"deleted": unique})


@click.command(epilog="\b\nExample:\n  tilemul prune")
@connected
def prune(connection: Connection, as_json: bool) -> None:
    """Remove the old content of names that have moved, without waiting for its grace period to end."""
    pruned = connection.ask(Client.prune) or Pruned(matrices=0, bytes=0)
    if as_json:
        print_json(pruned)
    else:
        noun = "matrix" if pruned.matrices == 1 else "matrices"
        print_lines(f"removed {pruned.matrices:,} {noun}, and freed {size_text(pruned.bytes)}")
