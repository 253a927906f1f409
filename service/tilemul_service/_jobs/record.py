"""What is known of a job: the part that users see, and the part that only the server needs."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from tilemul._contract.records import JobState
from tilemul_service._requests.problem import Problem
from tilemul_service._store.matrices import Matrix


class Output(BaseModel):
    shape: tuple[int, ...]
    dtype: str


class Job(BaseModel):
    """A product that the server has promised to finish."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)

    id: str
    state: JobState = "queued"
    progress: float = Field(default=0, description="From 0 to 1.")
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None
    expires: datetime | None = Field(
        default=None, description="When the result goes; null if there is none to fetch."
    )
    error: Problem | None = None
    outputs: dict[str, Output] = Field(description="`result`, or `values` and `indices`.")
    a_id: str | None = Field(description="The content that `a` stood for when the job was accepted.")
    b_id: str | None
    a_name: str | None = Field(
        default=None, description="The name that `a` was given by. For an id, its only name at that time."
    )
    b_name: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    stored: Matrix | None = Field(default=None, description="The result, if `store_as` was given.")


class Submission(BaseModel):
    """How a job was asked for."""

    model_config = ConfigDict(frozen=True)

    idempotency_key: str | None
    fingerprint: str | None  # of the whole request, where there is a key
    in_json: bool  # then its result is JSON too, unless another form is asked for


class Record(BaseModel):
    """A job's row in the database. Its JSON is part of the stored format."""

    model_config = ConfigDict(frozen=True)

    job: Job
    submission: Submission
    request_digest: str
    is_short: bool
    attempts: int = 0  # runs that began since the last orderly stop
    result_digest: str | None = None

    def with_job(self, **changes: object) -> "Record":
        return self.model_copy(update={"job": self.job.model_copy(update=changes)})

    @property
    def stored_ids(self) -> list[str]:
        return [id for id in (self.job.a_id, self.job.b_id) if id is not None]
