"""NumPy's .npz archives: arrays by name, or the parts that `scipy.sparse.save_npz` writes."""

import itertools
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import IO

import numpy as np

from tilemul._contract import sparse as _sparse
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError
from tilemul._contract.raw import CHUNK_BYTES, Buffer
from tilemul._contract.wire import npy
from tilemul_workers._files.reading import Reading
from tilemul_workers._files.stream import open_buffer
from tilemul_workers._operands.operand import Operand

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")  # an archive with members, and one without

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
_HEAD_BYTES = 1 << 16
_ENCRYPTED = 0x41  # zip's flag bits


def read(buffer: Buffer, reading: Reading) -> Operand:
    try:
        with zipfile.ZipFile(open_buffer(buffer)) as archive:
            return Operand(_matrix(archive, reading))
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        NotImplementedError,
        OverflowError,
        UnicodeError,
    ) as error:
        raise BadFileError(f"the .npz archive is truncated or damaged: {str(error)[:200]!r}") from None


def write(file: IO[bytes], matrices: Mapping[str, Array | Csr]) -> None:
    """Writes one sparse matrix as SciPy would save it, or arrays by name."""
    arrays: dict[str, Array] = {}
    for name, matrix in matrices.items():
        if isinstance(matrix, Csr):
            arrays |= {
                "format": np.array(b"csr"),
                "_is_array": np.array(True),
                "shape": np.array(matrix.shape),
            }
            arrays |= {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr}
        else:
            arrays[name] = matrix
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                for piece in npy.encode(array):
                    member.write(piece)


def _matrix(archive: zipfile.ZipFile, reading: Reading) -> Array | Csr:
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if archive.namelist() and not names:
        for ending, kind in _FOREIGN_MEMBERS.items():
            if any(name.endswith(ending) for name in archive.namelist()):
                raise BadFileError(f"the file is {kind}")
        raise BadFileError("the file is a zip archive without .npy arrays; unpack it, and send the matrix")
    if len(set(names)) < len(names):
        raise BadFileError("the .npz archive holds two arrays of the same name")
    if reading.tensor is None and {"format", "shape", "data"} <= set(names):
        return _sparse_matrix(archive, names, reading)
    return _array(archive, reading.pick(names), reading)


def _sparse_matrix(archive: zipfile.ZipFile, names: list[str], reading: Reading) -> Csr:
    with _open(archive, "format") as member:
        # Three letters after the header: bytes, or UTF-32 from older releases.
        form = member.read(_HEAD_BYTES).rpartition(b"\n")[2].replace(b"\0", b"").decode("latin-1")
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


def _array(archive: zipfile.ZipFile, name: str, reading: Reading) -> Array:
    # zipfile stops at the size that the archive states, so that size is safe to judge by.
    nbytes, what = archive.getinfo(f"{name}.npy").file_size, f"the inflated array {name[:60]!r}"
    reading.admit(nbytes, what)
    with _open(archive, name) as member:
        head = member.read(_HEAD_BYTES)
        npy.inspect(head, nbytes)
        rest = iter(lambda: member.read(CHUNK_BYTES), b"")
        return npy.decode(reading.collect(itertools.chain([head], rest), what), reading.scratch.empty)


def _open(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    info = archive.getinfo(f"{name}.npy")
    # For its other methods zipfile inflates without a bound.
    if info.flag_bits & _ENCRYPTED or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadFileError(f"array {name[:60]!r} is encrypted, or compressed in a way that NumPy never uses")
    if not 0 <= info.header_offset < archive.start_dir:
        raise zipfile.BadZipFile("a member lies outside the file")
    return archive.open(info)
