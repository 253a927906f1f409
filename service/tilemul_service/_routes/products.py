"""The routes that take a product: `/v1/matmul`, `/v1/jobs` and `/v1/explain`."""

import asyncio
import contextlib
import re
import time

from blake3 import blake3
from fastapi import APIRouter, Request, Response

from tilemul._contract.errors import BusyError, InvalidRequestError, StorageFullError
from tilemul._contract.raw import Buffer
from tilemul._contract.records import JobRecord, MatrixRecord
from tilemul._contract.reports import PlanRecord
from tilemul_service._http.bodies import is_json, receive_body
from tilemul_service._http.decoding import decode_product, parameters_of
from tilemul_service._http.exchange import Exchange, exchange_of, service_of
from tilemul_service._http.negotiation import JSON, choose_form
from tilemul_service._http.replies import array_response, model_response, notes_header
from tilemul_service._http.waiting import finishes, timing_header
from tilemul_service._jobs.row import Submission
from tilemul_service._requests.products import AcceptedProduct
from tilemul_service._routes import schema
from tilemul_service._routes.matrices import created_response
from tilemul_workers import ProductRequest

router = APIRouter(tags=["products"])

_MAX_KEY_LENGTH = 255
_WAIT = re.compile(rb'\bwait\s*=\s*"?(\d{1,6}(?:\.\d{1,6})?)')


@router.post(
    "/v1/matmul",
    openapi_extra=schema.product_request(schema.PREFER, schema.IDEMPOTENCY_KEY),
    responses={
        200: schema.ARRAYS,
        201: {"model": MatrixRecord, "description": "With `store_as`, the stored result."},
        202: {"model": JobRecord, "description": "A job: with `out`, or with `Prefer: respond-async`."},
    },
)
async def matmul(request: Request) -> Response:
    """Multiplies, waits, and returns the result. Hanging up cancels the product."""
    exchange = exchange_of(request)
    service, body = exchange.service, await receive_body(request)
    accepted, headers = await _accept(request, await decode_product(request, body))
    if accepted.options.out is not None:  # only a job can go on after a restart
        return await _turned_into_job(request, body, accepted, headers)
    dtypes = [output.dtype for output in accepted.product.outputs.values()]
    stores = accepted.options.store_as is not None
    accept, sparse = exchange.header(b"accept"), accepted.product.output_kind.sparse
    form = JSON if stores else choose_form(accept, dtypes, in_json=_in_json(request, body), sparse=sparse)
    decode_seconds = time.perf_counter() - exchange.began

    patience = _patience_seconds(exchange.headers.get(b"prefer", b""))
    if patience is not None and service.expected_seconds(accepted.product.operations) >= patience:
        return await _turned_into_job(request, body, accepted, headers)
    await accepted.start()
    if not await finishes(request, accepted, patience):
        with contextlib.suppress(BusyError, StorageFullError):  # it is under way, so let it finish instead
            return await _turned_into_job(request, body, accepted, headers)
        await finishes(request, accepted)

    outputs = accepted.outputs()
    stored = await accepted.store(outputs) if stores else None
    headers = headers | timing_header(exchange, accepted.stage_seconds, decode_seconds)
    if stored:
        return created_response(exchange, stored, headers)
    return await array_response(outputs, form, headers)


@router.post(
    "/v1/jobs",
    status_code=202,
    response_model=JobRecord,
    openapi_extra=schema.product_request(schema.IDEMPOTENCY_KEY),
)
async def submit(request: Request) -> Response:
    """Accepts a product as a job, which will finish even if the server is restarted."""
    jobs, body = service_of(request).jobs, await receive_body(request)
    submission = await _submission(request, body)
    # The key comes before the names: a retry must find its job though they have moved since.
    async with jobs.earlier(submission) as job:
        if job is not None:
            return _job_response(request, job, {})
        accepted, headers = await _accept(request, await decode_product(request, body))
        header = exchange_of(request).header
        names = header(b"tilemul-a-name"), header(b"tilemul-b-name")
        return _job_response(request, await jobs.submit(accepted, submission, names), headers)


@router.post("/v1/explain", response_model=PlanRecord, openapi_extra=schema.product_request())
async def explain(request: Request) -> Response:
    """Shows how a product would run, and computes nothing."""
    accepted, headers = await _accept(request, await decode_product(request, await receive_body(request)))
    return model_response(await accepted.explain(), 200, headers)


async def _accept(request: Request, asked: ProductRequest) -> tuple[AcceptedProduct, dict[str, str]]:
    """Checks a product and holds it until the reply is over. Also returns headers about its operands."""
    accepted = await exchange_of(request).accept(asked)
    return accepted, notes_header(asked.notes) | _id_headers(accepted.a.stored_id, accepted.b.stored_id)


def _id_headers(a_id: str | None, b_id: str | None) -> dict[str, str]:
    return {name: id for name, id in (("tilemul-a-id", a_id), ("tilemul-b-id", b_id)) if id is not None}


def _in_json(request: Request, body: Buffer) -> bool:
    """True if the request is JSON, rather than an operand's file that happens to be."""
    if not is_json(body):
        return False
    parameters = parameters_of(request)
    return ("a" in parameters) == ("b" in parameters) or JSON in exchange_of(request).header(b"content-type")


def _patience_seconds(prefer: bytes) -> float | None:
    """How long the client will wait before it would rather have a job (RFC 7240). None is for ever."""
    if b"respond-async" not in prefer.lower():
        return None
    return float(wait[1]) if (wait := _WAIT.search(prefer.lower())) else 0


def _idempotency_key(exchange: Exchange) -> str | None:
    key = exchange.header(b"idempotency-key")
    if len(key) > _MAX_KEY_LENGTH:
        raise InvalidRequestError(f"an Idempotency-Key may have at most {_MAX_KEY_LENGTH} characters")
    # No header holds a line break, so the two kinds of caller never meet each other's keys.
    return (f"read\n{key}" if exchange.read_only else key) if key else None


async def _submission(request: Request, body: Buffer) -> Submission:
    def fingerprint() -> str:
        query = b"&".join(sorted(request.scope["query_string"].split(b"&")))
        return blake3(query + b"\n").update(memoryview(body)).hexdigest()

    key = _idempotency_key(exchange_of(request))
    return Submission(
        idempotency_key=key,
        fingerprint=None if key is None else await asyncio.to_thread(fingerprint),
        in_json=_in_json(request, body),
        by_read_key=exchange_of(request).read_only,
    )


async def _turned_into_job(
    request: Request, body: Buffer, accepted: AcceptedProduct, headers: dict[str, str]
) -> Response:
    jobs, submission = service_of(request).jobs, await _submission(request, body)
    async with jobs.earlier(submission) as job:
        job = job or await jobs.submit(accepted, submission)
    return _job_response(request, job, headers | {"preference-applied": "respond-async"})


def _job_response(request: Request, job: JobRecord, headers: dict[str, str]) -> Response:
    location = exchange_of(request).location(f"/v1/jobs/{job.id}")
    return model_response(job, 202, headers | _id_headers(job.a_id, job.b_id) | location)
