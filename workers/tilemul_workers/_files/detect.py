"""Recognises a file by its content, and hands it to its reader."""

import gzip
import itertools
import re
import sys
import zlib
from collections.abc import Callable

from tilemul._contract.errors import BadFileError
from tilemul._contract.file_options import BY_CONTENT, FileOptions
from tilemul._contract.wire import npy, tensors
from tilemul._contract.wire.json_arrays import MAX_NESTING
from tilemul._contract.wire.raw import CHUNK_BYTES, Buffer
from tilemul_workers._files import json_file, matrix_market, npz, table
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.scratch import MEMORY, Scratch
from tilemul_workers._files.stream import open_buffer
from tilemul_workers._files.text import HEAD_BYTES, Text
from tilemul_workers._product.request import Operand

_Reader = Callable[[Buffer, Reading], Operand]

_GZIP_MAGIC = b"\x1f\x8b"
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_READABLE = ".npy, .npz, safetensors, Matrix Market, CSV, TSV or JSON"
_FOREIGN = {
    rb"\x80[\x02-\x05]|\([dl]p\d+\n|cnumpy\.": "a Python pickle, which is refused because it can run code",
    rb"\x89HDF": "HDF5",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"PAR1\x15": "Parquet",
    rb"ARROW1\0": "an Arrow file",
    rb"GGUF.\0": "a GGUF model",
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
    read = _read_gzip if bytes(buffer[:2]) == _GZIP_MAGIC else _reader(buffer)
    operand = read(buffer, reading)
    reading.admit(operand.data.nbytes, "the matrix")
    return operand


def _reader(buffer: Buffer) -> _Reader:
    """The reader for a file that starts like this."""
    if bytes(buffer[:6]) == npy.MAGIC:
        return _read_npy
    if tensors.recognises(buffer):
        return _read_tensors
    if bytes(buffer[:4]) in npz.MAGICS:
        return npz.read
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
        )
    return json_file.read if json_file.recognises(text) else table.read


def _read_npy(buffer: Buffer, reading: Reading) -> Operand:
    reading.expect_no_name()
    return Operand(npy.decode(buffer, reading.scratch.empty))


def _read_tensors(buffer: Buffer, reading: Reading) -> Operand:
    file = tensors.decode(buffer)
    return Operand(file.matrix(reading.pick(file.names), reading.scratch.empty))


def _read_gzip(buffer: Buffer, reading: Reading) -> Operand:
    try:
        with gzip.open(open_buffer(buffer)) as file:
            head = file.read(HEAD_BYTES)
            read = _reader(head)
            rest = iter(lambda: file.read(CHUNK_BYTES), b"")
            inflated = reading.collect(itertools.chain([head], rest), "the inflated file")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFileError(f"the gzip data is truncated or damaged: {error}") from None
    return read(inflated, reading)
