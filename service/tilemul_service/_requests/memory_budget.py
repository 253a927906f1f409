"""Decides whether a body or a result lies in memory, which is faster, or in a mapped file."""

_SHARED_BYTES = 256 << 20
_ALWAYS_BYTES = 256 << 10


class MemoryBudget:
    """The memory that all requests share. Only the event loop uses it."""

    def __init__(self) -> None:
        self._free_bytes = _SHARED_BYTES

    def take(self, nbytes: int) -> bool:
        granted = nbytes <= max(self._free_bytes, _ALWAYS_BYTES)
        if granted:
            self._free_bytes -= nbytes
        return granted

    def give_back(self, nbytes: int) -> None:
        self._free_bytes += nbytes
