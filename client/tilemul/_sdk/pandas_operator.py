"""Makes `frame @ stored` and `series @ stored` reach the stored matrix.

NumPy, SciPy and PyTorch each let a right operand take over `@`. pandas does so for its other operators,
through `__pandas_priority__`, but its `@` converts the operand to an array, which would download it. So
that one method is wrapped: it gives way to a stored matrix, and does as before for anything else.
"""

import functools
import sys
from typing import Any


@functools.cache
def take_matmul_from_pandas(stored: type) -> None:
    """Makes pandas' `@` give way to this class, now or once pandas is imported. It never imports it."""
    if not _wrap_operators(stored):
        sys.meta_path.insert(0, _ImportWatcher(stored))


class _ImportWatcher:
    """Wraps the operators if pandas is imported later, as its last modules load. It finds no module."""

    def __init__(self, stored: type) -> None:
        self._stored, self._done = stored, False

    def find_spec(self, name: str, *_: object) -> None:
        if not self._done and name.startswith("pandas."):
            self._done = _wrap_operators(self._stored)


def _wrap_operators(stored: type) -> bool:
    """Wraps pandas' operators. Returns False if it has not defined its classes yet."""
    members = getattr(sys.modules.get("pandas"), "__dict__", {})
    if not ("DataFrame" in members and "Series" in members):
        return False
    for kind in (members["DataFrame"], members["Series"]):
        kind.__matmul__ = _giving_way(kind.__matmul__, stored)
    return True


def _giving_way(matmul: Any, stored: type) -> Any:
    @functools.wraps(matmul)
    def wrapped(self: object, other: object) -> Any:
        return NotImplemented if isinstance(other, stored) else matmul(self, other)

    return wrapped
