"""A `cached_property` that takes no lock, as Python's own since 3.12.

In 3.11, all instances share one lock. A child that is forked while another thread holds it would hang.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class cached_property(Generic[_T]):
    """Computes an attribute on first use. Threads that race may each compute it, and all get one value."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]  # for `help` and the like
        value: _T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
