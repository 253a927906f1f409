"""The parameters and the reply that every paged list shares."""

from typing import Annotated, Generic, TypeVar

from fastapi import Query
from pydantic import BaseModel, Field

_Item = TypeVar("_Item")

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items on the page.")]
AFTER = "The `next` of the page before."


class Page(BaseModel, Generic[_Item]):
    items: list[_Item]
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")
