"""When to send a request again.

Every request of the SDK may be repeated: matrices are named by their content, a product has no
effect but its result, and whatever can become a job carries an Idempotency-Key.
"""

import math
import random
import time

from tilemul._contract.errors import BusyError, ConnectionFailedError, Error, UnavailableError
from tilemul._http.transport import SilenceError

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0

_jitter = random.SystemRandom()  # differs between forked processes, and leaves the caller's seed alone


class Backoff:
    """Counts one request's failures in a row, and chooses the pause after each.

    A patient request concerns a job, which outlives a restart of the server: it is repeated for as
    long as `timeout` allows silence, however many tries that makes.
    """

    def __init__(self, retries: int, timeout: float | None, *, patient: bool = False) -> None:
        self._retries, self._patient = retries, patient and retries > 0
        self._timeout = timeout or math.inf
        self._failures, self._failing_since = 0, 0.0

    def reset(self) -> None:
        self._failures = 0

    def pause_after(self, error: Error) -> float | None:
        """How long to wait before the next try, or None to give up."""
        if not isinstance(error, ConnectionFailedError | BusyError | UnavailableError):
            return None
        silent_seconds = error.seconds if isinstance(error, SilenceError) else 0
        if not self._failures:
            self._failing_since = time.monotonic() - silent_seconds
        longest = min(_FIRST_PAUSE_SECONDS * 2 ** min(self._failures, 16), _LONGEST_PAUSE_SECONDS)
        asked_seconds = error.retry_after or 0
        self._failures += 1
        if asked_seconds > self._timeout or silent_seconds >= self._timeout:
            return None
        if self._failures > self._retries and not self._patient:
            return None
        if (self._patient or silent_seconds) and time.monotonic() - self._failing_since >= self._timeout:
            return None
        return asked_seconds + _jitter.uniform(longest / 2, longest)
