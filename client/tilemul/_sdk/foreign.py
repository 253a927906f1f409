"""Turns lists, and the containers of NumPy, SciPy, PyTorch and pandas, into NumPy arrays and `Csr`.

PyTorch and pandas are never imported here: if a value is one of theirs, its library is loaded already.
"""

import sys
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.sparse import canonical, csr_from_entries, dense_vector, is_sparse
from tilemul._contract.torch_tensors import from_torch

NATIVE_DTYPES = frozenset(DTYPES.values())


def as_matrix(value: Any, name: str) -> Array | Csr:
    """The value's numbers, not copied unless they must be. `name` is what an error calls it."""
    if type(value) is np.ndarray and value.dtype in NATIVE_DTYPES:
        return value
    if is_sparse(value):
        return dense_vector(as_one_row(value, name)) if value.ndim == 1 else canonical(value, name)
    value = adapted(value, name)
    return value if isinstance(value, Csr) else _checked_array(value, name)


def adapted(value: Any, name: str) -> Any:
    """The numbers of another library's container. Any other value is left as it is."""
    for module_name, class_name, adapt in _ADAPTERS:
        if isinstance(value, getattr(sys.modules.get(module_name), class_name, ())):
            return adapt(value, name)
    return value


def is_sparse_vector(value: Any) -> bool:
    return is_sparse(value) and value.ndim == 1


def as_one_row(vector: Any, name: str) -> Csr:
    """A sparse vector as a matrix, since a `Csr` has two dimensions."""
    entries = vector.tocoo()
    [positions] = entries.coords
    return csr_from_entries(entries.data, np.zeros_like(positions), positions, (1, *vector.shape), name)


def _stacked(items: Array, name: str) -> Array:
    """Stack an array whose items are arrays of one shape, such as a column of embeddings."""
    arrays: list[Array] = []
    for position, item in enumerate(items.flat):
        what = f"item {position} of {name}"
        array = as_matrix(item, what) if _is_container(item) else None
        if not isinstance(array, np.ndarray):
            cure = "stack them with scipy.sparse.vstack()" if array is not None else "drop it, or fill it in"
            raise InvalidRequestError(f"{what} is {repr(item)[:40]}, not a dense vector; {cure}")
        if arrays and array.shape != arrays[0].shape:
            raise InvalidRequestError(f"{what} has shape {array.shape}, but item 0 has {arrays[0].shape}")
        arrays.append(array)
    try:
        return np.stack(arrays).reshape(items.shape + arrays[0].shape)
    except TypeError:
        raise InvalidRequestError(
            f"the items of {name} have no type in common; convert them to one"
        ) from None


def _is_container(item: object) -> bool:
    return isinstance(item, Sized) and not isinstance(item, str | bytes)


def holds_vectors(array: Array) -> bool:
    return array.dtype.kind == "O" and array.ndim > 0 and any(map(_is_container, array.flat))


def _checked_array(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # the last is PyTorch's, for a list of tensors
        raise InvalidRequestError(f"{name} is not an array of numbers: {error}") from None
    if holds_vectors(array):
        return _stacked(array, name)
    if array.dtype.kind in "OSU":
        what = (
            f"is a {type(value).__name__}"
            if not array.ndim
            else "holds text, None or whole numbers past 64 bits"
        )
        raise InvalidRequestError(f"{name} is not an array of numbers: it {what}")
    supported_dtype(array.dtype, f"the type of {name}")
    return array


def _from_masked(array: Any, name: str) -> Any:
    if np.ma.is_masked(array):
        raise InvalidRequestError(f"{name} has masked values; choose what they count as with filled()")
    return array.data


def _from_tensor(tensor: Any, name: str) -> Array | Csr:
    torch = sys.modules["torch"]
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if is_tracked or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise InvalidRequestError(
            f"{name} is a tensor that requires a gradient, and none flows through Tilemul; "
            "pass its detach(), or call under torch.no_grad()"
        )
    return from_torch(tensor, name)


def _from_frame(frame: Any, name: str) -> Any:
    """Converts a table. pandas would make objects of nullable columns, and of booleans beside numbers."""
    dtypes = []
    for position, (label, kind) in enumerate(frame.dtypes.items()):
        if kind.kind not in "biufc":
            cure = "drop it, or make it the index"
            if holds_vectors(frame.iloc[:1, position].to_numpy()):
                cure = f"for its vectors, pass that column alone, as frame[{label!r}]"
            raise InvalidRequestError(f"column {label!r} of {name} is {kind}; {cure}")
        if not isinstance(kind, np.dtype) and frame.iloc[:, position].hasnans:
            raise InvalidRequestError(
                f"column {label!r} of {name} has missing values; fill them with fillna()"
            )
        dtypes.append(getattr(kind, "numpy_dtype", None) or kind.type)
    return frame.to_numpy(np.result_type(*dtypes) if dtypes else np.float64)


def _from_series(series: Any, name: str) -> Any:
    if series.dtype.kind == "O" and holds_vectors(items := series.to_numpy()):
        return _stacked(items, name)
    return _from_frame(series.to_frame(), name)[:, 0]


_ADAPTERS: list[tuple[str, str, Callable[[Any, str], Any]]] = [
    ("numpy.ma", "MaskedArray", _from_masked),
    ("torch", "Tensor", _from_tensor),
    ("pandas", "DataFrame", _from_frame),
    ("pandas", "Series", _from_series),
]
