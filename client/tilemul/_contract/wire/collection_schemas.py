"""The members of each request's body at `/v1/collections/{name}`, for the decoder and for OpenAPI.

A body is a JSON object, or safetensors with the object in `__metadata__.options`. There `vectors` and
`queries` are tensors, and `ids` and `metadata` may be: U8 text with one JSON value on each line, which is
read without holding the GIL for long. `ids` may also be a vector of integers. Null means the default.
"""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from tilemul._contract import collections as checks
from tilemul._contract.collections import CollectionSettings, Id

_Ids = Annotated[list[Id], Field(max_length=checks.MAX_CALL_ROWS)]
_Text = Annotated[str, Field(max_length=checks.MAX_QUERY_CHARACTERS)]
_Where = Annotated[
    dict[str, Any] | None,
    Field(
        description="Maps fields to values, or to `$eq $ne $gt $gte $lt $lte $in $nin $exists $contains "
        "$prefix`. The field `$id` is the row's id. "
        "`$and` and `$or` take lists of filters, and `$not` takes one."
    ),
]


_DType = Annotated[
    str | None,
    Field(description="The type that the numbers were rounded for. If that lost digits, it is a 409."),
]


class _Body(BaseModel, extra="forbid", defer_build=True):
    """Names a body's members. The functions of `collection_decoding` check their values."""


class CreateBody(CollectionSettings, defer_build=True):
    may_change: bool = Field(
        True, strict=True, description="Whether a collection that exists without a text field gains this one."
    )


class UpsertBody(_Body):
    ids: _Ids
    vectors: list[list[float | bool]] | None = Field(
        None, description="Needed if the collection has a `dim`."
    )
    metadata: list[dict[str, Any] | None] | None = None
    dtype: _DType = None


class SearchBody(_Body):
    queries: list[float | bool] | list[list[float | bool]] | None = Field(
        None, description="A vector, or a list of them."
    )
    text: _Text | list[_Text] | None = Field(
        None,
        description="Keywords, or a text for each query. With `queries` too, the two rankings are fused.",
    )
    k: int | None = Field(10, ge=1)
    where: _Where = None
    threshold: float | None = Field(None, description="Keep only scores at least this good.")
    exclude: _Ids | list[_Ids] | None = Field(None, description="Ids to leave out: a list for each query.")
    group_by: str | None = Field(
        None,
        min_length=1,
        max_length=checks.MAX_FIELD_CHARACTERS,
        description="Find the k best values of this field, each with its best rows.",
    )
    group_size: int | None = Field(1, ge=1, le=checks.MAX_GROUP_SIZE, description="Rows for each value.")
    offset: int | None = Field(0, ge=0, le=checks.MAX_OFFSET, description="Skip so many hits, or groups.")
    with_metadata: bool | None = True
    with_vectors: bool | None = False
    dtype: _DType = None


class DeleteBody(_Body):
    ids: _Ids | None = Field(None, description="With `where` too, the rows among these that match.")
    where: _Where = None


class UpdateBody(DeleteBody):
    set: dict[str, Any] | None = Field(None, description="Fields to add or replace, with their values.")
    unset: list[str] | None = Field(None, description="Fields to remove.")


class GetBody(_Body):
    ids: _Ids


class CountBody(_Body):
    where: _Where = None


class PageBody(CountBody):
    after: str | None = Field(None, description="The `next` of the page before.")
    limit: int | None = Field(checks.DEFAULT_PAGE_ROWS, ge=1, le=checks.MAX_CALL_ROWS)


class MatrixBody(CountBody):
    name: str | None = None
