"""Matrices and jobs as the server describes them. Members that a later release adds are ignored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from tilemul._contract.dtypes import DType, supported_dtype

JobState: TypeAlias = Literal["queued", "running", "succeeded", "failed", "cancelled"]


@dataclass(frozen=True)
class MatrixRecord:
    id: str
    name: str | None
    shape: tuple[int, ...]
    dtype: DType
    sparse: bool
    nbytes: int
    notes: tuple[str, ...]
    document: Mapping[str, Any]

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> Self:
        return cls(
            id=document["id"],
            name=document["name"],
            shape=tuple(document["shape"]),
            dtype=supported_dtype(document["dtype"]),
            sparse=document["sparse"],
            nbytes=document["nbytes"],
            notes=tuple(document["notes"]),
            document=document,
        )


@dataclass(frozen=True)
class JobRecord:
    id: str
    state: JobState
    progress: float
    problem: Mapping[str, Any] | None
    stored: MatrixRecord | None
    document: Mapping[str, Any]

    @classmethod
    def of(cls, document: Mapping[str, Any]) -> Self:
        stored = document["stored"] and MatrixRecord.of(document["stored"])
        return cls(
            document["id"], document["state"], document["progress"], document["error"], stored, document
        )

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")
