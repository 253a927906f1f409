"""Writes the format that a path's extension names. What it cannot hold is widened exactly, or refused."""

import contextlib
import gzip
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.files import replacing
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import blocks
from tilemul._contract.wire import npy, tensors
from tilemul._contract.wire.json_writer import json_pieces
from tilemul_workers._files import matrix_market, npz
from tilemul_workers._files.conversion import convert

_WRITTEN_CELLS = 1 << 16

_Matrices: TypeAlias = Mapping[str, AnyMatrix]


@dataclass(frozen=True)
class _Format:
    """How to write a format, and what it can hold. With `several`, `write` takes the matrices by name."""

    write: Callable[[IO[bytes], Any], object]
    several: bool = False
    sparse: bool = False
    stacks: bool = False
    empty: bool = True
    bfloat16: bool = True


def _write_json(file: IO[bytes], matrices: _Matrices) -> None:
    file.writelines(json_pieces(matrices))
    file.write(b"\n")


def _write_table(file: IO[bytes], array: Array, delimiter: str) -> None:
    """Writes one line a row, with digits enough to read each value back exactly as float64 or an integer."""
    rows = array.reshape(-1, 1) if array.ndim < 2 else array
    for block in blocks(rows.shape[:1], max(1, _WRITTEN_CELLS // rows.shape[1])):
        part = rows[block].astype(np.uint8) if rows.dtype.kind == "b" else rows[block]
        file.write("".join(delimiter.join(map(repr, row)) + "\n" for row in part.tolist()).encode())


_FORMATS = {
    ".npy": _Format(lambda file, array: file.writelines(npy.encode(array)), stacks=True, bfloat16=False),
    ".npz": _Format(npz.write, several=True, sparse=True, stacks=True, bfloat16=False),
    ".safetensors": _Format(
        lambda file, matrices: file.writelines(tensors.encode(matrices)),
        several=True,
        sparse=True,
        stacks=True,
    ),
    ".json": _Format(_write_json, several=True, sparse=True, stacks=True),
    ".mtx": _Format(matrix_market.write, sparse=True),
    ".csv": _Format(lambda file, array: _write_table(file, array, ","), empty=False),
    ".tsv": _Format(lambda file, array: _write_table(file, array, "\t"), empty=False),
}


def check_extension(path: Path, *, several: bool = False, sparse: bool = False) -> None:
    """Refuse, before anything is computed, a path that names no format, or one unfit for `several` arrays."""
    extension = _extension(path)
    if sparse:
        _require(extension, "sparse", "a sparse matrix")
    if several:
        _require(extension, "several", "several arrays, such as values and indices")


def write_matrix(path: Path, data: AnyMatrix | _Matrices) -> list[str]:
    """Writes a matrix, or arrays by name. The file appears whole or not at all. Returns its notes."""
    matrices = dict(data) if isinstance(data, Mapping) else {"result": data}
    check_extension(path, several=len(matrices) > 1)
    extension, notes = _extension(path), []
    for name, matrix in matrices.items():
        if isinstance(matrix, Csr):
            _require(extension, "sparse", "a sparse matrix")
        if isinstance(matrix, Quantized) and extension != ".safetensors":
            matrices[name] = matrix.dequantize()
            notes.append(f"{extension} has no quantized weights, so the same values were written as float32")
        if matrix.ndim > 2:
            _require(extension, "stacks", f"{matrix.ndim} dimensions")
        if 0 in matrix.shape:
            _require(extension, "empty", f"the empty shape {matrix.shape}")
        if not _FORMATS[extension].bfloat16 and not npy.holds(matrix.dtype):
            matrices[name] = convert(matrix, np.float32)
            notes.append(f"{extension} has no bfloat16, so the same values were written as float32")
    chosen = _FORMATS[extension]
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(replacing(path))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        chosen.write(file, matrices if chosen.several else next(iter(matrices.values())))
    return notes


def _extension(path: Path) -> str:
    name = path.name.lower()
    extension = Path(name.removesuffix(".gz")).suffix
    if extension not in _FORMATS or name.endswith(".npz.gz"):
        raise InvalidRequestError(
            f"cannot tell what format to write from the name {path.name!r}; end it in {', '.join(_FORMATS)}"
        )
    return extension


def _require(extension: str, ability: str, what: str) -> None:
    if not getattr(_FORMATS[extension], ability):
        able = [other for other, candidate in _FORMATS.items() if getattr(candidate, ability)]
        raise InvalidRequestError(f"a {extension} file cannot hold {what}; write {' or '.join(able)}")
