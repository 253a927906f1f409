"""`tilemul collections load`. It reads the file twice: to check every row, and then to send them."""

import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
import numpy as np

from tilemul import Client, Collection, ConflictError, NotFoundError
from tilemul._contract import collections as checks
from tilemul._contract.collections import CollectionSettings, Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.file_options import parse_file_options
from tilemul._contract.files import map_file, report_notes
from tilemul._contract.names import check_name
from tilemul._contract.raw import Buffer
from tilemul_service._cli.connection import Connection, connected, progress_flag
from tilemul_service._cli.flags import file_flags
from tilemul_service._cli.terminal import print_json, print_lines

if TYPE_CHECKING:
    from tilemul_workers import Batch

METRIC, DTYPE = (
    click.Choice(get_args(CollectionSettings.model_fields[name].annotation)) for name in ("metric", "dtype")
)
_BATCH_BYTES = 32 << 20
_EXAMPLES = """\b
Examples:
  tilemul collections load docs.parquet --id-column url --vector-column embedding
  tilemul collections load base.fvecs --name sift --metric euclidean
"""


def dense_matrix(file: Path | Buffer, flags: Mapping[str, Any]) -> tuple[Array, bool]:
    """The vectors in any matrix file, and whether the file gave them a type."""
    from tilemul_workers import convert, read_matrix

    buffer = map_file(file).data.data if isinstance(file, Path) else file
    operand = read_matrix(buffer, parse_file_options(**flags))
    report_notes(operand.notes)
    matrix = convert(operand.data, None)
    if not isinstance(matrix, np.ndarray) or matrix.ndim not in (1, 2):
        raise InvalidRequestError("the file must hold one vector or a dense matrix of them")
    return matrix, operand.typed


def _is_parquet(buffer: Buffer) -> bool:
    return bytes(buffer[:4]) == b"PAR1"


def _reader(
    buffer: Buffer, columns: Mapping[str, Any], flags: dict[str, Any]
) -> Callable[[], Iterator["Batch"]]:
    from tilemul_workers import Batch, batches

    if _is_parquet(buffer):
        if given := parse_file_options(**flags).given():
            raise click.UsageError(f"--{min(given).replace('_', '-')} does not apply to Parquet here")
        return lambda: batches(buffer, **columns)
    if any(columns.values()):
        raise click.UsageError("only a Parquet file has columns to name, and this is not one")
    matrix = np.atleast_2d(dense_matrix(buffer, flags)[0])
    step = max(1, _BATCH_BYTES // (matrix[:1].nbytes or 1))
    return lambda: (Batch(None, matrix[at : at + step], None) for at in range(0, len(matrix), step))


def _existing(tm: Client, name: str, **asked: str | None) -> Collection | None:
    try:
        docs = tm.collection(name)
    except NotFoundError:
        return None
    for setting, value in asked.items():
        if value not in (None, has := getattr(docs._record, setting)):
            raise ConflictError(f"the collection {name!r} has the {setting} {has}; leave out --{setting}")
    return docs


def _checked(
    batches: Iterator["Batch"], dim: int | None, dtype: str | None
) -> tuple[list[Id], int, int, str]:
    """The file's ids if it has any, its rows, and the dim and type of a collection for it."""
    ids, rows = [], 0
    for batch in batches:
        if not batch.vectors.shape[1]:
            raise InvalidRequestError("the file's vectors hold no numbers")
        dim, own = dim or batch.vectors.shape[1], batch.vectors.dtype.name
        dtype = dtype or (own if own in ("float16", "bfloat16", "int8") else "float32")
        checks.checked_vectors(batch.vectors, dim, dtype, first_row=rows)
        checks.metadata_texts(batch.metadata or (), rows)
        ids += batch.ids or []
        rows += len(batch.vectors)
    if dim is None or dtype is None:
        raise InvalidRequestError("the file has no rows, so use `tilemul collections create`")
    checks.check_distinct(ids := checks.checked_ids(ids))
    return ids, rows, dim, dtype


@click.command(params=file_flags(), epilog=_EXAMPLES)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-n", "--name", metavar="NAME", help="The collection. [default: FILE without its extension]")
@click.option("--id-column", metavar="NAME", help="Parquet: the ids. [default: `id`, or else row numbers]")
@click.option("--vector-column", metavar="NAME", help="Parquet: the vectors. [default: the only lists]")
@click.option(
    "--metadata-column",
    "metadata_columns",
    metavar="NAME",
    multiple=True,
    help="Parquet: a column to keep as metadata; may be repeated. [default: all the others]",
)
@click.option("--first-id", type=int, metavar="N", help="Without ids, number the rows from here.")
@click.option("--metric", type=METRIC, help="For a new collection. [default: cosine]")
@click.option(
    "--dtype", type=DTYPE, help="For a new collection. [default: float32, or the file's if smaller]"
)
@progress_flag
@connected
def load(
    connection: Connection,
    file: Path,
    name: str | None,
    first_id: int | None,
    metric: str | None,
    dtype: str | None,
    progress: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Add or replace the rows in FILE, and create the collection if it is missing.

    FILE is Parquet with a column of vectors, or any other matrix file. If a row is bad, nothing is written.
    """
    check_name(name := file.stem if name is None else name)
    columns = {flag: flags.pop(flag) for flag in ("id_column", "vector_column", "metadata_columns")}
    batches = _reader(buffer := map_file(file).data.data, columns, flags)
    with connection.open() as tm:
        docs = _existing(tm, name, metric=metric, dtype=dtype)
        ids, rows, dim, dtype = _checked(batches(), *((docs.dim, docs.dtype.name) if docs else (None, dtype)))
        if ids and first_id is not None:
            raise click.UsageError("the file has ids, so leave out --first-id")
        if rows and not ids and first_id is None and docs and docs._record.rows:
            raise click.UsageError(
                f"the file has no ids, and row numbers could replace rows of {name!r}; give --first-id"
            )
        if rows and not ids and first_id is None and _is_parquet(buffer):
            report_notes(["there is no column `id`, so the ids are row numbers; --id-column names another"])
        ids = ids or checks.checked_ids(range(first_id or 0, (first_id or 0) + rows))
        docs = docs or tm.create_collection(name, dim, metric or "cosine", dtype, exist_ok=True)
        with click.progressbar(
            length=rows, label="rows", show_pos=True, file=sys.stderr, hidden=not progress
        ) as bar:
            done = 0
            for _, vectors, metadata in batches():
                docs.upsert(ids[done : done + len(vectors)], vectors, metadata)
                done += len(vectors)
                bar.update(len(vectors))
        record = docs.info()
    if as_json:
        print_json({"loaded": rows, **record.model_dump()})
    else:
        print_lines(f"loaded {rows:,} rows into {name}, which now has {record.rows:,}")
