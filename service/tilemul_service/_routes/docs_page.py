"""`/docs`: Swagger UI, on a form of the OpenAPI document that is easier to try by hand.

Every address in it is relative, so it works under whatever path a proxy gives it.
"""

import copy
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse

from tilemul_service._http.negotiation import JSON

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def get_docs_page() -> Response:
    return get_swagger_ui_html(
        openapi_url="docs/openapi.json",
        title="Tilemul - Swagger UI",
        swagger_js_url="docs/assets/swagger-ui-bundle.js",
        swagger_css_url="docs/assets/swagger-ui.css",
        swagger_favicon_url="docs/assets/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get("/docs/openapi.json")
async def get_docs_document(request: Request) -> Response:
    document = copy.deepcopy(request.app.openapi())
    for operations in document["paths"].values():
        for operation in operations.values():
            _fold_query(operation)
    return JSONResponse(document | {"servers": [{"url": "..", "description": "This server."}]})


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
