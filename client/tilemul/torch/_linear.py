"""Linear layers as prepared products."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul.torch._forwards import Method, current
from tilemul.torch._gradients import wants_gradient, with_gradient
from tilemul.torch._library import client
from tilemul.torch._quantized import QuantizedWeight
from tilemul.torch._snapshots import narrowest, place_of, snapshot

_INPUT_TYPES = (torch.float32, torch.float16, torch.bfloat16)

_bind = client._backend.bind
"""`prepare` for an operand that never changes, so needs no copy. Its shards go with that object."""


class _Prepared(NamedTuple):
    """A product, and how to tell that it still has the layer's values."""

    weight: Any  # its place, or its `Quantized`
    bias: bytes | None
    multiply: Callable[[Array, None], Array]


class Linear(Method):
    """The `forward` of a `torch.nn.Linear`."""

    transposed = False
    """Whether the weight is inputs by outputs."""

    _prepared = _Prepared(None, None, lambda x, _: x)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if current.level < self.level:
            return self.enter(*arguments, **options)
        parameters = self.module._parameters
        if len(arguments) != 1 or options or "weight" not in parameters or "bias" not in parameters:
            return self._call_unusually(*arguments, **options)
        operands = arguments[0], parameters["weight"], parameters["bias"]
        if wants_gradient(operands):
            return with_gradient(self.multiply, self._multiply_in_pytorch, *operands)
        return self.multiply(*operands)

    def _call_unusually(self, /, *arguments: Any, **options: Any) -> Any:
        """Serves a call by keyword, or a layer whose weight is computed, as after pruning."""
        if not arguments and len(options) == 1:
            return self(*options.values())
        return self.__wrapped__(*arguments, **options)

    def multiply(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if x.dtype is not torch.float32 or not x.is_cpu:
            x = _widened(x)
        prepared = self._prepared
        try:
            is_fresh = prepared.weight == (
                weight.quantized if type(weight) is QuantizedWeight else place_of(weight)
            )
            is_fresh = is_fresh and prepared.bias == (None if bias is None else bias.numpy().tobytes())
        except TypeError:  # NumPy cannot see it, and `_prepare` says why
            is_fresh = False
        if not is_fresh:
            self._prepared = Linear._prepared  # so that the old copy is freed first
            self._prepared = prepared = self._prepare(weight, bias)
        rows = x.numpy()
        if rows.ndim < 3 or not rows.size:
            return torch.from_numpy(prepared.multiply(rows, None))
        product = prepared.multiply(rows.reshape(-1, rows.shape[-1]), None)
        return torch.from_numpy(product.reshape(*rows.shape[:-1], -1))

    def _prepare(self, weight: Tensor, bias: Tensor | None) -> _Prepared:
        for name, tensor in ("weight", weight), ("bias", bias):
            if tensor is not None and (tensor.dtype is not torch.float32 or not tensor.is_cpu):
                raise InvalidRequestError(
                    f"a converted layer's {name} is now {tensor.dtype} on {tensor.device}; "
                    "it must be torch.float32 on the CPU"
                )
        options: dict[str, Any] = {"transpose_b": not self.transposed}
        terms = None
        if bias is not None:
            options["bias"] = bias.numpy().copy()
            terms = options["bias"].tobytes()
        if isinstance(weight, QuantizedWeight):
            if weight.is_whole(transposed=self.transposed):
                options |= {"transpose_b": True, "quantize_activations": True}
                return _Prepared(weight.quantized, terms, _bind(copy.copy(weight.quantized), options))
        elif (values := snapshot(weight)) is not None:
            return _Prepared(place_of(weight), terms, _bind(narrowest(values), options))
        # It may change unseen, so each call reads it where it lies.
        return _Prepared(None, None, lambda x, _: client.matmul(x, weight.numpy(), **options))

    def _multiply_in_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            raise InvalidRequestError(
                "a quantized layer rounds its input, so it has no gradient; convert with weights=None"
            )
        return torch.nn.functional.linear(x.float(), weight.T if self.transposed else weight, bias)


class TransposedLinear(Linear):
    """The `forward` of the `Conv1D` in GPT-2."""

    transposed = True


def _widened(x: Tensor) -> Tensor:
    if x.dtype not in _INPUT_TYPES or not x.is_cpu:
        raise InvalidRequestError(
            f"a converted layer takes torch.float32 on the CPU, and its input is {x.dtype} on {x.device}"
        )
    return x.float()
