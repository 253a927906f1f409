"""What a call's arguments mean, the same for a server and for the embedded library."""

import importlib.util
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray  # `np.ndarray` is slow to look up, for a small product

from tilemul._contract.checkpoints import gguf_file, layers
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import InvalidRequestError, NotFoundError
from tilemul._contract.file_options import (
    BY_CONTENT,
    FILE_OPTIONS,
    FileOptions,
    expect_no_file_options,
    split_file_options,
)
from tilemul._contract.files import FileBytes, map_file
from tilemul._contract.locations import is_location
from tilemul._contract.options import parse_options
from tilemul._contract.records import MatrixRecord
from tilemul._contract.sliced import is_sliceable
from tilemul._contract.wire import tensors
from tilemul._contract.wire.messages import WireOperand
from tilemul._sdk.alignment import check_order, labels_of
from tilemul._sdk.foreign import adapted, as_one_row, is_sparse_vector
from tilemul._sdk.operands import FilePath, OperandLike, Stored, resolve, resolve_pair

_OWN_TYPES = frozenset({bool, int, float, str, tuple, type(None), ndarray})  # which need no adapting


def to_multiply(
    a: OperandLike, b: OperandLike, given: Mapping[str, Any]
) -> tuple[WireOperand, WireOperand, dict[str, Any], FileOptions]:
    """A product's operands and options, yet to be checked. A handle's `.T` goes into the options."""
    file_options, options = BY_CONTENT, {**given}
    may_have_labels = type(a) is not ndarray and type(b) is not ndarray
    for name, value in given.items():
        if type(value) not in _OWN_TYPES:
            options[name], may_have_labels = _value(value, name), True
    if may_have_labels and "pandas" in sys.modules:
        check_order(labels_of({"a": a, "b": b, **given}), given)
    if options and not options.keys().isdisjoint(FILE_OPTIONS):
        file_options, options = split_file_options(options)
    if type(a) is not ndarray and not isinstance(a, Stored) and stays_sparse(a, options):
        a, options["as_vector"] = as_one_row(a, "a"), "a"
    elif type(b) is not ndarray and not isinstance(b, Stored) and stays_sparse(b, options):
        b, options["as_vector"] = as_one_row(b, "b"), "b"
    (first, transpose_a), (second, transpose_b) = resolve_pair(
        a, b, given.get("a_dtype"), given.get("b_dtype")
    )
    if transpose_a:
        _flip(options, "transpose_a")
    if transpose_b:
        _flip(options, "transpose_b")
    return first, second, options, file_options


def stays_sparse(operand: OperandLike, options: Mapping[str, Any]) -> bool:
    """True for a sparse vector, unless an option needs dense operands."""
    return (
        is_sparse_vector(operand)
        and options.get("metric") != "euclidean"
        and all(options.get(name) is None for name in ("a_zero_point", "b_zero_point", "as_vector"))
    )


def _flip(options: dict[str, Any], name: str) -> None:
    options[name] = name not in options or not getattr(parse_options({name: options[name]}), name)


def _value(value: Any, name: str) -> Any:
    if not isinstance(value, Stored):
        return adapted(value, name)
    if value._transposed and name == "exclude":
        raise InvalidRequestError("option 'exclude' takes a stored matrix as it is; store the transpose")
    return value._record.id


def top_k_options(k: int, largest: bool | None, options: Mapping[str, Any]) -> dict[str, Any]:
    if k is None or "top_k" in options:
        raise InvalidRequestError("topk() takes the number of values as k, its third argument")
    return {**options, "top_k": k, "largest": largest}


def is_source(value: Any) -> bool:
    """True for a matrix that the library reads by slices, as it does one of Zarr, HDF5 or Dask."""
    return (
        not isinstance(value, Stored | str)
        and is_sliceable(value)
        and len(value.shape) == 2
        and all(type(size) is int for size in value.shape)
        and value.dtype.name in DTYPES
    )


def with_location(options: Mapping[str, Any], out: Any) -> tuple[Mapping[str, Any], Any]:
    """The options and `out`. A location becomes an option, since whoever computes writes to it."""
    return ({**options, "out": out}, None) if is_location(out) else (options, out)


def expect_one_destination(store_as: str | None, out: object) -> None:
    if store_as is not None and out is not None:
        raise InvalidRequestError("give store_as or out, not both")


def path_explained(error: NotFoundError, *operands: OperandLike) -> NotFoundError:
    """`put` takes a string for a file's path, so it is easy to expect the same of a product."""
    for operand in operands:
        if isinstance(operand, str) and repr(operand) in str(error) and os.path.isfile(operand):
            return NotFoundError(
                f"no stored matrix is named {operand!r}; for the file, pass pathlib.Path({operand!r})"
            )
    return error


def to_store(
    x: OperandLike, name: str | None, dtype: str | None, options: FileOptions
) -> tuple[WireOperand, list[str]]:
    """What `put` was given, as a matrix, a file's bytes, a location or an id; and notes on reading it."""
    if not isinstance(name, str | None):
        raise InvalidRequestError(f"a name is a string, not {type(name).__name__}; the order is put(x, name)")
    if is_location(x):
        return x, []
    content, transposed = (map_file(x), False) if isinstance(x, str) else resolve(x, "x", dtype)
    if not isinstance(content, FileBytes):
        expect_no_file_options(options)
    if isinstance(x, Stored) and (transposed or dtype not in (None, x._record.dtype)):
        raise InvalidRequestError(
            "put() can only give a stored matrix another name; download() it to change it"
        )
    if isinstance(content, FileBytes) and isinstance(x, str | os.PathLike):
        return _weights_in(content, Path(x), options) or (content, [])
    return content, []


def _weights_in(file: FileBytes, path: Path, options: FileOptions) -> tuple[WireOperand, list[str]] | None:
    """Reads a GGUF tensor, or an AWQ or GPTQ layer. None if the file is to be read in another way.

    So the rest of a model is not sent to a server, and the config beside the file can name a GPTQ format.
    """
    buffer = file.data.data
    if gguf_file.recognises(buffer) and importlib.util.find_spec("gguf"):
        return gguf_file.read(buffer, options)
    contents = tensors.decode(buffer) if tensors.recognises(buffer) else None
    if contents and (options.tensor or any(name.endswith("qweight") for name in contents.entries)):
        name, is_layer = layers.pick(contents, options)
        return (layers.read(contents, name, options, layers.config_beside(path)), []) if is_layer else None
    return None


def reference(id_or_name: object) -> str:
    if not isinstance(id_or_name, str) or not id_or_name.strip(".") or "/" in id_or_name:
        raise InvalidRequestError(f"{repr(id_or_name)[:80]} is not a stored matrix's name or id")
    return id_or_name


def expect_as_stored(record: MatrixRecord, transposed: bool, out: FilePath | None) -> None:
    if (
        record.bits
        and isinstance(out, str | os.PathLike)
        and os.fspath(out).lower().endswith((".npy", ".json"))
    ):
        raise InvalidRequestError("quantized weights need a .safetensors file; or dequantize() the download")
    if transposed and out is not None:
        raise InvalidRequestError("a file gets the matrix as it is stored; download it without .T")


def oriented(matrix: Any, transposed: bool) -> Any:
    """A downloaded array or SciPy matrix, as its handle shows it."""
    return (matrix.mT if hasattr(matrix, "mT") else matrix.T) if transposed else matrix


class _NoSuchRowError(InvalidRequestError, IndexError):
    """A row's number is out of range, or an index picks no rows. NumPy raises an `IndexError` for these."""


def row_numbers(index: Any, count: int) -> Array:
    """The rows that `index` picks among `count`, as numbers from 0 in the shape that NumPy would give."""
    if isinstance(index, tuple) and index and all(type(x) is slice and x == slice(None) for x in index[1:]):
        index = index[0]
    try:
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        rows = np.asarray(None if isinstance(index, tuple) else index)
    except (TypeError, ValueError):
        rows = np.asarray(None)
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if rows.dtype.kind not in "iu" and rows.size:
        raise _NoSuchRowError(
            f"{repr(index)[:40]} picks no rows: give a number, a slice, a list of numbers, or {count:,} "
            "bools. For columns, use .T"
        )
    if (outside := rows[(rows < -count) | (rows >= count)]).size:
        raise _NoSuchRowError(f"there is no row {outside[0]} in a matrix of {count:,} rows")
    return np.asarray(rows.astype(np.int64) % max(count, 1))


def to_pack(
    x: OperandLike, tile: Sequence[int], inner: bool, outer: bool, pad: float
) -> tuple[WireOperand, dict[str, Any]]:
    content, transposed = resolve(x, "x")
    tile = _pair(tile, "tile")
    if transposed:  # the tiles of a transpose are the transposed tiles, in transposed order
        tile, inner, outer = tile[::-1], not inner, not outer
    return content, {"tile": tile, "transpose_inner": inner, "transpose_outer": outer, "pad": pad}


def to_unpack(
    x4: OperandLike, shape: Sequence[int], inner: bool, outer: bool
) -> tuple[WireOperand, dict[str, Any]]:
    content, transposed = resolve(x4, "x4")
    inner = bool(inner) != transposed  # .T swaps the last two axes, which are a tile's
    return content, {"shape": _pair(shape, "shape"), "transpose_inner": inner, "transpose_outer": outer}


def _pair(sizes: Any, name: str) -> tuple[int, int]:
    try:
        rows, columns = map(operator.index, sizes)
    except (TypeError, ValueError):
        raise InvalidRequestError(f"{name} must be two whole numbers, not {repr(sizes)[:60]}") from None
    return rows, columns
