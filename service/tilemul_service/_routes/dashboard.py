"""The dashboard's page, its files and its data. The first two hold nothing secret, and need no key."""

import functools
from importlib import resources

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic_core import to_json

from tilemul_service._dashboard.overview import overview_of
from tilemul_service._http.exchange import service_of
from tilemul_service._http.paging import Limit

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser then refuses to parse any string as markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


@functools.cache
def _files() -> dict[str, bytes]:
    folder = resources.files("tilemul_service._dashboard") / "static"
    return {
        file.name: file.read_bytes()
        for file in folder.iterdir()
        if file.name.rpartition(".")[2] in _MEDIA_TYPES
    }


@router.get("/")
async def get_page() -> Response:
    return await get_file("index.html")


@router.get("/dashboard/assets/{name}")
async def get_file(name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    return Response(_files()[name], 200, _HEADERS, _MEDIA_TYPES[name.rpartition(".")[2]])


@router.get("/dashboard/overview")
async def get_overview(
    request: Request,
    matrices: Limit = 100,
    collections: Limit = 100,
    jobs: Limit = 100,
    search: str = "",
    tried: str = "",
) -> Response:
    overview = await overview_of(service_of(request), matrices, collections, jobs, search, tried)
    return Response(to_json(overview), 200, {"cache-control": "no-store"}, "application/json")
