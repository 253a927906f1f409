"""Puts the routes together as one application."""

import functools
import json
import re
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.routing import Route

from tilemul._contract.version import VERSION
from tilemul_service._http import problems
from tilemul_service._http.gate import Gate
from tilemul_service._routes import (
    collections,
    dashboard,
    docs_page,
    inference,
    jobs,
    layouts,
    matrices,
    operations,
    products,
    schema,
)
from tilemul_service._service import Service

_PARTS = (products, matrices, collections, jobs, layouts, inference, operations, dashboard, docs_page)


def create_app(service: Service) -> Gate:
    routes = [route for part in _PARTS for route in part.router.routes if isinstance(route, Route)]
    app = FastAPIOffline(  # serves Swagger UI's files itself
        title="Tilemul",
        summary="Store a big matrix once, then multiply against it from any process or machine.",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        static_url="/docs/assets",
        redirect_slashes=False,
        responses=schema.PROBLEMS,
        generate_unique_id_function=lambda route: route.name,
        # Left on, this would export to whatever the environment's OTEL_* variables name.
        telemetry=dict.fromkeys(("auto_configure", "tracing", "metrics", "logs"), False),
        exception_handlers={
            HTTPException: functools.partial(problems.on_framework_refusal, routes),
            RequestValidationError: problems.on_invalid_parameter,
            Exception: problems.leave_to_gate,
        },
    )
    for part in _PARTS:
        app.include_router(part.router)
    _complete_openapi(app, has_key=service.settings.api_key is not None)
    return Gate(app, service, direct={"/v1/matmul": products.matmul, **collections.DIRECT_ROUTES})


def _complete_openapi(app: FastAPI, *, has_key: bool) -> None:
    inferred = app.openapi

    def openapi() -> dict[str, Any]:
        document = inferred()
        document["components"]["schemas"] = schema.COMPONENTS | document["components"]["schemas"]
        if has_key:
            document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            document["security"] = [{"key": []}]
        # A schema is named after its class. In Python, the SDK's handles have the plain names.
        return dict(json.loads(re.sub(r"(Collection|Job|Matrix|Plan)Record", r"\1", json.dumps(document))))

    app.openapi = openapi  # type: ignore[method-assign]  # FastAPI's documented way
