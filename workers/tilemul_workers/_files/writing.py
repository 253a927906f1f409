"""Writes the format that a path's extension names. What it cannot hold is widened exactly, or refused."""

import contextlib
import gzip
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import scipy.io
import scipy.sparse

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, is_float
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.files import replacing
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import blocks
from tilemul._contract.sparse import to_scipy
from tilemul._contract.wire import npy, tensors
from tilemul._contract.wire.json_writer import json_pieces
from tilemul_workers._files.conversion import convert

_WRITTEN_CELLS = 1 << 16

_Matrices: TypeAlias = Mapping[str, AnyMatrix]


class _Format(NamedTuple):
    """How to write a format, and what it can hold. With "several", `write` takes the matrices by name."""

    write: Callable[[IO[bytes], Any], object]
    abilities: str


def _write_npz(file: IO[bytes], matrices: Mapping[str, Any]) -> None:
    if isinstance(first := next(iter(matrices.values())), Csr):
        scipy.sparse.save_npz(file, to_scipy(first), compressed=False)
    else:
        np.savez(file, **matrices)


def _write_market(file: IO[bytes], matrix: Any) -> None:
    wide: Any = convert(matrix, "f8" if is_float(matrix.dtype) else "u8" if matrix.dtype == "u8" else "i8")
    wide = to_scipy(wide) if isinstance(wide, Csr) else wide.reshape(-1, 1) if wide.ndim < 2 else wide
    scipy.io.mmwrite(file, wide, symmetry="general")


def _write_table(file: IO[bytes], array: Array, delimiter: str) -> None:
    """Writes one line a row, with digits enough to read each value back exactly as float64 or an integer."""
    rows = array.reshape(-1, 1) if array.ndim < 2 else array
    for block in blocks(rows.shape[:1], max(1, _WRITTEN_CELLS // rows.shape[1])):
        part = rows[block].astype(np.uint8) if rows.dtype.kind == "b" else rows[block]
        file.write("".join(delimiter.join(map(repr, row)) + "\n" for row in part.tolist()).encode())


_ANYTHING = "several sparse stacks empty"
_FORMATS = {
    ".npy": _Format(lambda file, array: file.writelines(npy.encode(array)), "stacks empty"),
    ".npz": _Format(_write_npz, _ANYTHING),
    ".safetensors": _Format(lambda file, arrays: file.writelines(tensors.encode(arrays)), _ANYTHING),
    ".json": _Format(lambda file, arrays: file.writelines(chain(json_pieces(arrays), [b"\n"])), _ANYTHING),
    ".mtx": _Format(_write_market, "sparse empty"),
    ".csv": _Format(lambda file, array: _write_table(file, array, ","), ""),
    ".tsv": _Format(lambda file, array: _write_table(file, array, "\t"), ""),
}


def check_extension(path: Path, *, several: bool = False, sparse: bool = False) -> None:
    """Refuse, before anything is computed, a path that names no format, or one unfit for `several` arrays."""
    _require(path, "sparse", sparse, "a sparse matrix")
    _require(path, "several", several, "several arrays, such as values and indices")


def write_matrix(path: Path, data: AnyMatrix | _Matrices) -> list[str]:
    """Writes a matrix, or arrays by name. The file appears whole or not at all. Returns its notes."""
    matrices = dict(data) if isinstance(data, Mapping) else {"result": data}
    extension, notes = _extension(path), []
    for name, matrix in matrices.items():
        check_extension(path, several=len(matrices) > 1, sparse=isinstance(matrix, Csr))
        if isinstance(matrix, Quantized) and extension != ".safetensors":
            matrices[name] = matrix.dequantize()
            notes.append(f"{extension} has no quantized weights, so the same values were written as float32")
        _require(path, "stacks", matrix.ndim > 2, f"{matrix.ndim} dimensions")
        _require(path, "empty", 0 in matrix.shape, f"the empty shape {matrix.shape}")
        if extension in (".npy", ".npz") and not npy.holds(matrix.dtype):
            matrices[name] = convert(matrix, np.float32)
            notes.append(f"{extension} has no bfloat16, so the same values were written as float32")
    chosen = _FORMATS[extension]
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(replacing(path))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        chosen.write(file, matrices if "several" in chosen.abilities else next(iter(matrices.values())))
    return notes


def _extension(path: Path) -> str:
    name = path.name.lower()
    extension = Path(name.removesuffix(".gz")).suffix
    if extension not in _FORMATS or name.endswith(".npz.gz"):
        endings = ", ".join(_FORMATS)
        raise InvalidRequestError(f"cannot tell what format to write as {path.name!r}; end it in {endings}")
    return extension


def _require(path: Path, ability: str, is_needed: bool, what: str) -> None:
    able = [other for other, candidate in _FORMATS.items() if ability in candidate.abilities]
    if (extension := _extension(path)) not in able and is_needed:
        raise InvalidRequestError(f"a {extension} file cannot hold {what}; write {' or '.join(able)}")
