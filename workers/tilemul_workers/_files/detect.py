"""Recognises a file by its content, and hands it to its reader."""

import gzip
import itertools
import re
import sys
import zlib
from collections.abc import Callable

from tilemul._contract.checkpoints import gguf_file, layers
from tilemul._contract.errors import BadFileError
from tilemul._contract.file_options import BY_CONTENT, FileOptions
from tilemul._contract.json_arrays import MAX_NESTING
from tilemul._contract.raw import CHUNK_BYTES, Buffer
from tilemul._contract.wire import npy, tensors
from tilemul_workers._files import json_file, matrix_market, npz, table, vector_files
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.scratch import MEMORY, Scratch
from tilemul_workers._files.stream import open_buffer
from tilemul_workers._files.text import HEAD_BYTES, Text
from tilemul_workers._operands.operand import Operand

_Reader = Callable[[Buffer, Reading], Operand]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_READABLE = ".npy, .npz, safetensors, GGUF, Parquet, .fvecs, .bvecs, .fbin, Matrix Market, CSV, TSV or JSON"
_FOREIGN = {
    rb"\x80[\x02-\x05][^\0]|\([dl]p\d+\n|cnumpy\.": "a Python pickle, which is refused as it can run code",
    rb"\x89HDF": "HDF5",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"ARROW1\0": "an Arrow file",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with something other than gzip",
    rb".{257}ustar": "a tar archive",
    rb"\s*<(?i:!doctype|html|\?xml)": "a web page or XML, perhaps from a download that failed",
    rb"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
    rb"--[^\r\n]*\r\n(?i:content-disposition)": "a multipart form (with curl, use --data-binary @FILE)",
}


def read_matrix(
    buffer: Buffer,
    options: FileOptions = BY_CONTENT,
    *,
    scratch: Scratch = MEMORY,
    max_bytes: int = sys.maxsize,
    max_json_bytes: int = sys.maxsize,
    max_nesting: int = MAX_NESTING,
    check_wanted: Callable[[], None] = lambda: None,
) -> Operand:
    """The matrix in a file: a view of the buffer where it can be. Copies go to `scratch`.

    A long reading calls `check_wanted` often, and ends with whatever that raises.
    """
    reading = Reading(options, max_bytes, max_json_bytes, max_nesting, scratch, check_wanted)
    operand = _reader(buffer)(buffer, reading)
    reading.admit(operand.data.nbytes, "the matrix")
    return operand


def _reader(buffer: Buffer) -> _Reader:
    for recognises, read in _BINARY_FORMATS:
        if recognises(buffer):
            return read
    head = bytes(buffer[:HEAD_BYTES])
    if not head:
        raise BadFileError("the file is empty")
    for pattern, kind in _FOREIGN.items():
        if re.match(pattern, head, re.DOTALL):
            raise BadFileError(f"the file is {kind}; send the matrix as {_READABLE}")
    text = Text(head)
    if matrix_market.recognises(text):
        return matrix_market.read
    if control := _CONTROL_CHARACTER.search(text.head):
        line = text.head.count("\n", 0, control.start()) + 1
        raise BadFileError(
            f"the file is binary data of an unknown kind, or text with the control character {control[0]!r} "
            f"on line {line}; send {_READABLE}"
            + (
                ". The sizes in .fvecs, .bvecs and .fbin must add up exactly"
                if vector_files.may_begin(head)
                else ""
            )
        )
    return json_file.read if json_file.recognises(text) else table.read


def _read_npy(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    return Operand(npy.decode(buffer, reading.scratch.empty))


def _read_tensors(buffer: Buffer, reading: Reading) -> Operand:
    file = tensors.decode(buffer, reading.max_bytes)
    name, is_layer = layers.pick(file, reading.options)
    matrix, notes = layers.read(file, name) if is_layer else (file.matrix(name, reading.scratch.empty), [])
    return Operand(matrix, notes=notes)


def _read_gguf(buffer: Buffer, reading: Reading) -> Operand:
    matrix, notes = gguf_file.read(buffer, reading.options, reading.scratch.empty)
    return Operand(matrix, notes=notes)


def _read_parquet(buffer: Buffer, reading: Reading) -> Operand:
    from tilemul_workers._files import parquet

    return parquet.read(buffer, reading)


def _read_gzip(buffer: Buffer, reading: Reading) -> Operand:
    try:
        with gzip.open(open_buffer(buffer)) as file:
            head = file.read(HEAD_BYTES)
            if not vector_files.may_begin(head):
                _reader(head)  # refuses what could not be read, before it is inflated
            rest = iter(lambda: file.read(CHUNK_BYTES), b"")
            inflated = reading.collect(itertools.chain([head], rest), "the inflated file")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFileError(f"the gzip data is truncated or damaged: {error}") from None
    if (read := _reader(inflated)) is _read_gzip:
        raise BadFileError("the file is gzipped twice, so its content is of an unknown kind; unpack it once")
    return read(inflated, reading)


def _starts_with(*magics: bytes) -> Callable[[Buffer], bool]:
    return lambda buffer: bytes(buffer[:8]).startswith(magics)


# The first that recognises a file reads it. A vector file's counts may spell any of the short magic numbers.
_BINARY_FORMATS: tuple[tuple[Callable[[Buffer], bool], _Reader], ...] = (
    (_starts_with(npy.MAGIC), _read_npy),
    (tensors.recognises, _read_tensors),
    (vector_files.recognises, vector_files.read),
    (gguf_file.recognises, _read_gguf),
    (_starts_with(*npz.MAGICS), npz.read),
    (_starts_with(b"PAR1\x15"), _read_parquet),
    (_starts_with(b"\x1f\x8b"), _read_gzip),
)
