"""An error as an RFC 9457 problem document: the form in which it is sent, and kept with a failed job."""

import logging
import traceback
from typing import Self

from pydantic import BaseModel, Field

from tilemul._contract.errors import Error, ServerError, error_class
from tilemul_service._process.logs import log


class Problem(BaseModel):
    """What went wrong (RFC 9457)."""

    type: str = Field(description="Stable: programs should decide by it.", examples=["urn:tilemul:not-found"])
    title: str
    status: int
    detail: str = Field(description="What is wrong and what to do.")

    @classmethod
    def of(cls, error: Error) -> Self:
        title = error.type.rpartition(":")[2].replace("-", " ").capitalize()
        detail = str(error).encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair
        return cls(type=error.type, title=title, status=error.status or 500, detail=detail)

    def as_error(self) -> Error:
        return error_class(self.type)(self.detail, status=self.status)


def explained(error: Exception, subject: str, subject_id: str) -> Error:
    """The error itself if it was written for users. Any other goes to the log, and the user is told where."""
    if isinstance(error, Error):
        return error
    trace = "".join(traceback.format_exception(error))
    log(logging.ERROR, "unexpected error", traceback=trace, **{f"{subject}_id": subject_id})
    return ServerError(
        f"the server failed ({type(error).__name__}); its log has more under {subject} {subject_id}"
    )
