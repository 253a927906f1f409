"""Counts the bytes that a store holds."""

from tilemul_workers._machine.locks import RLock


class Space:
    """The room of a store in memory, which has no quota. A data folder's is `Disk`."""

    def __init__(self) -> None:
        self.used_bytes = 0
        self._lock = RLock()  # the garbage collector may give bytes back at any moment

    def take(self, nbytes: int) -> None:
        """Counts bytes that are about to be stored. Raises `StorageFullError` if they do not fit."""
        self.count_existing(nbytes)

    def count_existing(self, nbytes: int) -> None:
        """Counts bytes that are stored already, in something other than a file of their own."""
        self.give_back(-nbytes)

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self.used_bytes -= nbytes

    def keep_free(self, owner: int, nbytes: int) -> None:
        """Asks that new data leave this much of a disk free, in place of what the owner asked before."""

    def settle(self) -> None:
        """Waits for the removals that were asked for so far. Memory is freed at once."""

    def restart_in_child(self) -> None:
        self._lock = RLock()
