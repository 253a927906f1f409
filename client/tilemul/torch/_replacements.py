"""Tilemul's row functions, with the arguments of the ATen operators that they replace."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.errors import InvalidRequestError
from tilemul.torch._library import client, library

_FLOAT32 = DTYPES["float32"]
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_PLAIN = (Tensor, torch.nn.Parameter)
_Axes = Sequence[int] | None


class Unsupported(Exception):
    """A replacement does not serve these arguments. Its text says which, such as "with dropout"."""


def floats_of(x: Any) -> Array:
    """A tensor's or a number's values as float32. Integers are converted."""
    if type(x) in _PLAIN and x.dtype is torch.float32 and x.is_cpu:
        return x.numpy()
    if not isinstance(x, Tensor):
        return np.array(x, _FLOAT32)
    if not x.is_cpu:
        raise InvalidRequestError(f"a converted model runs on the CPU, and a tensor is on {x.device}")
    if x.dtype is not torch.float32 and (x.is_floating_point() or x.is_complex()):
        raise Unsupported(f"on {x.dtype}")
    return x.detach().float().numpy()


def _expect_float32(dtype: torch.dtype | None) -> None:
    if dtype not in (None, torch.float32):
        raise Unsupported(f"in {dtype}")


def _map(name: str, x: Tensor) -> Tensor:
    return from_numpy(library.engine.rows.map(name, floats_of(x)))


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"with approximate={approximate!r}")
    return _map("gelu" if approximate == "none" else "gelu_tanh", x)


def _power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    bases = floats_of(base)
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and exponent in (2, 3):
        base = base.float()
        return base * base if exponent == 2 else (base * base).mul_(base)
    return from_numpy(library.engine.rows.power(bases, floats_of(exponent)))


def _norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float, centres: bool
) -> Tensor:
    factors, terms = None if weight is None else floats_of(weight), None if bias is None else floats_of(bias)
    rows = library.engine.rows
    return from_numpy(rows.normalize(floats_of(x), tuple(shape), factors, terms, epsilon, centres=centres))


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor:
    return _norm(x, shape, weight, bias, epsilon, centres=True)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, epsilon: float | None = None
) -> Tensor:
    return _norm(x, shape, weight, None, _FLOAT32_EPSILON if epsilon is None else epsilon, centres=False)


def _softmax(x: Tensor, axis: int, _widens: bool, *, takes_log: bool = False) -> Tensor:
    values = np.atleast_1d(floats_of(x)).swapaxes(axis, -1)
    result = library.engine.rows.softmax(values, takes_log=takes_log).swapaxes(axis, -1)
    return from_numpy(np.ascontiguousarray(result).reshape(x.shape))


def _sum(
    x: Tensor,
    axes: _Axes = None,
    keeps: bool = False,
    *,
    dtype: torch.dtype | None = None,
    averages: bool = False,
) -> Tensor:
    _expect_float32(dtype)
    values = floats_of(x)
    summed = np.lib.array_utils.normalize_axis_tuple(axes if axes and x.ndim else range(x.ndim), x.ndim)
    result = library.engine.rows.sum(values, tuple(sorted(summed)), averages=averages)
    return from_numpy(np.expand_dims(result, summed) if keeps else result)


_mean = functools.partial(_sum, averages=True)


def _variance(
    x: Tensor, axes: _Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    squares = _sum(_power(x - _mean(x, axes, True), 2), axes, keepdim)
    count = x.numel() // max(squares.numel(), 1)
    return squares / max(count - (1 if correction is None else correction), 0)


def _deviation(*arguments: Any, **options: Any) -> Tensor:
    return _map("sqrt", _variance(*arguments, **options))


def _vector_norm(
    x: Tensor, order: float = 2, axes: _Axes = None, keeps: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    if order not in (1, 2):
        raise Unsupported(f"of order {order}")
    total = _sum(x.abs() if order == 1 else x * x, axes, keeps, dtype=dtype)
    return total if order == 1 else _map("sqrt", total)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return from_numpy(library.engine.rows.matmul(floats_of(a), floats_of(b)))


def _add_product(term: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _matmul(a, b) * alpha
    return product + term * beta if beta else product


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a weight that no linear layer owns. Nothing is prepared for the next call."""
    product = from_numpy(np.asarray(client.matmul(floats_of(x), floats_of(weight).T)))
    return product if bias is None else product.add_(bias)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise Unsupported("with dropout, which model.eval() turns off,")
    q, k, v = floats_of(query), floats_of(key), floats_of(value)
    allowed = None if mask is None else mask.numpy() if mask.dtype is torch.bool else floats_of(mask)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    attend = library.engine.rows.attend
    is_batch = q.ndim == k.ndim == v.ndim == 4 and len(q) == len(k) and k.shape[:2] == v.shape[:2]
    if is_batch and (enable_gqa or q.shape[1] == k.shape[1]):
        return from_numpy(attend(q, k, v, allowed, scale, is_causal=is_causal))
    # Otherwise the leading dimensions broadcast, and become one batch of single heads.
    if enable_gqa:
        k, v = (x.repeat(q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    batch = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])

    def flat(x: Array, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(x, batch + shape).reshape(math.prod(batch), 1, *shape)

    allowed = None if allowed is None else flat(allowed, (q.shape[-2], k.shape[-2]))
    q, k, v = (flat(x, x.shape[-2:]) for x in (q, k, v))
    result = attend(q, k, v, allowed, scale, is_causal=is_causal)
    return from_numpy(result.reshape(batch + result.shape[-2:]))


_MAPS = ("exp", "log", "tanh", "erf", "sigmoid", "silu", "sin", "cos", "sqrt", "rsqrt")

REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(_map, name) for name in _MAPS},
    **dict.fromkeys(["pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar"], _power),
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], _matmul),
    **dict.fromkeys(["addmm", "baddbmm"], _add_product),
    **dict.fromkeys(["sum", "sum.dim_IntList"], _sum),
    **dict.fromkeys(["mean", "mean.dim"], _mean),
    "var.correction": _variance,
    "std.correction": _deviation,
    "linalg_vector_norm": _vector_norm,
    "gelu": _gelu,
    "_softmax": _softmax,
    "_log_softmax": functools.partial(_softmax, takes_log=True),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "linear": _linear,
    "scaled_dot_product_attention": _attend,
}
"""The function that replaces each inexact operator, keyed by its name and overload."""

IN_PLACE = {f"{name}_": name for name in (*_MAPS, "gelu")} | {
    "pow_.Scalar": "pow.Tensor_Scalar",
    "pow_.Tensor": "pow.Tensor_Tensor",
}
"""The operators that write a replacement's result to their first argument."""

KEEP_INTEGERS = (_power, _matmul, _add_product, _sum, _linear)
"""Given only integers, these operators give exact integers, so PyTorch keeps them."""
