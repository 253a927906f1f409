"""Matrices, jobs and errors as the server describes them, and as the SDK reads them back.

A job's JSON is also part of the stored format. Members that a later release adds are ignored.
"""

from datetime import datetime
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from tilemul._contract.dtypes import quantized_text
from tilemul._contract.errors import Error, error_class

JobState: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]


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


class MatrixRecord(BaseModel):
    """A stored matrix."""

    model_config = ConfigDict(frozen=True)

    id: str = Field(description="Names the content: equal matrices have equal ids.")
    name: str | None = Field(description="The name that it was reached by, or else its first.")
    names: list[str]
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    bits: int | None = Field(default=None, description="4 or 8 for quantized weights, and otherwise null.")
    group_size: int | None = Field(default=None, description="Weights to a scale; null for a whole row.")
    nbytes: int
    created: datetime
    notes: list[str] = Field(default=[], description="What was skipped in the uploaded file.")

    @property
    def type_text(self) -> str:
        return (
            quantized_text(self.bits, self.group_size) if self.bits else "sparse " * self.sparse + self.dtype
        )


class Output(BaseModel):
    """One array of a job's result."""

    shape: tuple[int, ...]
    dtype: str


class SparseOutput(Output):
    """A sparse matrix that is a job's result."""

    sparse: Literal[True]


class Streamed(BaseModel):
    """How far a product has come that reads or writes locations. Bytes are decoded, and of this attempt."""

    model_config = ConfigDict(frozen=True)

    tiles: int
    tiles_done: int
    read_bytes: int = 0
    written_bytes: int = 0


class JobRecord(BaseModel):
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
    outputs: dict[str, SparseOutput | Output] = Field(description="`result`, or `values` and `indices`.")
    a_id: str | None = Field(description="The content that `a` stood for when the job was accepted.")
    b_id: str | None
    a_name: str | None = Field(
        default=None, description="The name or location that `a` was given by. For an id, its only name then."
    )
    b_name: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    stored: MatrixRecord | None = Field(default=None, description="The result, if `store_as` was given.")
    out: str | None = Field(default=None, description="The location of the result, if one was given.")
    streamed: Streamed | None = Field(default=None, description="Its tiles and bytes, if it has a location.")

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.outputs.get("result"), SparseOutput)

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")
