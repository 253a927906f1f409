"""The routes that follow a job."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from tilemul._contract.errors import NotFoundError
from tilemul._contract.records import JobRecord
from tilemul_service._http.access import read_only_error
from tilemul_service._http.exchange import exchange_of, service_of
from tilemul_service._http.negotiation import JSON
from tilemul_service._http.paging import AFTER, Limit, Page
from tilemul_service._http.replies import download_response, model_response
from tilemul_service._jobs.jobs import ID_LENGTH
from tilemul_service._routes import schema

_NEWEST = 2**63 - 1


async def _keep_read_key_to_its_jobs(request: Request) -> None:
    exchange, id = exchange_of(request), request.path_params.get("id", "")
    # Many may share that key, and only an id that cannot be guessed keeps their jobs from one another.
    if exchange.read_only and len(id) < ID_LENGTH:
        raise NotFoundError(f"no job has the id {id!r}; the read-only key must give the whole id")
    if exchange.read_only and not (await exchange.service.jobs.submission_of(id)).by_read_key:
        raise read_only_error("reach a job that another key started")


router = APIRouter(tags=["jobs"], dependencies=[Depends(_keep_read_key_to_its_jobs)])


@router.get("/v1/jobs")
async def list_jobs(
    request: Request,
    limit: Limit = 100,
    after: Annotated[int | None, Query(ge=1, le=_NEWEST, description=AFTER)] = None,
) -> Page[JobRecord]:
    """Lists jobs, newest first."""
    items, following = await service_of(request).jobs.page(limit, after or _NEWEST)
    return Page(items=items, next=following)


@router.get("/v1/jobs/{id}")
async def get_job(request: Request, id: str) -> JobRecord:
    return await service_of(request).jobs.get(id)


@router.delete("/v1/jobs/{id}")
async def cancel_job(request: Request, id: str) -> JobRecord:
    """Cancels the job. One that has finished stays as it is."""
    return await service_of(request).jobs.cancel(id)


@router.get("/v1/jobs/{id}/result", responses=schema.DOWNLOAD)
async def download_result(request: Request, id: str) -> Response:
    """What `/v1/matmul` would have answered; 409 before the job ends, and 410 once the result has expired."""
    exchange = exchange_of(request)
    row = await exchange.service.jobs.succeeded(id)
    if row.job.stored is not None or row.job.out is not None:
        return model_response(row.job.stored or row.job, 200, {})
    outputs, mapping = await exchange.service.jobs.read_result(row)
    exchange.mappings.append(mapping)
    form = exchange.form_for(outputs.values(), in_json=row.submission.in_json)
    return await download_response(exchange, outputs, form, row.job.id)


@router.delete("/v1/jobs/{id}/result", status_code=204)
async def delete_result(request: Request, id: str) -> None:
    """Frees a finished job's result before it expires."""
    exchange = exchange_of(request)
    job = await exchange.service.jobs.get(id)
    exchange.check_id(job.id if job.expires else None)
    await exchange.service.jobs.drop_result(id)


@router.get("/v1/jobs/{id}/events", response_class=StreamingResponse, responses=schema.EVENTS)
async def watch_job(request: Request, id: str) -> Response:
    """Server-sent events: `job`, with the job as its data, at each change until it ends."""
    service = service_of(request)
    await service.jobs.get(id)

    async def events() -> AsyncIterator[str]:
        async for job in service.jobs.watch(id):
            yield ": waiting\n\n" if job is None else f"event: job\ndata: {job.model_dump_json()}\n\n"

    def end_stream() -> None:
        service.event_streams -= 1

    service.event_streams += 1
    exchange_of(request).cleanups.append(end_stream)
    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}  # the second is for nginx
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")


@router.get("/v1/jobs/{id}/trace", responses=schema.TRACE)
async def trace_job(request: Request, id: str) -> Response:
    """The job's stages so far, in the Chrome trace format that Perfetto opens."""
    return Response(await service_of(request).jobs.trace(id), media_type=JSON)
