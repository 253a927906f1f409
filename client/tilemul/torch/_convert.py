"""`convert`: checks a model, and then changes its weights and its modules' methods."""

import sys
from collections import defaultdict
from typing import Literal, TypeVar

import torch
from torch import nn

from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.quantizing import quantize
from tilemul.torch._forwards import Method, SavePretrained, Unfused
from tilemul.torch._library import library
from tilemul.torch._linear import Linear, TransposedLinear
from tilemul.torch._norms import RmsNorm, is_rms_norm
from tilemul.torch._operators import reproducibly
from tilemul.torch._quantized import QuantizedWeight

_Model = TypeVar("_Model", bound=nn.Module)

_BITS = {None: None, "int8": 8, "int4": 4}
_TIED_BITS = 8  # a table of embeddings that is also the output layer loses most from rounding
_OUTER_METHODS = ("generate", "encode", "predict", "rank")  # they compute scores outside `forward` too
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_CONSTANTS_TOLERANCE = 1e-5


def convert(
    model: _Model, weights: Literal["int8", "int4"] | None = None, reproducible: bool = True
) -> _Model:
    """Make a model run on Tilemul's kernels, in place, and return it. It is called as before.

        model = tilemul.torch.convert(model.eval())

    With `reproducible`, an input's output has the same bits whatever the batch, padding, threads or CPU. A
    function for which that cannot be promised raises `NotReproducibleError` when the model calls it. Without,
    only the linear layers change.

    `weights` quantizes the linear layers and their inputs, and frees the float weights. The model computes in
    float32, to which a float16 or bfloat16 one is widened.
    """
    _check(model, weights, reproducible)
    kinds = {module: _kind_of(module, reproducible) for module in model.modules()}
    layers = {module: kind for module, kind in kinds.items() if issubclass(kind, Linear)}
    if reproducible:
        _ = library.engine.rows  # raises without the compiled kernels
        constants = [pair for module in kinds for pair in _rebuilt_constants(module)]
    with torch.no_grad():
        if bits := _BITS[weights]:
            _quantize(model, layers, bits)
        model.float()
        for buffer, values in constants if reproducible else ():
            buffer.copy_(values)
        for module, kind in kinds.items():
            _wrap(module, "forward", kind, reproducible)
            for name in _OUTER_METHODS:
                if callable(getattr(type(module), name, None)):
                    _wrap(module, name, Method, reproducible)
            if bits and isinstance(module, _loaded_class("transformers.modeling_utils", "PreTrainedModel")):
                _wrap(module, "save_pretrained", SavePretrained, reproducible)
        for module, kind in layers.items():
            _pack(module, kind)
    library.trim_heap()
    return model


def _check(model: object, weights: object, reproducible: object) -> None:
    if not isinstance(model, nn.Module):
        hint = "; pass its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise InvalidRequestError(f"model must be a torch.nn.Module, not a {type(model).__name__}{hint}")
    if not isinstance(weights, str | None) or weights not in _BITS:
        raise InvalidRequestError(f'weights must be None, "int8" or "int4", not {repr(weights)[:40]}')
    if not isinstance(reproducible, bool):
        raise InvalidRequestError(f"reproducible must be True or False, not {repr(reproducible)[:40]}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InvalidRequestError(
            "a TorchScript module cannot be converted; convert the one it was made from"
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise InvalidRequestError(
                f"{name} is not initialized yet; call the model once before converting it"
            )
        if not tensor.is_cpu:
            remedy = "load its weights first" if tensor.is_meta else 'move it with model.to("cpu")'
            raise InvalidRequestError(
                f"{name} is on {tensor.device}, and the model must be on the CPU; {remedy}"
            )
        if tensor.dtype is torch.float64:
            raise InvalidRequestError(
                f"{name} is torch.float64, and a converted model computes in float32; "
                "to round it, call model.float() first"
            )
    for name, parameter in model.named_parameters():
        if parameter.is_complex():
            raise InvalidRequestError(
                f"{name} is {parameter.dtype}, and a converted model computes in float32"
            )


def _own_method(module: nn.Module, name: str) -> object:
    """The attribute with which other code has overridden a module's method, or None."""
    own = vars(module).get(name)
    return own.replaced if isinstance(own, Method) else own


class _Absent(nn.Module):
    """Stands for a class of a package that the program has not imported, and so no model has."""

    def forward(self) -> None:
        raise NotImplementedError


def _loaded_class(module_name: str, name: str) -> type[nn.Module]:
    return getattr(sys.modules.get(module_name), name, _Absent)


def _kind_of(module: nn.Module, reproducible: bool) -> type[Method]:
    forward = None if _own_method(module, "forward") else type(module).forward
    conv1d = _loaded_class("transformers.pytorch_utils", "Conv1D")
    if forward in (nn.Linear.forward, conv1d.forward) and "weight" in module._parameters:
        return Linear if forward is nn.Linear.forward else TransposedLinear
    if isinstance(module, _FUSED):
        return Unfused
    return RmsNorm if reproducible and forward and is_rms_norm(module) else Method


def _wrap(module: nn.Module, name: str, kind: type[Method], reproducible: bool) -> None:
    vars(module)[name] = kind(module, name, _own_method(module, name), reproducible)


def _rebuilt_constants(module: nn.Module) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs each buffer that follows from a config, as rotary frequencies do, with reproducible values."""
    buffers = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    floats = {
        name: each for name, each in buffers.items() if each is not None and each.dtype is torch.float32
    }
    if not floats or not hasattr(module, "config") or next(module.parameters(), None) is not None:
        return []
    try:
        with reproducibly():
            rebuilt = type(module)(module.config)._buffers
    except TypeError:  # it takes more than that, so its buffers count as given
        return []
    return [
        (buffer, new)
        for name, buffer in floats.items()
        if (new := rebuilt.get(name)) is not None
        and (new.shape, new.dtype) == (buffer.shape, buffer.dtype)
        and torch.allclose(
            new, buffer, _CONSTANTS_TOLERANCE, _CONSTANTS_TOLERANCE * float(buffer.abs().min())
        )
    ]


def _quantize(model: nn.Module, layers: dict[nn.Module, type[Linear]], bits: int) -> None:
    """Replaces the layers' weights, for every module that shares them. An error leaves all as they were."""
    owners, names = defaultdict(list), {module: name for name, module in model.named_modules()}
    for module in names:
        for name, parameter in module._parameters.items():
            owners[parameter].append((module, name))
    replacements = {}
    for module, kind in layers.items():
        weight = module._parameters["weight"]
        assert weight is not None
        own_bits = bits if all(owner in layers for owner, _ in owners[weight]) else _TIED_BITS
        if weight in replacements or (
            isinstance(weight, QuantizedWeight) and weight.quantized.bits == own_bits
        ):
            continue
        values = weight.detach().float().numpy()
        try:
            quantized = quantize(values.T if kind.transposed else values, own_bits)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"layer {names[module]!r} cannot be quantized: {error}") from None
        replacements[weight] = QuantizedWeight.of(quantized, transposed=kind.transposed)
    for weight, replacement in replacements.items():
        parameter = nn.Parameter(replacement, requires_grad=False)
        for module, name in owners[weight]:
            module._parameters[name] = parameter


def _pack(layer: nn.Module, kind: type[Linear]) -> None:
    """Packs a layer's weight now, so that forked workers share it."""
    weight = layer._parameters["weight"]
    assert weight is not None
    if not isinstance(weight, QuantizedWeight) and not (
        weight.untyped_storage().resizable() or weight.is_shared()
    ):
        weight.data = weight.data.clone()  # a write to a mapped file or to a NumPy array could not be noticed
    layer.forward(torch.zeros(1, weight.shape[not kind.transposed], dtype=torch.float32))
