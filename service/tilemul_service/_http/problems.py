"""Turns errors, ours and the framework's, into problem documents."""

import math
from collections.abc import Sequence

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tilemul._contract.errors import Error, InvalidRequestError, NotFoundError
from tilemul._contract.json_arrays import dumps
from tilemul._contract.records import Problem
from tilemul_service._http.sections import UnknownEncodingError

MEDIA_TYPE = "application/problem+json"


def problem_response(error: Error, headers: dict[str, str] | None = None, *, path: str = "") -> Response:
    problem, headers = Problem.of(error), dict(headers or {})
    if error.retry_after is not None or problem.status in (429, 503):
        headers["retry-after"] = str(math.ceil(error.retry_after or 1))
    if problem.status == 401:
        headers["www-authenticate"] = "Bearer"
    if isinstance(error, UnknownEncodingError):
        headers["accept-encoding"] = "gzip, deflate"
    document = problem.model_dump()
    if f"{path}/".startswith("/v2/"):
        document["error"] = problem.detail  # where clients of the Open Inference Protocol look
    return Response(dumps(document), problem.status, headers, MEDIA_TYPE)


def _allowed_methods(routes: Sequence[Route], path: str) -> str:
    """The `Allow` header. Starlette's has only the methods of the first route with that path."""
    matching = [route.methods or () for route in routes if route.path_regex.fullmatch(path)]
    methods = set[str]().union(*matching) or {"GET"}  # the rest are static files
    return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))


async def on_framework_refusal(routes: Sequence[Route], request: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, HTTPException)
    path = repr(request.scope["path"][:140])
    error = {
        404: NotFoundError(f"there is no route {path}; /docs lists them"),
        405: InvalidRequestError(
            f"{path} does not take {request.method}; /docs lists what it does", status=405
        ),
    }.get(refusal.status_code) or InvalidRequestError(refusal.detail, status=refusal.status_code)
    headers = dict(refusal.headers or {})
    if refusal.status_code == 405:
        headers = {"allow": _allowed_methods(routes, request.scope["path"])}
    return problem_response(error, headers, path=request.scope["path"])


async def on_invalid_parameter(_: Request, invalid: Exception) -> Response:
    assert isinstance(invalid, RequestValidationError)
    first = invalid.errors()[0]
    place, *names = first["loc"]
    reason = "it is unknown" if first["type"] == "extra_forbidden" else first["msg"]
    name = ".".join(map(str, names))[:60]
    return problem_response(InvalidRequestError(f"{place} parameter {name!r}: {reason}"))


async def leave_to_gate(_: Request, error: Exception) -> Response:
    """Keeps Starlette from answering with a plain 500 of its own."""
    raise error
