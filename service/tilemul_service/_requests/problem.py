"""Turns any exception into an error that a user may be shown."""

import errno
import logging
import traceback

from tilemul._contract.errors import Error, ServerError, UnavailableError
from tilemul_service._logs import log


def explained(error: Exception, subject: str, subject_id: str) -> Error:
    """The error itself if it was written for users. Any other goes to the log, and the user is told where."""
    if isinstance(error, Error):
        return error
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        log(logging.WARNING, "no file descriptor is free; raise `ulimit -n`", **{f"{subject}_id": subject_id})
        return UnavailableError("the server has too many files open; try again later", retry_after=1)
    trace = "".join(traceback.format_exception(error))
    log(logging.ERROR, "unexpected error", traceback=trace, **{f"{subject}_id": subject_id})
    return ServerError(
        f"the server failed ({type(error).__name__}); its log has more under {subject} {subject_id}"
    )
