"""Turns a refusal, or a reply that is not Tilemul's, into one of our errors."""

import contextlib
import email.utils
import json
import math
import time
from collections.abc import Mapping
from datetime import UTC

from tilemul._contract import errors as _errors
from tilemul._contract.errors import Error, error_class

# For replies that a proxy made, which carry no problem document.
_CLASS_OF_STATUS: dict[int, type[Error]] = {
    401: _errors.UnauthorizedError,
    403: _errors.ForbiddenError,
    413: _errors.TooLargeError,
    429: _errors.BusyError,
    500: _errors.ServerError,
    502: _errors.UnavailableError,
    503: _errors.UnavailableError,
    504: _errors.UnavailableError,
}


def reply_error(url: str, status: int, headers: Mapping[str, str], body: bytes) -> Error:
    """The error for a reply that is not the one asked for. `body` may be only its start."""
    retry_after = _seconds_until(headers.get("retry-after", ""))
    with contextlib.suppress(ValueError, KeyError, TypeError):
        problem = json.loads(body)
        kind = error_class(problem["type"])
        return kind(problem["detail"], status=problem["status"], retry_after=retry_after)
    if 300 <= status < 400 and "location" in headers:
        advice = f"give the client the URL that it moved to, {headers['location'][:200]!r}"
    elif (encoding := headers.get("content-encoding", "identity")) != "identity":
        advice = f"a proxy compressed the reply with {encoding[:20]!r}, though the client asked it not to"
    else:
        said = body[:100].decode(errors="replace")
        advice = f"a proxy may have answered, or this is no Tilemul server: {said!r}"
    kind = _CLASS_OF_STATUS.get(status, Error)
    return kind(f"{url} answered with status {status}; {advice}", status=status, retry_after=retry_after)


def _seconds_until(retry_after: str) -> float | None:
    """The header is a number of seconds, or a date. HTTP's dates are in UTC, even with no zone."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            date = email.utils.parsedate_to_datetime(retry_after)
        except (ValueError, OverflowError):
            return None
        seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return max(seconds, 0.0) if math.isfinite(seconds) else None
