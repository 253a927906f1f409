"""A quantized weight as a tensor: it reads as float32, and what is written to it is quantized."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.quantized import Quantized
from tilemul._contract.quantizing import quantize

_aten = torch.ops.aten


@dataclass(eq=False)
class _Storage:
    """The matrix, of outputs by inputs, that a weight shares with its views. A write replaces it."""

    quantized: Quantized


class QuantizedWeight(Tensor):
    """A linear layer's weight, or a view of one, that holds only a `Quantized`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _storage: _Storage

    @staticmethod
    def __new__(cls, storage: _Storage, like: Tensor) -> "QuantizedWeight":
        """`like` has the shape, strides and offset of this view of the dequantized matrix."""
        made = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=torch.float32,
            device=torch.device("cpu"),
        )
        made._storage = storage
        return made

    def __init__(self, storage: _Storage, like: Tensor) -> None:
        pass

    @classmethod
    def of(cls, quantized: Quantized, *, transposed: bool) -> "QuantizedWeight":
        like = torch.empty(quantized.shape, device="meta")
        return cls(_Storage(quantized), like.T if transposed else like)

    @property
    def quantized(self) -> Quantized:
        return self._storage.quantized

    def is_whole(self, *, transposed: bool) -> bool:
        """True if this view is the whole matrix, or with `transposed` its whole transpose."""
        order, shape = -1 if transposed else 1, self.quantized.shape
        return self.shape[::order] == shape and self.stride()[::order] == (shape[1], 1)

    def _within(self, matrix: Tensor) -> Tensor:
        return matrix.as_strided(self.shape, self.stride(), self.storage_offset())

    def _dense(self) -> Tensor:
        return self._within(torch.from_numpy(self.quantized.dequantize()))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise InvalidRequestError(
                f"a quantized weight stays torch.float32 of shape {tuple(self.shape)} on the CPU, "
                f"and cannot become {values.dtype} of shape {tuple(values.shape)} on {values.device}"
            )
        self.detach().copy_(values.detach())

    def numpy(self, *, force: bool = False) -> Any:
        """A dequantized copy, which is read-only so that no write is lost."""
        values = self._dense().numpy()
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self._dense().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<QuantizedWeight {tuple(self.shape)} of {self.quantized}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as tensors and numbers only, so that `torch.load` takes it with `weights_only`."""
        q, place = self.quantized, (tuple(self.shape), self.stride(), self.storage_offset())
        arrays = torch.tensor(q.codes), torch.tensor(q.scales)
        return _loaded, (*arrays, q.bits, q.group_size, q.inputs, place, isinstance(self, torch.nn.Parameter))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        first, rest, options = arguments[0], arguments[1:], options or {}
        if isinstance(first, cls):
            if operator.is_view and operator is not _aten.view.dtype:
                place = torch.empty(first.quantized.shape, device="meta")
                views = operator(first._within(place), *rest, **options)
                return tree_map_only(Tensor, lambda view: cls(first._storage, view), views)
            if operator is _aten.clone.default and options.get("memory_format") != torch.contiguous_format:
                return cls(_Storage(first.quantized), first)
            if operator is _aten.embedding.default and first.is_whole(transposed=False):
                return _look_up(first.quantized, rest[0])
            if operator is _aten.copy_.default and _are_alike(first, rest[0]):
                first._storage.quantized = rest[0].quantized
                return first
        return _on_floats(operator, arguments, options)


def _are_alike(weight: QuantizedWeight, other: Any) -> bool:
    return (
        isinstance(other, QuantizedWeight)
        and other.quantized.bits == weight.quantized.bits
        and other.shape == weight.shape
        and any(weight.is_whole(transposed=way) and other.is_whole(transposed=way) for way in (False, True))
    )


def _look_up(table: Quantized, indices: Tensor) -> Tensor:
    rows = indices.numpy().ravel()
    if len(rows) and not 0 <= rows.min() <= rows.max() < len(table):
        raise IndexError(f"an index is out of range for an embedding of {len(table):,} rows")
    return torch.from_numpy(table[rows].dequantize().reshape(*indices.shape, table.inputs))


def dequantized(tree: Any) -> tuple[Any, dict[_Storage, Tensor]]:
    """Nested values with plain tensors for the quantized ones, and the matrices that those are views of."""
    storages = {each._storage for each in tree_leaves(tree) if isinstance(each, QuantizedWeight)}
    matrices = {storage: torch.from_numpy(storage.quantized.dequantize()) for storage in storages}
    return tree_map_only(QuantizedWeight, lambda each: each._within(matrices[each._storage]), tree), matrices


def _on_floats(operator: Any, arguments: Any, options: Any) -> Any:
    """Runs an operator on dequantized copies, and quantizes those that it wrote to."""
    (dense, dense_options), matrices = dequantized((arguments, options))
    result = operator(*dense, **dense_options)
    formals = operator._schema.arguments
    given = {formal.name: value for formal, value in zip(formals, arguments, strict=False)} | options
    written = [given.get(x.name) for x in formals if x.alias_info is not None and x.alias_info.is_write]
    for weight in tree_leaves(written):
        if isinstance(weight, QuantizedWeight):
            old = weight.quantized
            weight._storage.quantized = quantize(matrices[weight._storage].numpy(), old.bits, old.group_size)
    return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


def _loaded(
    codes: Tensor, scales: Tensor, bits: int, group_size: int, inputs: int, place: Any, is_parameter: bool
) -> Tensor:
    quantized = Quantized._from_codes(
        codes.numpy(), scales.numpy(), bits=bits, signed=True, group_size=group_size, inputs=inputs
    )
    weight = QuantizedWeight(
        _Storage(quantized), torch.empty(quantized.shape, device="meta").as_strided(*place)
    )
    return torch.nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([_loaded])
