"""What `convert` puts in place of each module's `forward`, and of a few other methods."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode

from tilemul._contract.errors import InvalidRequestError
from tilemul.torch._library import share_threads
from tilemul.torch._operators import reproducibly
from tilemul.torch._quantized import dequantized


class _Depth(threading.local):
    """Whether this thread is within a converted model: 0 if not, 1 if it is, and 2 in a reproducible one."""

    level = 0


current = _Depth()


class Method:
    """A module's method, which runs on the shared threads and, if asked, reproducibly.

    It is an attribute of the module, and is copied and pickled with it. The module's class stays as it was.
    """

    def __init__(self, module: torch.nn.Module, name: str, replaced: Any, reproducible: bool) -> None:
        """`replaced` is the attribute that the module itself had under that name, if any."""
        self.module, self.name, self.replaced, self.level = module, name, replaced, 1 + reproducible
        self.__wrapped__: Callable[..., Any] = replaced or _bound(module, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name, self.replaced, self.level == 2)

    def __getattr__(self, name: str) -> Any:
        """Forwards attributes such as `__name__` and `__func__`, for code that inspects methods."""
        if name in ("__wrapped__", "__deepcopy__", "__setstate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if current.level < self.level:
            return self.enter(*arguments, **options)
        return self.__wrapped__(*arguments, **options)

    def enter(self, /, *arguments: Any, **options: Any) -> Any:
        """Makes a call that comes from outside the model."""
        _expect_plain_call()
        share_threads()
        outer = current.level
        try:
            current.level = self.level
            if self.level == 1:
                return self(*arguments, **options)
            with reproducibly():
                return self(*arguments, **options)
        finally:
            current.level = outer


class Unfused(Method):
    """The `forward` of PyTorch's transformer layers, kept off fused kernels that skip linear layers."""

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        with BaseTorchFunctionMode():  # under any mode they take the plain way
            return super().__call__(*arguments, **options)


class SavePretrained(Method):
    """The `save_pretrained` of a `transformers` model, which writes quantized weights as floats."""

    def __call__(self, /, *arguments: Any, state_dict: Any = None, **options: Any) -> Any:
        plain, _ = dequantized(self.module.state_dict() if state_dict is None else state_dict)
        return self.__wrapped__(*arguments, state_dict=plain, **options)


def _bound(module: torch.nn.Module, name: str) -> Any:
    """The class's own method, whatever attribute of that name the module has."""
    method = inspect.getattr_static(type(module), name)
    return method.__get__(module, type(module)) if hasattr(method, "__get__") else method


def _expect_plain_call() -> None:
    """Refuses tracing and transforms, which would take what Tilemul computes for a constant."""
    for is_active, what in (
        (torch.compiler.is_compiling(), "compiled or exported"),
        (torch._C._is_tracing(), "traced"),
        (forward_ad._current_level >= 0, "differentiated in forward mode"),
        (torch._C._are_functorch_transforms_active(), "transformed by torch.func"),
    ):
        if is_active:
            raise InvalidRequestError(f"a converted model cannot be {what}; use one that was not converted")
