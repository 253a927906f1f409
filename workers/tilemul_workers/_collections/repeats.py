"""The outcomes of recent writes, so that a request that is sent again is not done again."""

from collections.abc import Callable

from tilemul_workers._machine.locks import Lock

_MOST_KEPT = 1024


class Repeats:
    """Remembers, until a restart, how many rows each of a collection's latest keyed writes changed."""

    def __init__(self) -> None:
        self._outcomes: dict[bytes, tuple[Lock, list[int]]] = {}  # the oldest first
        self._lock = Lock()

    def once(self, key: bytes, write: Callable[[], int]) -> int:
        """Does the write, unless one with this key has succeeded. It waits for one that is under way."""
        with self._lock:
            writing, outcome = self._outcomes.setdefault(key, (Lock(), []))
            if len(self._outcomes) > _MOST_KEPT:
                del self._outcomes[next(iter(self._outcomes))]
        with writing:
            if not outcome:
                outcome.append(write())
            return outcome[0]
