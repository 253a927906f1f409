"""A product's result on its way to a file or to standard output."""

import os
import sys
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import click
import numpy as np

from tilemul import Error, Matrix
from tilemul._contract.csr import Csr
from tilemul._contract.files import map_file, report_notes
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.reports import shape_text
from tilemul._contract.sparse import canonical, is_sparse
from tilemul._contract.wire.json_writer import json_pieces
from tilemul._contract.wire.messages import decode_reply
from tilemul_service._cli.matrices import print_matrices
from tilemul_service._cli.terminal import print_json, print_lines

# The server sends these as they are to be kept, so they go to the disk without passing through memory.
_STREAMED_SUFFIXES = (".npy", ".safetensors")


output_flag = click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the result in the format that the extension names: .npy, .npz, .safetensors, .mtx, .csv, "
    ".tsv or .json.",
)


def check_output(output: Path, *, several: bool, sparse: bool) -> None:
    """Refuse a file that could not be written, before anything is computed."""
    from tilemul_workers import check_extension

    check_extension(output, several=several, sparse=sparse)
    if not os.access(output.resolve().parent, os.W_OK):
        raise click.UsageError(f"cannot write {str(output)!r}: its folder is missing, or not writable")


def deliver(fetch: Callable[[Path | None], Any], output: Path | None, as_json: bool) -> None:
    """Write or print what `fetch` gives. Its argument is the SDK's `out`."""
    result = _fetched(fetch, output)
    if isinstance(result, Matrix):
        print_matrices(result._record, as_json)
    elif isinstance(result, str):  # a location
        print_json({"out": result}) if as_json else print_lines(f"wrote {result}")
    elif isinstance(result, Path):
        _print_written(result, decode_reply(map_file(result).data.data), as_json)
    elif output is None:
        _print_arrays(_by_name(result), as_json)
    else:
        from tilemul_workers import write_matrix

        arrays = _by_name(result)
        report_notes(write_matrix(output, arrays))
        _print_written(output, arrays, as_json)


def _fetched(fetch: Callable[[Path | None], Any], output: Path | None) -> Any:
    if output is not None and output.suffix.lower() in _STREAMED_SUFFIXES:
        try:
            return fetch(output)
        except Error as error:  # bfloat16 must be widened for .npy, which the server says before it computes
            if error.status != HTTPStatus.NOT_ACCEPTABLE:
                raise
    return fetch(None)


def _by_name(result: Any) -> dict[str, AnyMatrix]:
    if isinstance(result, tuple):
        return {"values": result[0], "indices": result[1]}
    return {"result": canonical(result) if is_sparse(result) else np.asarray(result)}


def _print_written(path: Path, arrays: Mapping[str, AnyMatrix], as_json: bool) -> None:
    if len(arrays) == 1:  # a stored matrix's file gives it another name
        arrays = {"result": next(iter(arrays.values()))}
    if as_json:
        forms = {name: {"shape": array.shape, "dtype": array.dtype.name} for name, array in arrays.items()}
        print_json({"path": str(path), **forms.get("result", forms)})
    else:
        parts = (f"{name} {shape_text(array.shape)} {array.dtype.name}" for name, array in arrays.items())
        print_lines(f"wrote {path}: {', '.join(parts).removeprefix('result ')}")


def _print_arrays(arrays: Mapping[str, AnyMatrix], as_json: bool) -> None:
    """Prints a result: as the HTTP API's JSON, as NumPy's summary on a terminal, or in full in a pipe."""
    only = arrays.get("result")
    if not as_json and isinstance(only, Csr):
        rows = np.repeat(np.arange(only.shape[0]), np.diff(only.indptr))
        sys.stdout.write("row,column,value\n")
        sys.stdout.writelines(
            f"{i},{j},{x!s}\n" for i, j, x in zip(rows, only.indices, only.data, strict=True)
        )
    elif not as_json and sys.stdout.isatty():
        for name, array in arrays.items():
            click.echo(str(array) if only is not None else f"{name}:\n{array}")
    elif not as_json and isinstance(only, np.ndarray) and only.ndim <= 2:
        for row in only if only.ndim == 2 else only.reshape(-1, 1):
            sys.stdout.write(",".join(map(str, row)) + "\n")
        sys.stdout.flush()
    else:
        click.echo(b"".join(json_pieces(arrays)))
