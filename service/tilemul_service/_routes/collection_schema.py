"""The OpenAPI description of the collections' bodies, which their routes read and write themselves."""

from typing import Any

from tilemul._contract import collections as limits
from tilemul_service._http.negotiation import JSON, SAFETENSORS
from tilemul_service._routes.schema import BINARY, IDEMPOTENCY_KEY, NUMBER, closed_object, list_of

_Schema = dict[str, Any]

_ID = {
    "anyOf": [
        {"type": "string", "maxLength": limits.MAX_ID_BYTES},
        {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
    ]
}
_IDS = list_of(_ID) | {"maxItems": limits.MAX_CALL_ROWS}
_VECTOR = list_of({"type": ["number", "boolean"]})
_WHERE = {
    "type": "object",
    "description": "Maps fields to values, or to `$eq $ne $gt $gte $lt $lte $in $nin $exists`. "
    "`$and` and `$or` take lists of filters, and `$not` takes one.",
}
_EXAMPLE_WHERE = {"tenant": "x", "year": {"$gte": 2020}}


def _or_null(schema: _Schema) -> _Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _one_or_each(schema: _Schema, description: str) -> _Schema:
    return {"anyOf": [schema, list_of(schema)], "description": description}


def _request(
    required: _Schema, optional: _Schema, example: _Schema, *, may_be_empty: bool = False
) -> _Schema:
    members = required | {name: _or_null(schema) for name, schema in optional.items()}
    body = closed_object(members, list(required), "Null stands for a member's default.")
    return {
        "requestBody": {
            "required": not may_be_empty,
            "description": "A JSON object, or safetensors with the object in `__metadata__.options`, and "
            "any of `ids`, `vectors`, `metadata` and `queries` as tensors.",
            "content": {JSON: {"schema": body, "example": example}, SAFETENSORS: BINARY},
        }
    }


def _reply(members: _Schema, description: str) -> dict[int | str, _Schema]:
    body = closed_object(members, list(members), description)
    forms = {JSON: {"schema": body}, SAFETENSORS: BINARY}
    return {200: {"description": "In the request's form. `Accept` overrides.", "content": forms}}


_SETTINGS = limits.CollectionSettings.model_json_schema()["properties"]
CREATE = _request(
    {"dim": _SETTINGS["dim"]},
    {name: _SETTINGS[name] for name in ("metric", "dtype")},
    {"dim": 2, "metric": "cosine"},
) | {"parameters": [IDEMPOTENCY_KEY | {"description": "A repeat with this key is a 201 too."}]}
UPSERT = _request(
    {"ids": _IDS | {"uniqueItems": True}, "vectors": list_of(_VECTOR)},
    {"metadata": list_of({"type": ["object", "null"]})},
    {"ids": ["a", "b"], "vectors": [[1, 0], [0, 1]], "metadata": [{"tenant": "x", "year": 2024}, {}]},
)
SEARCH = _request(
    {"queries": _one_or_each(_VECTOR, "One vector, or a list of them.")},
    {
        "k": {"type": "integer", "minimum": 1, "default": 10},
        "where": _WHERE,
        "threshold": {"type": "number", "description": "Keep only scores at least this good."},
        "exclude": _one_or_each(_IDS, "Ids to leave out: a list for each query, when there is a list."),
        "with_metadata": {"type": "boolean", "default": True},
    },
    {"queries": [1, 0], "k": 5, "where": _EXAMPLE_WHERE},
)
DELETE = _request({}, {"ids": _IDS, "where": _WHERE | {"minProperties": 1}}, {"ids": ["b"]})
GET = _request({"ids": _IDS}, {}, {"ids": ["a"]})
COUNT = _request({}, {"where": _WHERE}, {"where": _EXAMPLE_WHERE}, may_be_empty=True)
_LIMIT = {"type": "integer", "minimum": 1, "maximum": limits.MAX_CALL_ROWS}
PAGE = _request(
    {},
    {
        "where": _WHERE,
        "after": {"type": "string", "description": "The `next` of the page before."},
        "limit": _LIMIT | {"default": limits.DEFAULT_PAGE_ROWS},
    },
    {"limit": 100},
    may_be_empty=True,
)
MATRIX = _request({}, {"name": {"type": "string"}, "where": _WHERE}, {"name": "corpus"}, may_be_empty=True)

_METADATA = list_of({"type": "object"})
HITS = _reply(
    {
        "ids": _one_or_each(list_of(_ID), "Best first."),
        "scores": _one_or_each(list_of(NUMBER), "The score of each."),
        "metadata": _or_null(_one_or_each(_METADATA, "Null unless `with_metadata`.")),
    },
    "A list of hits for one vector, and a list of those for a list of vectors.",
)
ROWS = _reply(
    {
        "ids": list_of(_ID),
        "vectors": list_of(_VECTOR),
        "metadata": _METADATA,
        "next": {"type": ["string", "null"], "description": "Pass it as `after`; null on the last page."},
    },
    "Some rows.",
)
