"""The routes for operators: health, metrics, the cache, the cluster and backups."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from pydantic import BaseModel

from tilemul._contract.errors import UnavailableError
from tilemul._contract.reports import CacheInfo, ClusterInfo
from tilemul._contract.version import VERSION
from tilemul._contract.wire import archive
from tilemul_service._http.exchange import service_of
from tilemul_service._http.replies import stream_response
from tilemul_service._routes import schema

router = APIRouter(tags=["operations"])


class Health(BaseModel):
    status: Literal["ok"]
    version: str


@router.get("/healthz", openapi_extra=schema.PUBLIC)
async def health() -> Health:
    """Succeeds while the process answers."""
    return Health(status="ok", version=VERSION)


@router.get("/readyz", openapi_extra=schema.PUBLIC)
async def readiness(request: Request) -> Health:
    """Succeeds if a product sent now would run. Otherwise it is a 503 that says why."""
    if trouble := service_of(request).trouble():
        raise UnavailableError(trouble)
    return await health()


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    text = await asyncio.to_thread(generate_latest, service_of(request).metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/v1/cache")
async def get_cache(request: Request) -> CacheInfo:
    return await asyncio.to_thread(service_of(request).scheduler.cache_info)


@router.delete("/v1/cache", status_code=204)
async def clear_cache(request: Request) -> None:
    """Empties the prepacked cache. Stored matrices stay."""
    await asyncio.to_thread(service_of(request).scheduler.clear_cache)


@router.get("/v1/cluster")
async def get_cluster(request: Request) -> ClusterInfo:
    return service_of(request).cluster.info()


@router.get(
    "/v1/backup",
    response_class=Response,
    responses={200: {"description": "A data folder.", "content": {archive.MEDIA_TYPE: schema.BINARY}}},
)
async def backup(request: Request) -> Response:
    """A tar archive of all that is stored, as it is at one moment. Writes go on. It needs the full key."""
    headers = {
        "content-disposition": 'attachment; filename="tilemul-backup.tar"',
        "cache-control": "no-store",
    }
    return await stream_response(service_of(request).backup(), archive.MEDIA_TYPE, headers)
