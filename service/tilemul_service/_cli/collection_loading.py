"""`tilemul collections load`. It reads the file twice: to check every row, and then to send them."""

import functools
import mmap
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
import numpy as np

from tilemul import Client, Collection, ConflictError, NotFoundError
from tilemul._contract import collections as checks
from tilemul._contract.collections import CollectionSettings, Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.file_options import FileOptions, parse_file_options
from tilemul._contract.files import map_file, parts_of, report_notes
from tilemul._contract.metadata import metadata_value
from tilemul._contract.names import check_name
from tilemul._contract.raw import Buffer
from tilemul._contract.wire.exports import Export, open_export
from tilemul_service._cli.connection import Connection, connected, progress_flag
from tilemul_service._cli.flags import file_flags
from tilemul_service._cli.terminal import print_json, print_lines

if TYPE_CHECKING:
    from tilemul_workers import Reading, Rows

METRIC, DTYPE = (
    click.Choice(get_args(CollectionSettings.model_fields[name].annotation)) for name in ("metric", "dtype")
)
text_field_flag = click.option("--text-field", metavar="NAME", help="The field to search by keyword.")
language_flag = click.option("--language", metavar="NAME", help="Stem that field's words: english and so on.")
_BATCH_BYTES, _BATCH_ROWS = 32 << 20, 8192
_EXAMPLES = """\b
Examples:
  tilemul collections load docs.parquet --id-column url --vector-column embedding
  tilemul collections load notes.jsonl --text-field body --language english
  tilemul collections load base.fvecs --name sift --metric euclidean
"""


def dense_matrix(file: Path, flags: Mapping[str, Any]) -> tuple[Array, bool]:
    """The vectors in any matrix file, and whether the file gave them a type."""
    from tilemul_workers import convert, read_matrix

    operand = read_matrix(map_file(file).data.data, parse_file_options(**flags))
    report_notes(operand.notes)
    matrix = convert(operand.data, None)
    if not isinstance(matrix, np.ndarray) or matrix.ndim not in (1, 2):
        raise InvalidRequestError("the file must hold one vector or a dense matrix of them")
    return matrix, operand.typed


def _reading(options: FileOptions, **columns: Any) -> "Reading":
    from tilemul_workers import Reading, Scratch

    class TemporaryFiles(Scratch):
        """Keeps an inflated file out of memory."""

        def join(self, pieces: Iterable[Buffer]) -> Buffer:
            with tempfile.TemporaryFile() as file:
                file.writelines(pieces)
                file.flush()
                return memoryview(mmap.mmap(file.fileno(), 0) if file.tell() else b"")

    return Reading(options, scratch=TemporaryFiles(), for_collection=True, **columns)


def _batches(file: Path, reading: "Reading") -> Iterator["Rows"]:
    """The rows of a file or a folder, in batches of a size that suits a request."""
    from tilemul_workers import Rows, convert, read_file_rows

    names = parts_of(file) if file.is_dir() else [""]
    vectors: list[Any] = []
    ids: list[Any] = []
    metadata: list[Any] = []
    try:
        for rows in read_file_rows(((name, map_file(file / name).data.data) for name in names), reading):
            step = min(_BATCH_ROWS, _BATCH_BYTES // (rows.vectors[:1].nbytes or 1) + 1)
            for part in (slice(at, at + step) for at in range(0, len(rows.vectors), step)):
                vectors.append(convert(rows.vectors[part], None))
                ids += map(metadata_value, (rows.ids or [])[part])
                metadata += rows.metadata[part] if rows.metadata else [{}] * len(vectors[-1])
                if len(metadata) >= step:
                    yield Rows(np.concatenate(vectors), ids, metadata if any(metadata) else None)
                    vectors, ids, metadata = [], [], []
    except UnicodeDecodeError as error:
        shown = error.object[max(0, error.start - 30) : error.end + 10]
        raise BadFileError(
            f"the text is not all {error.encoding}, as in {shown!r}; save it as UTF-8"
        ) from None
    if vectors:
        yield Rows(np.concatenate(vectors), ids, metadata if any(metadata) else None)


def _exported_batches(export: Export) -> Iterator["Rows"]:
    from tilemul_workers import Rows

    return (Rows(rows.vectors, rows.ids, rows.metadata) for rows in export.batches() if rows)


def _existing(tm: Client, name: str, **asked: str | None) -> Collection | None:
    try:
        docs = tm.collection(name)
    except NotFoundError:
        return None
    for setting, value in asked.items():
        if (has := getattr(docs._record, setting)) is not None and value not in (None, has):
            flag = setting.replace("_", "-")
            raise ConflictError(f"the collection {name!r} has the {setting} {has}; leave out --{flag}")
    return docs


def _checked(
    batches: Iterator["Rows"], docs: Collection | None, dtype: str | None, *, may_lack_vectors: bool
) -> tuple[list[Id], int, int | None, str | None, bool]:
    """The file's ids if it has any, its rows, a dim and type for it, and whether it has metadata."""
    ids, rows, has_metadata = [], 0, False
    dim, dtype = (docs.dim, docs.dtype.name) if docs else (None, dtype)
    for batch in batches:
        if not (batch.vectors.shape[1] or may_lack_vectors):
            raise InvalidRequestError("the file's vectors hold no numbers")
        dim, own = dim if docs or rows else batch.vectors.shape[1] or None, batch.vectors.dtype.name
        dtype = dtype or (own if own in ("float16", "bfloat16", "int8") else "float32")
        if dim or batch.vectors.size:
            width = checks.check_has_vectors(dim, "name the file's numbers with --metadata-column")
            checks.checked_vectors(batch.vectors, width, dtype, first_row=rows)
        checks.metadata_texts(batch.metadata or (), rows)
        ids += batch.ids or []
        rows, has_metadata = rows + len(batch.vectors), has_metadata or bool(batch.metadata)
    checks.check_distinct(ids := checks.checked_ids(ids))
    return ids, rows, dim, dtype, has_metadata


@click.command(params=file_flags(), epilog=_EXAMPLES)
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("-n", "--name", metavar="NAME", help="The collection. [default: FILE without its extension]")
@click.option("--id-column", metavar="NAME", help="The ids; '' for none. [default: `id`, or row labels]")
@click.option(
    "--vector-column", metavar="NAME", help="The vectors. [default: the only lists, or the numbers]"
)
@click.option(
    "--metadata-column",
    "metadata_columns",
    metavar="NAME",
    multiple=True,
    help="A column to keep as metadata; may be repeated. [default: all the others]",
)
@click.option("--first-id", type=int, metavar="N", help="Without ids, number the rows from here.")
@click.option("--metric", type=METRIC, help="For a new collection. [default: cosine]")
@click.option(
    "--dtype", type=DTYPE, help="For a new collection. [default: float32, or the file's if smaller]"
)
@text_field_flag
@language_flag
@progress_flag
@connected
def load(
    connection: Connection,
    file: Path,
    name: str | None,
    id_column: str | None,
    vector_column: str | None,
    metadata_columns: tuple[str, ...],
    first_id: int | None,
    metric: str | None,
    dtype: str | None,
    text_field: str | None,
    language: str | None,
    progress: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Add or replace the rows in FILE, and create the collection if it is missing.

    FILE is a table, such as Parquet, CSV or JSON Lines, a folder of parts, or any other matrix file. If a row
    is bad, nothing is written. With --text-field, the rows need not have vectors. A file from `export` gives
    a new collection its settings too.
    """
    check_name(name := Path(file.name.removesuffix(".gz")).stem if name is None else name)
    options = parse_file_options(**flags | ({"tensor": vector_column} if vector_column else {}))
    with connection.open() as tm:
        docs = _existing(tm, name, metric=metric, dtype=dtype, text_field=text_field)
        picks_columns = (
            metadata_columns or id_column not in (None, "id") or vector_column not in (None, "vector")
        )
        export = None if picks_columns else open_export(file)
        if export and not docs:
            own = export.settings
            metric, dtype = metric or own.metric, dtype or own.dtype
            if text_field in (None, own.text_field):
                text_field, language = own.text_field, language or own.language
        may_lack_vectors = docs.dim is None if docs else text_field is not None
        reading = _reading(
            options, id_column=id_column, metadata_columns=metadata_columns, may_lack_vectors=may_lack_vectors
        )
        batches = (
            functools.partial(_exported_batches, export)
            if export
            else functools.partial(_batches, file, reading)
        )
        ids, rows, dim, dtype, has_metadata = _checked(
            batches(), docs, dtype, may_lack_vectors=may_lack_vectors
        )
        if dtype is None or not (docs or rows or export):
            raise InvalidRequestError("the file has no rows, so use `tilemul collections create`")
        dim = export.settings.dim if export and not (docs or rows) else dim
        report_notes(dict.fromkeys(reading.notes))
        if ids and first_id is not None:
            raise click.UsageError("the file has ids, so leave out --first-id, or give --id-column ''")
        if rows and not ids and first_id is None and docs and docs._record.rows:
            raise click.UsageError(
                f"the file has no ids, and row numbers could replace rows of {name!r}; give --first-id"
            )
        if rows and not ids and first_id is None and has_metadata and id_column is None:
            report_notes(["there is no column `id`, so the ids are row numbers; --id-column names another"])
        ids = ids or checks.checked_ids(range(first_id or 0, (first_id or 0) + rows))
        if docs is None or text_field or language:
            metric, language = (docs.metric, language or docs.language) if docs else (metric, language)
            docs = tm.create_collection(
                name, dim, metric or "cosine", dtype, exist_ok=True, text_field=text_field, language=language
            )
        with click.progressbar(
            length=rows, label="rows", show_pos=True, file=sys.stderr, hidden=not progress
        ) as bar:
            done = 0
            for vectors, _, metadata, *_ in batches():
                docs.upsert(ids[done : done + len(vectors)], vectors, metadata)
                done += len(vectors)
                bar.update(len(vectors))
        record = docs.info()
    if as_json:
        print_json({"loaded": rows, **record.model_dump()})
    else:
        print_lines(f"loaded {rows:,} rows into {name}, which now has {record.rows:,}")
