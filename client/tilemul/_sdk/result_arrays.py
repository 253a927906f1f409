"""Writes a result into the caller's own arrays: `out=` with an array, a memory map, or a pair for top-k."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array, DType
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.sparse import is_sparse

ARRAYS = (np.ndarray, tuple)
"""The types of `out` that are not a file's path."""


def checked_targets(out: Any, outputs: Mapping[str, tuple[tuple[int, ...], DType, bool]]) -> dict[str, Array]:
    """The array for each output, which is described by its shape, its type, and whether it is sparse."""
    targets = out if isinstance(out, tuple) else (out,)
    if any(sparse for *_, sparse in outputs.values()):
        raise InvalidRequestError(
            "this result is sparse, so out= cannot be an array; leave it out, or give a path"
        )
    if len(targets) != len(outputs) or not all(isinstance(target, np.ndarray) for target in targets):
        wanted = "one NumPy array" if len(outputs) == 1 else "a pair of NumPy arrays, (values, indices)"
        raise InvalidRequestError(f"out= takes {wanted} for this product, or a file's path")
    for target, (shape, dtype, _) in zip(targets, outputs.values(), strict=True):
        if target.shape != shape or target.dtype != dtype:
            advice = "" if target.dtype == dtype else "; out_dtype sets the result's type"
            raise InvalidRequestError(
                f"out is {target.dtype} of shape {target.shape}, "
                f"and the result is {dtype} of shape {shape}{advice}"
            )
        if not target.flags.writeable:
            raise InvalidRequestError("out is read-only")
    if len(targets) == 2 and np.shares_memory(*targets):
        raise InvalidRequestError("the two arrays of out overlap")
    return dict(zip(outputs, targets, strict=True))


def can_write_directly(targets: Iterable[Array], inputs: Iterable[Any]) -> bool:
    """Whether kernels may write into these arrays while they read the inputs."""
    read = [x.data if isinstance(x, Csr) else x for x in inputs if isinstance(x, (np.ndarray, Csr))]
    for target in targets:
        if not target.flags.carray or any(np.may_share_memory(target, array) for array in read):
            return False
    return True


def copy_into(out: Any, result: Any) -> Any:
    """Copies a result, as the caller would have got it, into `out`, and gives `out`."""
    parts = result if isinstance(result, tuple) else (result,)
    outputs = {str(at): (part.shape, part.dtype, is_sparse(part)) for at, part in enumerate(parts)}
    for target, part in zip(checked_targets(out, outputs).values(), parts, strict=True):
        target[...] = part
    return out


def copy_into_slices(out: Any, result: Any) -> Any:
    """Copies a dense result into another library's array, such as Zarr's, and gives `out`."""
    if not isinstance(result, np.ndarray):
        raise InvalidRequestError("only a dense matrix or vector is written to such an array; leave out= out")
    checked_targets(np.empty(out.shape, out.dtype), {"result": (result.shape, result.dtype, False)})
    out[...] = result
    return out
