"""Recognises a file by its content, and hands it to its reader."""

import gzip
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from tilemul._contract.checkpoints import gguf_file, layers
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.file_options import BY_CONTENT, FileOptions
from tilemul._contract.raw import Buffer
from tilemul._contract.wire import npy, tensors
from tilemul_workers._files import arrow_files, json_file, matrix_market, npz, table, vector_files
from tilemul_workers._files.columns import Rows, checked
from tilemul_workers._files.conversion import joined
from tilemul_workers._files.dialect import typed_label
from tilemul_workers._files.reading import Reading, chunks
from tilemul_workers._files.records import from_arrays
from tilemul_workers._files.text import Text
from tilemul_workers._operands.operand import Operand

_Found = Operand | Iterator[Rows]  # a matrix, or a table
_Reader = Callable[[Buffer, Reading], _Found]

_HEAD_BYTES = 1 << 16
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_PARTITION = re.compile(r"([^/=]+)=(?!__HIVE_DEFAULT_PARTITION__)([^/]*)/")  # a folder such as year=2024
_READABLE = ".npy, .npz, safetensors, GGUF, Parquet, Arrow, .fvecs, .bvecs, .fbin, Matrix Market, CSV or JSON"
_FOREIGN = {
    rb"\x80[\x02-\x05][^\0]|\([dl]p\d+\n|cnumpy\.": "a Python pickle, which is refused as it can run code",
    rb"\x89HDF": "HDF5",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with something other than gzip",
    rb".{257}ustar": "a tar archive",
    rb"\s*<(?i:!doctype|html|\?xml)": "a web page or XML, perhaps from a download that failed",
    rb"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
    rb"--[^\r\n]*\r\n(?i:content-disposition)": "a multipart form (with curl, use --data-binary @FILE)",
}


def read_matrix(buffer: Buffer, options: FileOptions = BY_CONTENT, **limits: Any) -> Operand:
    """The matrix in a file: a view of the buffer where it can be. The keywords are those of a `Reading`."""
    found = _read(buffer, reading := Reading(options, **limits))
    if not isinstance(found, Operand):
        first = next(batches := checked(found, reading))
        dtype, (count, width) = first.vectors.dtype if first.typed else np.dtype(float), first.vectors.shape
        values = joined((rows.vectors for rows in itertools.chain([first], batches)), dtype, reading.scratch)
        found = Operand(values.reshape(-1 if width else count, width), typed=first.typed)
    reading.admit(found.data.nbytes, "the matrix")
    return replace(found, notes=[*dict.fromkeys(reading.notes), *found.notes])


def read_file_rows(parts: npz.Parts, reading: Reading) -> Iterator[Rows]:
    """The rows in some files, one after another. A file that is no table gives all of its matrix at once."""
    return checked((rows for path, buffer in parts for rows in _read_part(path, buffer, reading)), reading)


def _read_part(path: str, buffer: Buffer, reading: Reading) -> Iterator[Rows]:
    keys = {unquote(name): typed_label(unquote(value)) for name, value in _PARTITION.findall(path)}
    try:
        if isinstance(found := _read(buffer, reading), Operand):
            if reading.named or not isinstance(found.data, np.ndarray) or found.data.ndim not in (1, 2):
                raise InvalidRequestError("the file must be a table, or a dense matrix with no column named")
            found = iter([Rows(np.atleast_2d(found.data), typed=found.typed)])
        for rows in found:
            if keys and reading.for_collection and not reading.metadata_columns:
                rows = rows._replace(metadata=[keys | x for x in rows.metadata or [{}] * len(rows.vectors)])
            yield rows
    except InvalidRequestError as error:
        raise type(error)(f"in {path[:200]!r}, {error}") if path else error from None


def _read(buffer: Buffer, reading: Reading) -> _Found:
    if reading.wrappers > 2:
        raise BadFileError("the file lies in archives within archives; unpack it")
    return _reader(buffer)(buffer, replace(reading, wrappers=reading.wrappers + 1))


def _reader(buffer: Buffer) -> _Reader:
    for recognises, read in _BINARY_FORMATS:
        if recognises(buffer):
            return read
    if not (head := bytes(buffer[:_HEAD_BYTES])):
        raise BadFileError("the file is empty")
    for pattern, kind in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise BadFileError(f"the file is {kind}; send the matrix as {_READABLE}")
    if matrix_market.BANNER.search(text := "".join(Text(head, Reading(BY_CONTENT)).pieces())):
        return matrix_market.read
    if control := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, control.start()) + 1
        sizes = ". The sizes in .fvecs, .bvecs and .fbin must add up exactly" * vector_files.may_begin(head)
        raise BadFileError(
            f"the file is binary data of an unknown kind, or text with the control character {control[0]!r} "
            f"on line {line}; send {_READABLE}{sizes}"
        )
    return json_file.read if json_file.recognises(text) else table.read


def _read_npy(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    return Operand(npy.decode(buffer, reading.scratch.empty))


def _read_tensors(buffer: Buffer, reading: Reading) -> _Found:
    file = tensors.decode(buffer, reading.max_bytes)
    if rows := from_arrays(file.names, lambda name: file.matrix(name, reading.scratch.empty), reading):
        return rows
    name, is_layer = layers.pick(file, reading.options)
    if is_layer:
        return Operand(layers.read(file, name, reading.options))
    return Operand(file.matrix(name, reading.scratch.empty))


def _read_gguf(buffer: Buffer, reading: Reading) -> Operand:
    matrix, notes = gguf_file.read(buffer, reading.options, reading.scratch.empty)
    return Operand(matrix, notes=notes)


def _read_gzip(buffer: Buffer, reading: Reading) -> _Found:
    pieces = chunks(lambda: gzip.GzipFile(fileobj=pa.BufferReader(buffer)), "the gzip data")
    # This also refuses what could not be read, before it is inflated.
    if not vector_files.may_begin(head := next(pieces, b"")) and _reader(head) is _read_gzip:
        raise BadFileError("the file is gzipped twice, so its content is of an unknown kind; unpack it once")
    return _read(reading.collect(itertools.chain([head], pieces), "the inflated file"), reading)


def _starts_with(pattern: bytes) -> Callable[[Buffer], bool]:
    return lambda buffer: re.match(pattern, buffer[:16], re.DOTALL) is not None


# The first that recognises a file reads it. A vector file's counts may spell any of the short magic numbers.
_BINARY_FORMATS: tuple[tuple[Callable[[Buffer], bool], _Reader], ...] = (
    (_starts_with(npy.MAGIC), _read_npy),
    (tensors.recognises, _read_tensors),
    (vector_files.recognises, vector_files.read),
    (gguf_file.recognises, _read_gguf),
    (
        _starts_with(b"PK\x03\x04|PK\x05\x06"),
        lambda buffer, reading: npz.read(buffer, reading, read_file_rows),
    ),
    (_starts_with(b"PAR1\x15"), arrow_files.read_parquet),
    (_starts_with(b"ARROW1\0\0|\xff{4}.{6}\0\0"), arrow_files.read_ipc),
    (_starts_with(b"\x1f\x8b"), _read_gzip),
)
