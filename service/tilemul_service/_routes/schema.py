"""The parts of the OpenAPI document that FastAPI cannot infer, because those routes read their own bodies.

They are derived from the models that name those bodies' members.
"""

from typing import Any, Literal, Union

from pydantic import BaseModel, Field, NonNegativeInt, RootModel, TypeAdapter

from tilemul._contract.collections import Id
from tilemul._contract.dtypes import DTYPES
from tilemul._contract.file_options import FileOptions
from tilemul._contract.options import Options
from tilemul._contract.records import MatrixRecord, Problem
from tilemul_service._http import problems
from tilemul_service._http.negotiation import JSON, NPY, SAFETENSORS

_Schema = dict[str, Any]


_Number = float | bool | Literal["NaN", "Infinity", "-Infinity"]
_STORED = {"type": "string", "description": "The name or id of a stored matrix."}
BINARY = {"schema": {"type": "string", "format": "binary"}}

COMPONENTS: _Schema = {}
"""The schemas that the fragments below refer to, by name."""


class Numbers(RootModel[Union[_Number, "list[Numbers]"]]):
    """A number, or nested lists of them."""


class Array(BaseModel, extra="forbid"):
    """An array. With `indices` and `indptr` it is sparse, in compressed rows."""

    shape: list[NonNegativeInt] | None = None
    dtype: str | None = Field(None, json_schema_extra={"enum": [*DTYPES, None]})
    data: Numbers
    indices: list[NonNegativeInt] = []
    indptr: list[NonNegativeInt] = []


class TopK(BaseModel, extra="forbid"):
    """The best of each row."""

    values: Array
    indices: Array


class Hits(BaseModel, extra="forbid"):
    """Best first: a list for one query, and a list of those for several."""

    ids: list[Id] | list[list[Id]]
    scores: list[_Number] | list[list[_Number]]
    metadata: list[dict[str, Any]] | list[list[dict[str, Any]]] | None
    vectors: list[list[float]] | list[list[list[float]]] | None = Field(
        None, description="With `with_vectors`."
    )


class Rows(BaseModel, extra="forbid"):
    """Some rows of a collection."""

    ids: list[Id]
    vectors: list[list[float]]
    metadata: list[dict[str, Any]]
    next: str | None = Field(description="Pass it as `after`; null on the last page.")


class NameBody(BaseModel, extra="forbid"):
    id: str = Field(description="The content to name.")


def json_form(kind: Any, **details: Any) -> _Schema:
    """The JSON entry of a `content` object, for a value of this type. Its models join `COMPONENTS`."""
    return {JSON: {"schema": _schema(kind), **details}}


def _schema(kind: Any) -> _Schema:
    schema = TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")
    COMPONENTS.update(schema.pop("$defs", {}))
    return schema


COMPONENTS["Problem"] = _schema(Problem)
_PROBLEM = {problems.MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
PROBLEMS: dict[int | str, _Schema] = {
    status: {"description": description, "content": _PROBLEM}
    for status, description in (("4XX", "The request cannot be served."), ("5XX", "The server cannot serve."))
}
PUBLIC: _Schema = {"security": []}


def _arrays(description: str, kind: Any) -> _Schema:
    return {"description": description, "content": json_form(kind) | {NPY: BINARY, SAFETENSORS: BINARY}}


ARRAYS = _arrays("JSON for a JSON request, and otherwise binary. `Accept` overrides.", Array | TopK)
DOWNLOAD: dict[int | str, _Schema] = {
    200: _arrays("The whole, in the form that `Accept` asks for.", Array | TopK | MatrixRecord),
    206: {"description": "The part that `Range` asks for.", "content": {"*/*": BINARY}},
}
_JOB = {"type": "string", "contentMediaType": JSON, "contentSchema": {"$ref": "#/components/schemas/Job"}}
_EVENT = {"type": "object", "properties": {"event": {"const": "job"}, "data": _JOB}}
EVENTS: dict[int | str, _Schema] = {200: {"content": {"text/event-stream": {"schema": _EVENT}}}}
TRACE: dict[int | str, _Schema] = {
    200: {"content": {JSON: {"schema": {"type": "object", "properties": {"traceEvents": {"type": "array"}}}}}}
}

FILE_REQUEST: _Schema = {
    "requestBody": {
        "content": {
            "application/octet-stream": BINARY,
            "text/csv": {"schema": {"type": "string"}, "example": "1,2\n3,4\n"},
            **json_form(list[Numbers] | Array, example=[[1, 2], [3, 4]]),
        }
    }
}
ROWS_REQUEST: _Schema = {
    "requestBody": {
        "required": True,
        "content": json_form(list[NonNegativeInt], example=[0, 1]) | {"application/octet-stream": BINARY},
    }
}
NAME_REQUEST: _Schema = {"requestBody": {"required": True, "content": json_form(NameBody)}}


def collection_request(model: type[BaseModel], **example: Any) -> _Schema:
    tensors = [
        f"`{name}`" for name in ("ids", "vectors", "metadata", "queries") if name in model.model_fields
    ]
    binary = (
        f", or safetensors with the object in `__metadata__.options`. Tensors may hold {', '.join(tensors)}"
    )
    body = {
        "required": any(field.is_required() for field in model.model_fields.values()),
        "description": f"A JSON object{binary if tensors else ''}. Null stands for a member's default.",
        "content": json_form(model, example=example) | ({SAFETENSORS: BINARY} if tensors else {}),
    }
    return {"requestBody": body}


def collection_reply(model: type[BaseModel]) -> dict[int | str, _Schema]:
    forms = json_form(model) | {SAFETENSORS: BINARY}
    return {200: {"description": "In the request's form. `Accept` overrides.", "content": forms}}


def _header(name: str, description: str) -> _Schema:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


PREFER = _header("Prefer", "`respond-async, wait=N`: a product that takes over N seconds becomes a job.")
IDEMPOTENCY_KEY = _header("Idempotency-Key", "A repeat of a request with this key gives the first one's job.")


def _in_query(name: str, member: _Schema) -> _Schema:
    """Describes a body's member as a query parameter, which has no null or default, and lists as JSON."""
    choices = [choice for choice in member.get("anyOf", [member]) if choice.get("type") != "null"]
    plain = {
        key: value for key, value in choices[0].items() if key not in ("default", "title", "description")
    }
    is_scalar = len(choices) == 1 and plain.get("type") in ("string", "integer", "boolean")
    form = {"schema": plain} if is_scalar else {"content": {JSON: {"schema": {"anyOf": choices}}}}
    return {"name": name, "in": "query", "description": member.get("description", ""), **form}


def _request(
    operands: str, options: type[BaseModel], example: _Schema, headers: tuple[_Schema, ...], binary: str
) -> _Schema:
    members = options.model_json_schema()["properties"]
    in_query = dict.fromkeys(operands, _STORED) | FileOptions.model_json_schema()["properties"] | members
    operand = {"anyOf": [_STORED, *_schema(list[Numbers] | Array)["anyOf"]]}
    in_body = dict.fromkeys(operands, operand) | members
    body = {"type": "object", "additionalProperties": False, "properties": in_body}
    return {
        "parameters": [*(_in_query(name, member) for name, member in in_query.items()), *headers],
        "requestBody": {
            "description": f"A JSON object, or {binary}.",
            "content": {JSON: {"schema": body, "example": example}, "application/octet-stream": BINARY},
        },
    }


def product_request(*headers: _Schema) -> _Schema:
    binary = (
        "the file of the operand that the query leaves out, or safetensors with the tensors `a` and `b` and "
        "JSON options in `__metadata__.options`"
    )
    return _request("ab", Options, {"a": [[1, 2]], "b": [[3], [4]]}, headers, binary)


def layout_request(options: type[BaseModel]) -> _Schema:
    packs = "tile" in options.model_fields
    example = {"x": [[1, 2, 3]], "tile": [1, 2]} if packs else {"x": [[[[1, 2]], [[3, 0]]]], "shape": [1, 3]}
    return _request("x", options, example, (), "the file of `x`")
