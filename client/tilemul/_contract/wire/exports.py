"""A collection as a file, and back: Parquet or JSON Lines, with the columns `id`, `vector` and `metadata`.

Metadata stays one JSON object, so no value changes its type. The collection's settings are under the name
`tilemul`: in Parquet's own metadata, or as the first member of the first line.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pydantic

from tilemul._contract import collections as checks
from tilemul._contract.collections import CollectionSettings
from tilemul._contract.errors import BadFileError, Error, InvalidRequestError
from tilemul._contract.json_text import from_json, to_json
from tilemul._contract.wire.collection_replies import Rows

_MARK = "tilemul"
_START = b'{"%s":' % _MARK.encode()
_READ_BYTES = 8 << 20


class MixedIdsError(Error):
    """Some ids do not fit the type of the first ones, so the export must begin again with `ids_as_json`."""


class JsonLinesWriter:
    def __init__(self, file: BinaryIO, settings: CollectionSettings, *, ids_as_json: bool) -> None:
        self._file, self._has_vectors = file, settings.dim is not None
        self._start = {_MARK: settings.model_dump()}

    def write(self, rows: Rows) -> None:
        # Every float is a float64 exactly. Shorter digits could be rounded twice on their way back.
        vectors = rows.vectors if rows.vectors.dtype == np.int8 else rows.vectors.astype(np.float64)
        for id, vector, metadata in zip(rows.ids, vectors, rows.metadata, strict=True):
            own = {"vector": vector.tolist()} if self._has_vectors else {}
            self._file.write(to_json({**self._start, "id": id, **own, "metadata": metadata}) + b"\n")
            self._start = {}

    def close(self) -> None:
        if self._start:
            self._file.write(to_json(self._start) + b"\n")


class ParquetWriter:
    def __init__(self, file: BinaryIO, settings: CollectionSettings, *, ids_as_json: bool) -> None:
        try:
            import pyarrow.parquet  # noqa: F401
        except ImportError:
            raise InvalidRequestError("Parquet needs pyarrow; install that, or write a .jsonl file") from None
        self._file, self._settings, self._ids_as_json = file, settings, ids_as_json
        self._writer: Any = None

    def write(self, rows: Rows) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        settings, columns = self._settings, {"id": self._ids(rows.ids)}
        if settings.dim:
            values = rows.vectors.astype("float32" if settings.dtype == "bfloat16" else settings.dtype)
            columns["vector"] = pa.FixedSizeListArray.from_arrays(values.ravel(), settings.dim)
        columns["metadata"] = pa.array(list(map(to_json, rows.metadata)), pa.string())
        mark = to_json(settings.model_dump() | {"ids_as_json": self._ids_as_json})
        table = pa.table(columns, metadata={_MARK: mark})
        self._writer = self._writer or pq.ParquetWriter(
            self._file, table.schema, use_dictionary=False, write_page_checksum=True
        )
        self._writer.write_table(table)

    def _ids(self, ids: list[checks.Id]) -> Any:
        import pyarrow as pa

        if self._ids_as_json:
            return pa.array(list(map(to_json, ids)), pa.string())
        kind = pa.int64() if ids and isinstance(ids[0], int) else pa.string()
        try:
            return pa.array(ids, self._writer.schema.field("id").type if self._writer else kind)
        except (pa.ArrowException, OverflowError, UnicodeEncodeError):
            raise MixedIdsError("the ids are of several kinds") from None

    def close(self) -> None:
        if self._writer is None:
            self.write(Rows([], np.empty(0), []))
        self._writer.close()


Writer = type[JsonLinesWriter] | type[ParquetWriter]
_WRITERS: dict[str, Writer] = {
    ".parquet": ParquetWriter,
    ".jsonl": JsonLinesWriter,
    ".ndjson": JsonLinesWriter,
}


def writer_for(path: object) -> Writer:
    suffix = Path(path).suffix.lower() if isinstance(path, str | os.PathLike) else None
    if suffix not in _WRITERS:
        raise InvalidRequestError(
            f"an export is a .parquet or a .jsonl file, and {str(path)[:200]!r} is neither"
        )
    return _WRITERS[suffix]


class Export(NamedTuple):
    """A file that an export wrote."""

    settings: CollectionSettings
    batches: Callable[[], Iterator[Rows]]


def open_export(path: Path) -> Export | None:
    """Returns None for any other file."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(len(_START))
        if start == _START:
            with _explained("line 1"):
                settings = CollectionSettings.model_validate(from_json(start + file.readline())[_MARK])
            return Export(settings, lambda: _json_lines(path, settings))
    if not start.startswith(b"PAR1"):
        return None
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError):
        return None  # the reader of tables says what is wrong
    if (mark := (schema.metadata or {}).get(_MARK.encode())) is None:
        return None
    with _explained("its settings"):
        ids_as_json = (members := from_json(mark)).pop("ids_as_json")
        settings = CollectionSettings.model_validate(members)
    if schema.names != ["id", *["vector"] * bool(settings.dim), "metadata"]:
        return None  # another program has changed its columns, and kept the mark
    return Export(settings, lambda: _parquet(path, settings, ids_as_json=ids_as_json))


@contextlib.contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, OSError) as error:
        fault = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else error
        fault = f"it lacks {fault}" if isinstance(error, KeyError) else fault
        raise BadFileError(f"the export cannot be read at {place}: {str(fault)[:200]}") from None


def _json_lines(path: Path, settings: CollectionSettings) -> Iterator[Rows]:
    numbers, done = itertools.count(1), 0
    with path.open("rb") as file:
        while lines := file.readlines(_READ_BYTES):
            ids, vectors, metadata = [], [], []
            for line, number in zip(lines, numbers, strict=False):
                with _explained(f"line {number:,}"):
                    if line.strip() and (row := from_json(line)).keys() != {_MARK}:
                        ids.append(row["id"])
                        vectors.append(row["vector"] if settings.dim else None)
                        metadata.append(row["metadata"])
            dim, dtype = settings.dim, settings.dtype
            matrix = (
                checks.checked_vectors(vectors, dim, dtype, first_row=done)
                if dim
                else np.empty((len(ids), 0))
            )
            yield Rows(ids, matrix, metadata)
            done += len(ids)


def _parquet(path: Path, settings: CollectionSettings, *, ids_as_json: bool) -> Iterator[Rows]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        for group in range(file.num_row_groups):
            with _explained(f"row group {group}"):
                table = file.read_row_group(group)
                ids, metadata = table["id"].to_pylist(), table["metadata"].to_pylist()
                values = (
                    table["vector"].combine_chunks().flatten().to_numpy() if settings.dim else np.empty(0)
                )
                rows = Rows(
                    [from_json(id.encode()) for id in ids] if ids_as_json else ids,
                    values.reshape(len(ids), settings.dim or 0),
                    [from_json(text.encode()) for text in metadata],
                )
            yield rows
