"""The parts of the OpenAPI document that FastAPI cannot infer, because those routes read their own bodies.

Options come from the same models that check them.
"""

from typing import Any

from pydantic import BaseModel

from tilemul._contract.dtypes import DTYPES
from tilemul._contract.file_options import FileOptions
from tilemul._contract.options import Options
from tilemul._contract.records import Problem
from tilemul._contract.wire.json_arrays import NON_FINITE
from tilemul_service._http import problems
from tilemul_service._http.negotiation import JSON, NPY, SAFETENSORS

_Schema = dict[str, Any]


def _ref(name: str) -> _Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def list_of(items: _Schema) -> _Schema:
    return {"type": "array", "items": items}


def closed_object(properties: _Schema, required: list[str], description: str) -> _Schema:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"description": description, "properties": properties, "required": required}


_SIZES = list_of({"type": "integer", "minimum": 0})
NUMBER = {"anyOf": [{"type": ["number", "boolean"]}, {"enum": list(NON_FINITE)}]}
_STORED = {"type": "string", "description": "The name or id of a stored matrix."}
BINARY = {"schema": {"type": "string", "format": "binary"}}

COMPONENTS: _Schema = {
    "Numbers": {
        "description": "A number, or nested lists of them.",
        "anyOf": [NUMBER, list_of(_ref("Numbers"))],
    },
    "Array": closed_object(
        {
            "shape": _SIZES,
            "dtype": {"enum": list(DTYPES)},
            "data": _ref("Numbers"),
            "indices": _SIZES,
            "indptr": _SIZES,
        },
        ["data"],
        "An array. With `indices` and `indptr` it is sparse, in compressed rows.",
    ),
    "TopK": closed_object(
        {"values": _ref("Array"), "indices": _ref("Array")}, ["values", "indices"], "The best of each row."
    ),
    "Operand": {"anyOf": [_STORED, list_of(_ref("Numbers")), _ref("Array")]},
    "Problem": Problem.model_json_schema(),
}

PROBLEMS: dict[int | str, _Schema] = {
    status: {"description": description, "content": {problems.MEDIA_TYPE: {"schema": _ref("Problem")}}}
    for status, description in (("4XX", "The request cannot be served."), ("5XX", "The server cannot serve."))
}
PUBLIC: _Schema = {"security": []}


def _arrays(description: str, *json_forms: str) -> _Schema:
    forms = {JSON: {"schema": {"anyOf": list(map(_ref, json_forms))}}, NPY: BINARY, SAFETENSORS: BINARY}
    return {"description": description, "content": forms}


ARRAYS = _arrays("JSON for a JSON request, and otherwise binary. `Accept` overrides.", "Array", "TopK")
DOWNLOAD: dict[int | str, _Schema] = {
    200: _arrays("The whole, in the form that `Accept` asks for.", "Array", "TopK", "Matrix"),
    206: {"description": "The part that `Range` asks for.", "content": {"*/*": BINARY}},
}
_EVENT = closed_object(
    {
        "event": {"const": "job"},
        "data": {"type": "string", "contentMediaType": JSON, "contentSchema": _ref("Job")},
    },
    [],
    "One event.",
)
EVENTS: dict[int | str, _Schema] = {200: {"content": {"text/event-stream": {"schema": _EVENT}}}}
TRACE: dict[int | str, _Schema] = {
    200: {"content": {JSON: {"schema": {"type": "object", "properties": {"traceEvents": {"type": "array"}}}}}}
}

FILE_REQUEST: _Schema = {
    "requestBody": {
        "content": {
            "application/octet-stream": BINARY,
            "text/csv": {"schema": {"type": "string"}, "example": "1,2\n3,4\n"},
            JSON: {
                "schema": {"anyOf": [list_of(_ref("Numbers")), _ref("Array")]},
                "example": [[1, 2], [3, 4]],
            },
        }
    }
}
ROWS_REQUEST: _Schema = {
    "requestBody": {
        "required": True,
        "content": {
            JSON: {"schema": list_of({"type": "integer", "minimum": 0}), "example": [0, 1]},
            "application/octet-stream": BINARY,
        },
    }
}
NAME_REQUEST: _Schema = {
    "requestBody": {
        "required": True,
        "content": {
            JSON: {"schema": closed_object({"id": {"type": "string"}}, ["id"], "The content to name.")}
        },
    }
}


def _header(name: str, description: str) -> _Schema:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}


PREFER = _header("Prefer", "`respond-async, wait=N`: a product that takes over N seconds becomes a job.")
IDEMPOTENCY_KEY = _header("Idempotency-Key", "A repeat of a request with this key gives the first one's job.")


def _in_query(name: str, member: _Schema) -> _Schema:
    """A query has neither null nor defaults to send, and its lists are JSON."""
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
    body = closed_object(
        dict.fromkeys(operands, _ref("Operand")) | members, [], "What the query does not give."
    )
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
