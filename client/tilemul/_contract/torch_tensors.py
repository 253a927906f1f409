"""PyTorch's tensors as NumPy arrays and `Csr`. PyTorch itself is never imported here."""

import sys
from typing import Any

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import BFLOAT16, Array, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.sparse import csr_from_entries


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_torch(tensor: Any, name: str) -> Array | Csr:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu":
        raise InvalidRequestError(f"{name} is a tensor on {tensor.device}; move it with cpu()")
    if tensor.is_quantized:
        raise InvalidRequestError(f"{name} is a quantized tensor; pass its int_repr(), zero point and scale")
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse()
        if (entries.sparse_dim(), entries.dense_dim()) != (2, 0):
            raise InvalidRequestError(f"{name} is a sparse tensor, but not a matrix; use to_dense()")
        # The public accessors would first sum duplicates, and let integers wrap.
        row, col = entries._indices().numpy()
        return csr_from_entries(_tensor_values(entries._values(), name), row, col, tuple(entries.shape), name)
    return _tensor_values(tensor, name)


def _tensor_values(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    dtype = supported_dtype(str(tensor.dtype).removeprefix("torch."), f"the type of {name}")
    tensor = tensor.resolve_neg()
    values: Array = tensor.view(torch.int16).numpy().view(dtype) if dtype == BFLOAT16 else tensor.numpy()
    return values
