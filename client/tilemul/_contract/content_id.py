"""A matrix's id: a hash of its type, shape and values, whatever their strides or byte order.

Stored files are named by it, so a change to what is hashed needs a new version tag.
"""

from collections.abc import Callable, Iterable

from blake3 import blake3

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.kinds import KINDS, AnyMatrix
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import chunks

_VERSION_TAG = "tilemul-1"


def content_id(matrix: AnyMatrix, read: Callable[[Array], Iterable[memoryview]] = chunks) -> str:
    if isinstance(matrix, Csr):
        form, arrays = "csr", [matrix.indptr, matrix.indices, matrix.data]
    elif isinstance(matrix, Quantized):
        parts = KINDS[Quantized].parts(matrix)
        form = " ".join(["quantized", *(f"{name}:{part.dtype.name}" for name, part in parts.items())])
        arrays = list(parts.values())
    else:
        form, arrays = "dense", [matrix]
    shape = ",".join(map(str, matrix.shape))
    hasher = blake3(f"{_VERSION_TAG} {form} {matrix.dtype.name} {shape}\n".encode())
    for array in arrays:
        for chunk in read(array):
            hasher.update(chunk)
    return f"b3:{hasher.hexdigest()}"
