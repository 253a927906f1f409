"""Turns any exception into an error that a user may be shown."""

import logging
import traceback

from tilemul._contract.errors import Error, ServerError
from tilemul_service._process.logs import log


def explained(error: Exception, subject: str, subject_id: str) -> Error:
    """The error itself if it was written for users. Any other goes to the log, and the user is told where."""
    if isinstance(error, Error):
        return error
    trace = "".join(traceback.format_exception(error))
    log(logging.ERROR, "unexpected error", traceback=trace, **{f"{subject}_id": subject_id})
    return ServerError(
        f"the server failed ({type(error).__name__}); its log has more under {subject} {subject_id}"
    )
