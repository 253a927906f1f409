"""The sink seam: a dense result that is written a chunk at a time, and is never whole in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from tilemul._contract.dtypes import Array
from tilemul_workers._machine.threads import Task
from tilemul_workers._ops.outputs import Extent

Write = Callable[[Extent, Array], list[Task]]
"""Gives tasks for any threads, which write the scores of some whole chunks. A location's can be pickled."""


class Sink(ABC):
    """After `begin` comes either `commit`, or `revoke` and then `discard`."""

    chunks: tuple[int, int] | None = None
    """The rows and columns of its chunks, unless the plan may choose them."""

    @abstractmethod
    def begin(self, chunks: tuple[int, int], versions: list[str]) -> Write:
        """`versions` are those of the product's sources."""

    def has(self, extent: Extent) -> bool:
        """Whether an earlier attempt at this product has written the rectangle."""
        return False

    def commit(self) -> None:  # noqa: B027 - an array that is written in place has nothing to do
        """Makes the result appear."""

    def revoke(self, error: BaseException) -> bool:
        """Makes further writes fail. False if what was written is to stay, for another attempt."""
        return True

    def discard(self) -> None:  # noqa: B027 - as for `commit`
        """Removes what was written, once nothing writes any more."""
