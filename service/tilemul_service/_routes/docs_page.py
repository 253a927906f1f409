"""`/docs`: Swagger UI, on a form of the OpenAPI document that is easier to try by hand.

Every address in it is relative, so it works under whatever path a proxy gives it.
"""

import copy
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from tilemul_service._http.negotiation import JSON

router = APIRouter(include_in_schema=False)

_PAGE = """<!doctype html>
<html lang="en">
  <meta charset="utf-8">
  <meta name="viewport" content="width=device-width, initial-scale=1">
  <title>Tilemul - API reference</title>
  <link rel="icon" href="dashboard/assets/icon.svg">
  <link rel="stylesheet" href="docs/assets/swagger-ui.css">
  <div id="swagger-ui"></div>
  <script src="docs/assets/swagger-ui-bundle.js"></script>
  <script type="module" src="dashboard/assets/docs.js"></script>
</html>
"""


@router.get("/docs")
async def get_docs_page() -> Response:
    return HTMLResponse(_PAGE, headers={"content-security-policy": "frame-ancestors 'none'"})


@router.get("/docs/openapi.json")
async def get_docs_document(request: Request) -> Response:
    document = copy.deepcopy(request.app.openapi())
    for operations in document["paths"].values():
        for operation in operations.values():
            _fold_query(operation)
            _fill_in_examples(operation)
            _fold_errors(operation)
    return JSONResponse(document | {"servers": [{"url": "..", "description": "This server."}]})


def _fill_in_examples(operation: dict[str, Any]) -> None:
    """Swagger UI fills a field from its parameter's example, and not from those of its schema."""
    for parameter in operation.get("parameters", []):
        if examples := parameter.get("schema", {}).get("examples"):
            parameter["example"] = examples[0]


def _fold_errors(operation: dict[str, Any]) -> None:
    """Swagger UI knows no ranges such as 4XX, and would call every error undocumented."""
    responses = operation["responses"]
    del responses["5XX"]
    responses["default"] = responses.pop("4XX") | {"description": "An error, whose `detail` says why."}


def _fold_query(operation: dict[str, Any]) -> None:
    """Where the query repeats the members of the JSON body, one field stands for all of it."""
    body = operation.get("requestBody", {}).get("content", {}).get(JSON, {})
    members = body.get("schema", {}).get("properties", {})
    in_query = [each["name"] for each in operation.get("parameters", []) if each["in"] == "query"]
    if members.keys().isdisjoint(in_query):
        return
    about_files = ", ".join(f"`{name}`" for name in in_query if name not in members)
    query = {
        "name": "query",
        "in": "query",
        "description": "Leave this as it is for a JSON body. For a file as the body, put the other members "
        f"here, and any of {about_files}.",
        "schema": {"type": "object"},
        "example": {},
    }
    operation["parameters"] = [query, *(each for each in operation["parameters"] if each["in"] != "query")]
