"""`/v2`: the Open Inference Protocol."""

import functools
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Path, Request, Response
from pydantic import BaseModel

from tilemul._contract.version import VERSION
from tilemul._contract.wire.json_writer import PIECE_ITEMS
from tilemul_service._http.bodies import JSON_ON_LOOP_BYTES, ON_LOOP_BYTES, receive_as_sent
from tilemul_service._http.exchange import exchange_of, service_of
from tilemul_service._http.replies import body_response
from tilemul_service._http.sections import CompressedSections, Sections, is_compressed
from tilemul_service._http.waiting import computed, finishes, in_thread_while_wanted, timing_header
from tilemul_service._inference import models
from tilemul_service._inference.messages import InferenceReply, InferenceRequest
from tilemul_service._inference.reply import BINARY_MEDIA_TYPE, choose_outputs, encode_reply
from tilemul_service._inference.request import BINARY_ADVICE, JSON_LENGTH, parse_json_length, read_request
from tilemul_service._routes import schema
from tilemul_service._routes.operations import readiness

router = APIRouter(tags=["inference"])


_Name = Annotated[str, Path(description="A stored matrix's name or id, or `matmul`.", examples=["matmul"])]
_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


def _request_schema() -> dict[str, Any]:
    example = {
        "inputs": [
            {"name": "A", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]},
            {"name": "B", "datatype": "FP32", "shape": [2, 1], "data": [3, 4]},
        ]
    }
    forms = schema.json_form(InferenceRequest, example=example) | {BINARY_MEDIA_TYPE: schema.BINARY}
    length = {"name": JSON_LENGTH, "in": "header", "schema": {"type": "integer", "minimum": 0}}
    return {
        "parameters": [length | {"description": "With binary tensors, the JSON's bytes before compression."}],
        "requestBody": {"required": True, "content": forms},
    }


async def _check_version(name: _Name, version: Annotated[str, Path(examples=[models.VERSION])]) -> None:
    models.check_version(name, version)


def _model_route(method: str, ending: str, **details: Any) -> Callable[[_Endpoint], _Endpoint]:
    """Adds a route with a version and without. Each has its whole path, which is its label in the metrics."""

    def add(endpoint: _Endpoint) -> _Endpoint:
        router.add_api_route("/v2/models/{name}" + ending, endpoint, methods=[method], **details)
        router.add_api_route(
            "/v2/models/{name}/versions/{version}" + ending,
            endpoint,
            methods=[method],
            dependencies=[Depends(_check_version)],
            operation_id=f"{endpoint.__name__}_at_version",
            **details,
        )
        return endpoint

    return add


@router.get("/v2")
async def describe_server() -> ServerMetadata:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return ServerMetadata(name=models.PLATFORM, version=VERSION, extensions=extensions)


@router.get("/v2/health/live", openapi_extra=schema.PUBLIC)
async def server_live() -> dict[str, bool]:
    """As `/healthz`."""
    return {"live": True}


@router.get("/v2/health/ready", openapi_extra=schema.PUBLIC)
async def server_ready(request: Request) -> dict[str, bool]:
    """As `/readyz`."""
    await readiness(request)
    return {"ready": True}


@_model_route("GET", "")
async def describe_model(request: Request, name: _Name) -> models.ModelMetadata:
    return models.describe(service_of(request).matrices, name)


@_model_route("GET", "/config")
async def get_model_config(request: Request, name: _Name) -> models.ModelConfig:
    return models.config_of(await describe_model(request, name))


@_model_route("GET", "/ready")
async def model_ready(request: Request, name: _Name) -> dict[str, str | bool]:
    await describe_model(request, name)
    return {"name": name, **await server_ready(request)}


@_model_route(
    "POST",
    "/infer",
    response_model=InferenceReply,
    responses={200: {"content": {BINARY_MEDIA_TYPE: schema.BINARY}}},
    openapi_extra=_request_schema(),
)
async def infer(request: Request, name: _Name) -> Response:
    """Gives `C = A @ matrix`, or `A @ B` for the model `matmul`. Hanging up cancels the product."""
    exchange = exchange_of(request)
    service = exchange.service
    json_bytes = parse_json_length(exchange.header(JSON_LENGTH.lower().encode()))
    compressed = is_compressed(exchange.header(b"content-encoding"))
    body = await receive_as_sent(request, may_be_json=json_bytes is None, json_advice=BINARY_ADVICE)
    sections = CompressedSections(body, service.scratch) if compressed else Sections(body)
    is_small = len(body) <= ON_LOOP_BYTES and (json_bytes or len(body)) <= JSON_ON_LOOP_BYTES
    read = functools.partial(read_request, name, sections, json_bytes, service.settings, service.disk)
    inference, asked = read() if is_small and not compressed else await in_thread_while_wanted(request, read)
    accepted = await exchange.accept(asked)
    chosen = choose_outputs(inference, accepted.product, service.settings.max_json_bytes)
    decode_seconds = time.perf_counter() - exchange.began

    await accepted.start()
    await finishes(request, accepted)
    outputs = accepted.outputs()
    ids = {"matrix_id": accepted.b.stored_id} if accepted.b.stored_id else {}
    if asked.options.store_as is not None:
        ids["stored_id"] = (await accepted.store(outputs)).id

    headers = timing_header(exchange, accepted.stage_seconds, decode_seconds)
    members = {"model_name": name, "model_version": models.VERSION, "parameters": ids}
    known = members | inference.model_dump(include={"id"}, exclude_none=True)
    is_short = sum(choice.json_numbers for choice in chosen) <= PIECE_ITEMS
    reply = await computed(lambda: encode_reply(known, chosen, outputs), on_loop=is_short)
    return body_response(reply, headers | ({JSON_LENGTH: str(len(reply.header))} if reply.arrays else {}))
