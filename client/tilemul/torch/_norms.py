"""RMS norms that a model spells out in steps, as one call. They are known by their formula, not by name."""

import inspect
from typing import Any

import torch
from torch import Tensor

from tilemul.torch._forwards import Method, current
from tilemul.torch._operators import KERNELS

_FORMULA = "mul(mul(rsqrt(add(EPSILON, mean(pow(x, 2), -1, keepdim=True))), x), weight)"
_rms_norm = KERNELS["rms_norm"]
_CASTS = ("to", "type", "type_as", "float")


class _Term:
    """Stands for a float32 tensor, and spells what is done to it. To branch on it is an error."""

    dtype = torch.float32

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError

    def __getattr__(self, name: str) -> Any:
        if name not in ("pow", "mean", "rsqrt", *_CASTS):
            raise TypeError
        return lambda *arguments, **options: _term(name, self, *arguments, **options)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> "_Term":
        return _term(function.__name__, *arguments, **options or {})

    def __mul__(self, other: Any) -> "_Term":
        return _term("mul", *sorted([self, other], key=repr))

    def __add__(self, other: Any) -> "_Term":
        return _term("add", *sorted([self, other], key=repr))

    def __pow__(self, other: Any) -> "_Term":
        return _term("pow", self, other)


def _term(name: str, *arguments: Any, **options: Any) -> _Term:
    given = [*arguments[1:], *options.values()]
    if name in _CASTS and all(each is torch.float32 or isinstance(each, _Term) for each in given):
        return _Term(repr(arguments[0]))
    keywords = [repr(value) if key == "dim" else f"{key}={value!r}" for key, value in options.items()]
    return _Term(f"{name}({', '.join([*map(repr, arguments), *keywords])})")


class _StandIn:
    """Takes a module's place in its own `forward`, with only its weight, its epsilon and its methods."""

    def __init__(self, module: torch.nn.Module, epsilon_name: str) -> None:
        vars(self).update({"_module": module, "weight": _Term("weight"), epsilon_name: _Term("EPSILON")})

    def __getattr__(self, name: str) -> Any:
        if inspect.isfunction(method := getattr(getattr(self._module, name), "__func__", None)):
            return method.__get__(self)
        raise TypeError  # after an `AttributeError`, `hasattr` would say that the module lacks it


def _epsilon_name(module: torch.nn.Module) -> str | None:
    """The name of a module's only attribute that is a float."""
    names = [name for name, value in vars(module).items() if type(value) is float]
    return names[0] if len(names) == 1 else None


def is_rms_norm(module: torch.nn.Module) -> bool:
    if list(module._parameters) != ["weight"] or (name := _epsilon_name(module)) is None:
        return False
    try:
        return repr(type(module).forward(_StandIn(module, name), _Term("x"))) == _FORMULA
    except Exception:  # whatever it tried, an RMS norm does not
        return False


class RmsNorm(Method):
    """The `forward` of a module for which `is_rms_norm` holds."""

    _epsilon = ""

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if current.level < self.level:
            return self.enter(*arguments, **options)
        module, given = self.module, (*arguments, *options.values())
        weight = module._parameters.get("weight")
        name = self._epsilon = self._epsilon or _epsilon_name(module) or ""
        x = given[0] if name and len(given) == 1 else None  # another argument may change the formula
        if not isinstance(x, Tensor) or weight is None or (shape := weight.shape) != x.shape[-1:]:
            return self.__wrapped__(*arguments, **options)
        return _rms_norm(x, shape, weight, vars(module)[name])
