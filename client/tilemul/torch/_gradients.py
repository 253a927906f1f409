"""Gradients of what Tilemul computes. The backward pass repeats each step in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_Step = Callable[..., torch.Tensor]


def wants_gradient(arguments: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in arguments)


def with_gradient(ours: _Step, theirs: _Step, *arguments: Any) -> torch.Tensor:
    """The result of `ours`, with the gradient of `theirs`."""
    result: torch.Tensor = _Recomputed.apply(ours, theirs, *arguments)
    return result


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ours: _Step, theirs: _Step, *arguments: Any) -> torch.Tensor:
        context.theirs = theirs
        context.others = [None if isinstance(each, torch.Tensor) else each for each in arguments]
        context.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in arguments))
        return ours(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        is_nested, needs = torch.is_grad_enabled(), context.needs_input_grad
        with torch.enable_grad():
            # Views of their own keep each gradient apart, where one argument is, or comes from, another.
            arguments = [
                other if saved is None else saved.view_as(saved)
                for saved, other in zip(context.saved_tensors, context.others, strict=True)
            ]
            result = context.theirs(*arguments)
        wanted = [each for each, is_needed in zip(arguments, needs[2:], strict=True) if is_needed]
        found = iter(
            torch.autograd.grad(result, wanted, gradients, create_graph=is_nested, allow_unused=True)
        )
        return tuple(next(found) if is_needed else None for is_needed in needs)
