"""The kinds of matrix that are made of several arrays, and how each is taken apart and put together.

In a safetensors file, the part `scales` of the matrix `x` is the tensor `x.scales`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilemul._contract.convert import convert
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import Allocate, check_size
from tilemul._contract.sparse import csr_from_parts

AnyMatrix: TypeAlias = Array | Csr | Quantized
Parts: TypeAlias = Mapping[str, Array]


class Kind(NamedTuple):
    name: str
    mark: str  # the part by which a file is seen to hold one
    required: tuple[str, ...]
    optional: tuple[str, ...]
    parts: Callable[[Any], dict[str, Array]]
    checked: Callable[[Parts, str, int], AnyMatrix]  # from its parts, name and limit in bytes


def _sparse_parts(matrix: Csr) -> dict[str, Array]:
    shape = np.array(matrix.shape, np.int64)
    return {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": shape}


def _checked_sparse(parts: Parts, name: str, max_bytes: int) -> Csr:
    data, indices, indptr = parts["data"], parts["indices"], parts["indptr"]
    # The indices may grow as they take their canonical types.
    check_size(data.nbytes + 4 * indices.size + 8 * indptr.size, max_bytes, f"the sparse {name!r}")
    return csr_from_parts(data, indices, indptr, parts["shape"], name)


_NUMBERS = ("inputs", "bits", "group_size", "signed", "transposed")


def _quantized_parts(matrix: Quantized) -> dict[str, Array]:
    return matrix.arrays | {name: np.array(getattr(matrix, name) or 0, np.int64) for name in _NUMBERS}


def _checked_quantized(parts: Parts, name: str, max_bytes: int) -> Quantized:
    numbers = {}
    for part in _NUMBERS:
        given, most = parts.get(part, np.array(0)), 1 if part in ("signed", "transposed") else 2**31 - 1
        if given.size != 1 or given.dtype.kind not in "biu" or not 0 <= given.item() <= most:
            raise InvalidRequestError(f"{name}.{part} must be one whole number from 0 to {most:,}")
        numbers[part] = int(given.item())
    try:
        matrix = Quantized._from_codes(
            **{part: array for part, array in parts.items() if part not in _NUMBERS},
            bits=numbers["bits"],
            signed=bool(numbers["signed"]),
            group_size=numbers["group_size"] or None,
            inputs=numbers["inputs"],
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"the quantized {name!r}: {error}") from None
    check_size(matrix.nbytes, max_bytes, f"the quantized {name!r}")
    return matrix.T if numbers["transposed"] else matrix


KINDS: dict[type, Kind] = {
    Csr: Kind("sparse", "indptr", ("data", "indices", "indptr", "shape"), (), _sparse_parts, _checked_sparse),
    Quantized: Kind(
        "quantized",
        "group_size",
        ("codes", "scales", "inputs", "bits", "group_size"),
        ("zero_points", "offsets", "signed", "transposed"),
        _quantized_parts,
        _checked_quantized,
    ),
}


def kind_of(matrix: AnyMatrix) -> Kind | None:
    """The matrix's row of `KINDS`, or None if it is dense."""
    if isinstance(matrix, np.ndarray):
        return None
    return next((kind for container, kind in KINDS.items() if isinstance(matrix, container)), None)


def kind_name(matrix: AnyMatrix) -> str:
    return kind.name if (kind := kind_of(matrix)) else "dense"


def in_type(
    matrix: AnyMatrix, dtype: Any, *, what: str = "the matrix", allocate: Allocate = np.empty
) -> AnyMatrix:
    """`convert` for any kind. Quantized weights stay so with None, and are dense in any type."""
    if isinstance(matrix, Quantized):
        if dtype is None:
            return matrix
        matrix = matrix._dequantized(allocate)
    return convert(matrix, dtype, what=what, allocate=allocate)


def stored_type(matrix: AnyMatrix) -> str:
    """The type in a store's catalogue: a dtype's name, or `q4/32` for 4 bits in groups of 32."""
    return f"q{matrix.bits}/{matrix.group_size or 0}" if isinstance(matrix, Quantized) else matrix.dtype.name


def type_members(stored: str) -> dict[str, Any]:
    """A `stored_type` as members of a `MatrixRecord`."""
    bits, is_quantized, group_size = stored.removeprefix("q").partition("/")
    if not is_quantized:
        return {"dtype": stored}
    return {"dtype": "float32", "bits": int(bits), "group_size": int(group_size) or None}
