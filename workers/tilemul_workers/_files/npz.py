"""Zip archives: NumPy's arrays by name, what `scipy.sparse.save_npz` writes, or the parts of a table."""

import itertools
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from tilemul._contract import sparse as _sparse
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError
from tilemul._contract.files import parts_among
from tilemul._contract.raw import Buffer
from tilemul._contract.wire import npy
from tilemul_workers._files.columns import Rows
from tilemul_workers._files.reading import Reading, blaming, chunks
from tilemul_workers._files.records import from_arrays
from tilemul_workers._operands.operand import Operand

_SPARSE_FORMS: dict[str, tuple[Callable[..., Csr], tuple[str, ...]]] = {
    "csr": (_sparse.csr_from_parts, ("indices", "indptr")),
    "csc": (_sparse.csr_from_columns, ("indices", "indptr")),
    "bsr": (_sparse.csr_from_blocks, ("indices", "indptr")),
    "coo": (_sparse.csr_from_entries, ("row", "col")),
    "dia": (_sparse.csr_from_diagonals, ("offsets",)),
}
_FOREIGN_MEMBERS = {
    ".pkl": "a PyTorch file, whose pickles are refused because they can run code; save it as safetensors",
    "[Content_Types].xml": "an Excel workbook or another Office file; save the sheet as CSV",
    "mimetype": "an OpenDocument file; save the sheet as CSV",
}
# The header of a vector that can hold ids or metadata, but no matrix.
_TEXT_OR_TIMES = re.compile(rb"(?s).{20}'([<>|][US][1-9]\d{0,5}|<[Mm]8\[[mun]?[Ds]])'[^(]*\(\d+,\).*?\n")
_ENCRYPTED = 0x41  # zip's flag bits

Parts = Iterable[tuple[str, Buffer]]  # the files that make one table, each with its path


def read(
    buffer: Buffer, reading: Reading, rows_of: Callable[..., Iterator[Rows]]
) -> Operand | Iterator[Rows]:
    with blaming("the zip archive"):
        archive = zipfile.ZipFile(pa.BufferReader(buffer))
    members = archive.namelist()
    names = [name.removesuffix(".npy") for name in members if name.endswith(".npy")]
    if len(set(members)) < len(members):
        raise BadFileError("the archive holds two files of the same name")
    if members and not names:
        for ending, kind in _FOREIGN_MEMBERS.items():
            if any(name.endswith(ending) for name in members):
                raise BadFileError(f"the file is {kind}")
        paths = parts_among(members, "the zip archive has no .npy arrays, and")
        parts = ((path, reading.collect(_pieces(archive, path, reading), "a part")) for path in paths)
        return rows_of(parts, reading)
    if reading.options.tensor is None and {"format", "shape", "data"} <= set(names):
        return Operand(_sparse_matrix(archive, names, reading))
    rows = from_arrays(names, lambda name: _array(archive, name, reading, may_be_text=True), reading)
    return rows or Operand(_array(archive, reading.options.pick(names), reading))


def _sparse_matrix(archive: zipfile.ZipFile, names: list[str], reading: Reading) -> Csr:
    head = next(_pieces(archive, "format.npy", reading), b"")
    form = head.rpartition(b"\n")[2].replace(b"\0", b"").decode("latin-1")  # bytes, or UTF-32 in old files
    if form not in _SPARSE_FORMS:
        raise BadFileError(f"the sparse format is {form[:20]!r}; expected one of {', '.join(_SPARSE_FORMS)}")
    build, parts = _SPARSE_FORMS[form]
    joined = form == "coo" and "coords" in names
    parts = ("data", *(("coords",) if joined else parts), "shape")
    if missing := [part for part in parts if part not in names]:
        raise BadFileError(f"the sparse .npz archive lacks its {missing[0]!r} array")
    nbytes = sum(archive.getinfo(f"{part}.npy").file_size for part in parts)
    reading.admit(nbytes, "the inflated sparse matrix")
    data, *structure, shape = (_array(archive, part, reading) for part in parts)
    reading.admit_sparse(data.size)
    if form == "csr":  # its indices may grow as they take their canonical types
        reading.admit(data.nbytes + 4 * structure[0].size + 8 * structure[1].size, "the sparse matrix")
    if joined:
        if structure[0].shape[:1] != (2,):
            raise BadFileError("a sparse matrix needs two dimensions, so 'coords' needs two rows")
        structure = list(structure[0])
    return build(data, *structure, shape, "matrix")


def _array(archive: zipfile.ZipFile, name: str, reading: Reading, *, may_be_text: bool = False) -> Array:
    head = next(pieces := _pieces(archive, f"{name}.npy", reading), b"")
    if may_be_text and (labels := _TEXT_OR_TIMES.match(head)):
        content = reading.collect(itertools.chain([head[labels.end() :]], pieces), "the inflated array")
        with blaming(f"the array {name[:60]!r}"):
            return np.frombuffer(content, labels[1].decode())
    npy.inspect(head, archive.getinfo(f"{name}.npy").file_size)
    return npy.decode(reading.collect(itertools.chain([head], pieces), "the array"), reading.scratch.empty)


def _pieces(archive: zipfile.ZipFile, name: str, reading: Reading) -> Iterator[bytes]:
    # zipfile stops at the size that the archive states, except with its other methods of compression.
    reading.admit((info := archive.getinfo(name)).file_size, f"{name[:60]!r}, inflated,")
    if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadFileError(f"{name[:60]!r} is encrypted, or compressed in a way that NumPy never uses")
    return chunks(lambda: archive.open(info), "the zip archive")
