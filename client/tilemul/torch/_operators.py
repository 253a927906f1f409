"""What happens to each ATen operator in a reproducible model: it runs as it is, is replaced, or is refused.

The choice is made in PyTorch's dispatcher, under a key that is on only within `reproducibly`. An exact
operator falls through there, and costs nothing. A `TorchFunctionMode` would run Python for each.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tilemul._contract.errors import InvalidRequestError
from tilemul.torch._gradients import wants_gradient, with_gradient
from tilemul.torch._replacements import IN_PLACE, KEEP_INTEGERS, REPLACEMENTS, Unsupported

_KEY_NAME = "TESTING_ONLY_GenericMode"  # the one key above autograd for which PyTorch registers nothing
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)

reproducibly = functools.partial(torch._C._IncludeDispatchKeyGuard, _KEY)
"""A context in which this thread's operators go through the tables below."""

unchecked = functools.partial(torch._C._ExcludeDispatchKeyGuard, _KEYS)
"""A context that undoes `reproducibly`."""

# Each stands for all its overloads, and for its form in place.
_VIEWS = """alias as_strided detach diagonal expand lift_fresh permute _reshape_alias select slice split
    split_with_sizes squeeze t transpose unbind unfold unsafe_split unsafe_split_with_sizes _unsafe_view
    unsqueeze view"""
_MAKERS = """empty empty_like empty_strided eye fill full full_like new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like resize scalar_tensor set zero zeros zeros_like"""
_MOVES = """cat clone constant_pad_nd copy embedding flip gather index index_copy index_fill index_select
    _lazy_clone _local_scalar_dense masked_fill masked_scatter masked_select nonzero repeat roll stack
    _to_copy tril triu where scatter.src scatter.value scatter_.src scatter_.value"""
_COMPARISONS = """all amax amin aminmax any argmax argmin _assert_async clamp clamp_max clamp_min eq equal ge
    gt hardtanh isin isinf isnan isneginf isposinf is_set_to le logical_and logical_not logical_or lt max
    maximum min minimum nan_to_num ne relu sort threshold topk"""
_MASKS = "_nested_tensor_from_mask_left_aligned"
_ROUNDED_ONCE = "abs ceil div floor leaky_relu mul neg reciprocal round.default sign trunc"
_IN_ORDER = "cumsum"  # one running sum, in float64
_EXACT = frozenset(
    " ".join([_VIEWS, _MAKERS, _MOVES, _COMPARISONS, _MASKS, _ROUNDED_ONCE, _IN_ORDER]).split()
)


class NotReproducibleError(InvalidRequestError):
    """A converted model called a function whose bits may depend on the batch, the threads or the CPU."""


def _refusal(name: str, how: str = "") -> NotReproducibleError:
    what = f"{name.partition('.')[0]} {how}".strip()
    return NotReproducibleError(
        f"{what} may give other bits with another batch, number of threads or CPU, "
        "and Tilemul has no replacement for it; convert the model with reproducible=False"
    )


def _is_float(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def _has_floats(values: Any) -> bool:
    return any(map(_is_float, tree_leaves(values)))


def _gives_floats(*arguments: Any, dtype: torch.dtype | None = None, **_: Any) -> bool:
    return any(map(_is_float, arguments)) if dtype is None else dtype.is_floating_point


def _unscaled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps an addition to multiply by `alpha` first, since only some CPUs would fuse the two."""

    def add(a: Tensor, b: Tensor, scalar_alpha: float = 1, *, alpha: float = 1) -> Tensor:
        with unchecked():
            return function(a, b if alpha == 1 == scalar_alpha else b * (alpha * scalar_alpha))

    return add


_ADDITIONS = {"add": torch.add, "add_": Tensor.add_, "sub": torch.sub, "sub_": Tensor.sub_}

# The other operators that PyTorch may run on floats, if their arguments pass a test.
_ALLOWED_IF: dict[str, Callable[..., bool]] = {
    "arange": lambda *numbers, **_: all(float(each).is_integer() and abs(each) <= 2**24 for each in numbers),
    "index_put": lambda x, at, values, *accumulates: not any(accumulates),
    "rsub": lambda a, b, *alpha, **named: {*alpha, *named.values()} <= {1},
    "multinomial": lambda *_, **__: True,  # sampling is meant to vary
}


def _unlisted(operator: Any, *arguments: Any, **options: Any) -> Any:
    """Runs an operator that is in no other table, if it has only integers or its arguments are allowed."""
    name = operator.name().removeprefix("aten::")
    test = _ALLOWED_IF.get(name.partition(".")[0].removesuffix("_"))
    is_allowed = name.startswith("profiler::") or (test is not None and test(*arguments, **options))
    if is_allowed or not _has_floats((arguments, options)):
        with unchecked():
            result = operator(*arguments, **options)
        if is_allowed or not _has_floats(result):
            return result
    raise _refusal(name, "(as in dropout, which model.eval() turns off)" * name.startswith("bernoulli"))


def _replaced(name: str) -> Callable[..., Tensor]:
    packet, _, overload = name.partition(".")
    ours, theirs = REPLACEMENTS[name], getattr(getattr(torch.ops.aten, packet), overload or "default")
    keeps_integers = ours in KEEP_INTEGERS

    def kernel(*arguments: Any, **options: Any) -> Tensor:
        if keeps_integers and not _gives_floats(*arguments, **options):
            with unchecked():
                return theirs(*arguments, **options)
        try:
            if wants_gradient(arguments):
                steps = functools.partial(ours, **options), functools.partial(theirs, **options)
                return with_gradient(*steps, *arguments)
            return ours(*arguments, **options)
        except Unsupported as error:
            raise _refusal(name, str(error)) from None

    return kernel


def _in_place(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest, **options: x.copy_(kernel(x.clone() if x.requires_grad else x, *rest, **options))


def _kernels() -> dict[str, Any]:
    """What is registered for each operator. A composite one falls through to its parts."""
    composite = set(torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"))
    kernels: dict[str, Any] = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        spellings = {packet, packet.removesuffix("_"), f"{packet}.{overload or 'default'}"}
        is_composite = qualified in composite and not torch._C._dispatch_has_kernel_for_dispatch_key(
            qualified, "CPU"
        )
        if namespace == "aten" and (is_composite or not spellings.isdisjoint(_EXACT)):
            kernels[name] = torch.library.fallthrough_kernel
    kernels |= {
        f"{name}.{kind}": _unscaled(add) for name, add in _ADDITIONS.items() for kind in ("Tensor", "Scalar")
    }
    kernels |= {name: _replaced(name) for name in REPLACEMENTS}
    return kernels | {name: _in_place(kernels[plain]) for name, plain in IN_PLACE.items()}


KERNELS = _kernels()

_aten = torch.library.Library("aten", "IMPL", _KEY_NAME)
_others = torch.library.Library("_", "IMPL", _KEY_NAME)
for _name, _kernel in KERNELS.items():
    _aten.impl(_name, _kernel)
_others.fallback(_unlisted)
