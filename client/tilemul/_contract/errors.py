"""Every error that Tilemul raises, on either side of the wire.

Error
├── InvalidRequestError     422  shapes, types or options that do not fit together
│   ├── BadFileError        400  a body or file that cannot be read
│   └── ResultOverflowError 422  an exact integer result that its type cannot hold
├── UnauthorizedError       401
├── ForbiddenError          403
├── NotFoundError           404
├── ConflictError           409
│   └── JobCancelledError   409
├── ExpiredError            410
├── TooLargeError           413
├── BusyError               429
├── ServerError             500
│   ├── DamagedDataError    500  stored data no longer matches its checksum
│   ├── UnavailableError    503
│   ├── DeadlineError       504
│   └── StorageFullError    507
├── ConnectionFailedError        no reply came, so `status` is None
└── WaitTimeoutError             the job carries on
"""

import errno
from typing import ClassVar


class Error(Exception):
    """The base of all errors. Its text says what is wrong and what to do."""

    status: int | None = None
    """The HTTP status, or None where no server answered."""

    type: ClassVar[str] = "urn:tilemul:error"
    """The stable `type` of the RFC 9457 problem document."""

    def __init__(self, message: str, *, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        if status is not None:
            self.status = status


class InvalidRequestError(Error, ValueError):
    """The shapes, types or options do not fit together."""

    status, type = 422, "urn:tilemul:invalid-request"


class BadFileError(InvalidRequestError):
    """A body or file cannot be read as a matrix."""

    status, type = 400, "urn:tilemul:bad-file"


class ResultOverflowError(InvalidRequestError):
    """An exact integer result does not fit its type."""

    status, type = 422, "urn:tilemul:result-overflow"


class UnauthorizedError(Error):
    """The API key is missing or wrong."""

    status, type = 401, "urn:tilemul:unauthorized"


class ForbiddenError(Error):
    """The key is read-only; or a server without a key was reached by another user, name or page."""

    status, type = 403, "urn:tilemul:forbidden"


class NotFoundError(Error):
    """No such matrix, job or route."""

    status, type = 404, "urn:tilemul:not-found"


class ConflictError(Error):
    """The request does not fit the present state of a matrix or job."""

    status, type = 409, "urn:tilemul:conflict"


class JobCancelledError(ConflictError):
    """The job was cancelled, so it has no result."""

    status, type = 409, "urn:tilemul:job-cancelled"


class ExpiredError(Error):
    """The job's result is no longer kept."""

    status, type = 410, "urn:tilemul:expired"


class TooLargeError(Error):
    """A body, an operand or a result is past a limit."""

    status, type = 413, "urn:tilemul:too-large"


def refuse_if_out_of_memory(error: MemoryError | OSError) -> None:
    """Raises `TooLargeError` in place of a failure to allocate memory, or to map a file."""
    if isinstance(error, MemoryError) or error.errno == errno.ENOMEM:
        detail = f" ({error})" if str(error) else ""
        raise TooLargeError(
            f"this process has too little memory{detail}; take fewer rows at a time"
        ) from None


class BusyError(Error):
    """The queue is full. Try again after `retry_after` seconds."""

    status, type = 429, "urn:tilemul:busy"


class ServerError(Error):
    """The server failed, through no fault of the request."""

    status, type = 500, "urn:tilemul:server"


class DamagedDataError(ServerError):
    """Stored data no longer matches its checksum."""

    status, type = 500, "urn:tilemul:damaged-data"


class UnavailableError(ServerError):
    """The server is starting, stopping or without workers."""

    status, type = 503, "urn:tilemul:unavailable"


class DeadlineError(ServerError):
    """The job ran past its deadline."""

    status, type = 504, "urn:tilemul:deadline"


class StorageFullError(ServerError):
    """The server's disk or quota is full."""

    status, type = 507, "urn:tilemul:storage-full"


class ConnectionFailedError(Error, ConnectionError):
    """The server could not be reached, or fell silent."""

    type = "urn:tilemul:connection-failed"


class WaitTimeoutError(Error, TimeoutError):
    """A job did not finish within the caller's timeout. It carries on."""

    type = "urn:tilemul:wait-timeout"


_CLASSES = {
    each.type: each for each in globals().values() if isinstance(each, type) and issubclass(each, Error)
}
for _class in _CLASSES.values():
    _class.__module__ = "tilemul"  # so that tracebacks show the public names


def error_class(problem_type: str) -> type[Error]:
    """The class that a problem document's `type` names, or `Error` for one this release does not know."""
    return _CLASSES.get(problem_type, Error)
