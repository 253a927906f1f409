"""`tilemul download`."""

from pathlib import Path

import click

from tilemul_service._cli.connection import Connection, connected, progress_flag
from tilemul_service._cli.results import check_output, deliver, output_flag


@click.command(epilog="\b\nExample:\n  tilemul download weights -o weights.safetensors")
@click.argument("reference", metavar="NAME_OR_ID")
@output_flag
@progress_flag
@connected
def download(
    connection: Connection, reference: str, output: Path | None, progress: bool, as_json: bool
) -> None:
    """Write a stored matrix to a file, or without --output print it.

    Quantized weights stay so in .safetensors, and become float32 elsewhere.
    """
    with connection.open() as tm:
        matrix = tm.matrix(reference)
        if output:
            check_output(output, several=False, sparse=matrix.sparse)
        streams = not matrix.bits or (output is not None and output.suffix.lower() == ".safetensors")
        deliver(lambda out: matrix.download(out if streams else None, progress=progress), output, as_json)
