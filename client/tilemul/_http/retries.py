"""When to send a request again.

Every request of the SDK may be repeated: matrices are named by their content, a product has no
effect but its result, and whatever can become a job carries an Idempotency-Key.
"""

import random
import time

from tilemul._contract.errors import BusyError, ConnectionFailedError, Error, UnavailableError
from tilemul._http.transport import SilenceError

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0

_jitter = random.SystemRandom()  # differs between forked processes, and leaves the caller's seed alone


class Backoff:
    """One request's failures in a row.

    A patient request concerns a job, which outlives a restart of the server: it is repeated for as
    long as `timeout` allows silence, however many tries that makes.
    """

    def __init__(self, retries: int, timeout: float | None, *, patient: bool = False) -> None:
        self._retries, self._patient = retries, patient and retries > 0
        self._timeout = timeout or float("inf")
        self._failures, self._first_failure = 0, 0.0

    def reset(self) -> None:
        self._failures = 0

    def pause_after(self, error: Error) -> float | None:
        """How long to wait before the next try, or None to give up."""
        if isinstance(error, SilenceError):  # the caller's timeout is spent already
            return None
        if not isinstance(error, ConnectionFailedError | BusyError | UnavailableError):
            return None
        if not self._failures:
            self._first_failure = time.monotonic()
        longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 16), _LONGEST_PAUSE_SECONDS)
        pause = (error.retry_after or 0) + _jitter.uniform(longest / 2, longest)
        self._failures += 1
        if self._patient:
            return pause if time.monotonic() - self._first_failure < self._timeout else None
        allowed = self._failures <= self._retries and (error.retry_after or 0) <= self._timeout
        return pause if allowed else None
