"""`tilemul matmul` and `tilemul explain`."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

import tilemul
from tilemul._contract.file_options import FileOptions, split_file_options
from tilemul._contract.files import map_file, report_notes
from tilemul._contract.kinds import AnyMatrix, kind_name
from tilemul._contract.locations import is_location
from tilemul._contract.names import NAME_PATTERN
from tilemul._contract.options import ARRAY_OPTIONS, Options, parse_options
from tilemul._contract.wire import query
from tilemul_service._cli.connection import Connection, connected, progress_flag
from tilemul_service._cli.flags import file_flags, flag_name, flags_of
from tilemul_service._cli.results import check_output, deliver, output_flag
from tilemul_service._cli.terminal import print_json, print_lines

_METAVARS = {
    **dict.fromkeys(ARRAY_OPTIONS, "VALUES"),
    **dict.fromkeys(("a_dtype", "b_dtype", "out_dtype"), "TYPE"),
    "clamp": "LOW,HIGH",
    "exclude": "MATRIX",
    "store_as": "NAME",
    "out": "LOCATION",
}
_LARGEST_VECTOR_BYTES = 1 << 32
_REFERENCE = f"{NAME_PATTERN}|b3:[0-9a-f]+"

_MATMUL_EXAMPLES = """VALUES is one number, a list such as 1,2,3, a vector's file, or a stored name.

\b
Examples:
  tilemul matmul a.npy b.npy -o c.npy
  tilemul matmul x.csv weights --bias bias.npy --clamp 0,null -o y.csv
  tilemul matmul queries.npy corpus --transpose-b --top-k 10 --json
  tilemul matmul s3://data/x.zarr weights --out s3://data/y.zarr
"""


@click.command(params=[*flags_of(Options, _METAVARS), *file_flags()], epilog=_MATMUL_EXAMPLES)
@click.argument("a")
@click.argument("b")
@output_flag
@progress_flag
@connected
def matmul(
    connection: Connection, a: str, b: str, output: Path | None, progress: bool, as_json: bool, **flags: Any
) -> None:
    """Multiply A by B. Each is a file, a location, or a stored name or id. By default, print the result."""
    options = _options(flags)
    if output and "store_as" in options:
        raise click.UsageError("give --output or --store-as, not both")
    location = options.pop("out", None)
    if output and location:
        raise click.UsageError("give --output or --out, not both")
    if output:
        check_output(
            output,
            several="top_k" in options and not options.get("sparse_result"),
            sparse=bool(options.get("sparse_result")) or ("threshold" in options and "top_k" not in options),
        )
    with _operands(connection, a, b, options, stores="store_as" in options) as (tm, left, right):
        deliver(
            lambda out: tm.matmul(left, right, out=location or out, progress=progress, **options),
            output,
            as_json,
        )


@click.command(
    params=[*flags_of(Options, _METAVARS), *file_flags()],
    epilog="\b\nExample:\n  tilemul explain x.npy weights",
)
@click.argument("a")
@click.argument("b")
@connected
def explain(connection: Connection, a: str, b: str, as_json: bool, **flags: Any) -> None:
    """Show how `tilemul matmul A B` would run: its kernel, tiles, cache decisions and memory."""
    options = _options(flags)
    with _operands(connection, a, b, options, stores=False) as (tm, left, right):
        plan = tm.explain(left, right, **options)
    if as_json:
        print_json(plan)
    else:
        print_lines(str(plan))


def _options(flags: Mapping[str, str | bool | None]) -> dict[str, Any]:
    """The options that were given, checked before any server starts."""
    file_options, flags = split_file_options(flags)
    values = {
        name: _value(name, text, file_options) if isinstance(text, str) else text
        for name, text in flags.items()
    }
    return query.given(parse_options(values)) | file_options.given()


def _value(name: str, text: str, file_options: FileOptions) -> Any:
    """Parses an option as a query string does, but a list needs no brackets, and may be in a file."""
    if name == "threshold" and _is_number(text) and not text.removeprefix("-").isdecimal():
        return float(text)  # also what JSON does not spell, such as .9 or -inf
    if name in (*ARRAY_OPTIONS, "clamp") and not text.startswith(("[", "{")):
        if "," in text and not os.path.exists(text):
            text = f"[{','.join(part.strip() or 'null' for part in text.split(','))}]"
        elif (
            name != "clamp"
            and not _is_number(text)
            and (_is_file(text) or not re.fullmatch(_REFERENCE, text))
        ):
            return _from_file(name, text, file_options.model_copy(update={"tensor": None}))
    return query.decode([(name, text)])[name]


def _is_number(text: str) -> bool:
    with contextlib.suppress(ValueError):
        float(text)
        return True
    return False


def _from_file(name: str, path: str, options: FileOptions) -> AnyMatrix:
    from tilemul_workers import convert, read_matrix

    try:
        reading = read_matrix(map_file(path).data.data, options, max_bytes=_LARGEST_VECTOR_BYTES)
    except tilemul.Error as error:
        raise click.UsageError(f"{flag_name(name)}: {error}") from None
    report_notes(f"{flag_name(name)}: {note}" for note in reading.notes)
    values = convert(reading.data, None)
    if name == "exclude":
        return values
    if not isinstance(values, np.ndarray):
        raise click.UsageError(
            f"{flag_name(name)}: {path!r} holds a {kind_name(values)} matrix, not a vector"
        )
    return values if name == "allow" else values.squeeze()  # a file may hold one number for all channels


@contextlib.contextmanager
def _operands(
    connection: Connection, a: str, b: str, options: Mapping[str, Any], *, stores: bool
) -> Iterator[tuple[tilemul.Client, Path | str, Path | str]]:
    """Opens a client, and resolves each argument: to a path for a file, or text for a stored matrix."""
    doubtful = {argument for argument in (a, b) if connection.may_hold(argument)}
    for argument in (a, b):
        if argument not in doubtful and not (_is_file(argument) or is_location(argument)):
            raise _unknown(argument)
    references = {name: options[name] for name in ARRAY_OPTIONS if isinstance(options.get(name), str)}
    _check_references(references, connection.may_hold)
    needs_folder, on_workers = doubtful or stores or references, options.get("placement") == "workers"
    with connection.open() if needs_folder else connection.open_for_files(on_workers=on_workers) as tm:
        _check_references(references, lambda reference: _is_stored(tm, reference))
        left, right = (
            _file_or_name(tm, side) if side in doubtful else side if is_location(side) else Path(side)
            for side in (a, b)
        )
        yield tm, left, right


def _check_references(references: Mapping[str, str], is_known: Callable[[str], bool]) -> None:
    for name, reference in references.items():
        if not is_known(reference):
            raise click.UsageError(f"{flag_name(name)}: cannot read it: {_unknown(reference).message}")


def _is_stored(tm: tilemul.Client, argument: str) -> bool:
    with contextlib.suppress(tilemul.NotFoundError, tilemul.InvalidRequestError):
        return bool(tm.matrix(argument))
    return False


def _file_or_name(tm: tilemul.Client, argument: str) -> Path | str:
    is_file, is_stored = _is_file(argument), _is_stored(tm, argument)
    if is_file and is_stored:
        raise click.ClickException(
            f"{argument!r} is both a file and a stored name; write ./{argument} for the file, "
            "or the id that `tilemul ls` shows for the stored matrix"
        )
    if not is_file and not is_stored:
        raise _unknown(argument)
    return Path(argument) if is_file else argument


def _is_file(argument: str) -> bool:
    return os.path.exists(argument) and not os.path.isdir(argument)  # a pipe will do


def _unknown(argument: str) -> click.ClickException:
    return click.ClickException(
        f"{argument!r} is neither a file nor a stored matrix; `tilemul ls` lists those"
    )
