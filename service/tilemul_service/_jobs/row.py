"""A job as the database keeps it: the `Job` that users see, and what only the server needs."""

from typing import Self

from pydantic import BaseModel, ConfigDict

from tilemul._contract.records import JobRecord


class Submission(BaseModel):
    """How a job was asked for."""

    model_config = ConfigDict(frozen=True)

    idempotency_key: str | None
    fingerprint: str | None  # of the whole request, where there is a key
    in_json: bool  # then its result is JSON too, unless another form is asked for
    by_read_key: bool = False


class JobRow(BaseModel):
    """A job's row in the database. Its JSON is part of the stored format."""

    model_config = ConfigDict(frozen=True)

    job: JobRecord
    submission: Submission
    request_digest: str
    is_short: bool
    attempts: int = 0  # runs that began since the last orderly stop
    result_digest: str | None = None

    def with_job(self, **changes: object) -> Self:
        return self.model_copy(update={"job": self.job.model_copy(update=changes)})

    @property
    def stored_ids(self) -> list[str]:
        return [id for id in (self.job.a_id, self.job.b_id) if id is not None]
