"""Turns an inference request into a request for a product."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tilemul._contract import long_json
from tilemul._contract.dtypes import DType
from tilemul._contract.errors import BadFileError, InvalidRequestError, TooLargeError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.options import ARRAY_OPTIONS, parse_options
from tilemul._contract.raw import checked_shape, view
from tilemul._contract.wire import query
from tilemul_service._http.sections import Sections
from tilemul_service._inference.messages import DTYPE_OF, InferenceInput, InferenceRequest, parse_request
from tilemul_service._inference.models import MATMUL
from tilemul_service._settings import Settings
from tilemul_workers import Disk, DiskScratch, Operand, ProductRequest, Scratch, from_json, with_option_arrays

JSON_LENGTH = "Inference-Header-Content-Length"
BINARY_ADVICE = f"send binary tensors, with the header {JSON_LENGTH} to say where the JSON ends"
BINARY_OUTPUT = "binary_data_output"

# Clients send these for Triton's scheduler, and they change no result.
_TOLERATED = frozenset({"priority", "timeout", "sequence_id", "sequence_start", "sequence_end"})
_UNCHECKED_BYTES = 1 << 20  # asking the disk for room costs more than a small product


def parse_json_length(header: str) -> int | None:
    if not header:
        return None
    if not (header.isascii() and header.isdigit() and len(header) < 20):
        raise BadFileError(f"{JSON_LENGTH} must be a count of bytes, and it is {header[:40]!r}")
    return int(header)


def read_request(
    model: str,
    body: Sections,
    json_bytes: int | None,
    settings: Settings,
    disk: Disk,
    check_wanted: Callable[[], None] = lambda: None,
) -> tuple[InferenceRequest, ProductRequest]:
    """Parses and checks a request. Without `json_bytes`, the whole body is JSON. Blocks."""
    request = _read_json(body, json_bytes, settings, check_wanted)
    _check_names(model, [tensor.name for tensor in request.inputs])
    binary_bytes = sum(_binary_bytes(tensor) or 0 for tensor in request.inputs)
    if binary_bytes and json_bytes is None:
        raise BadFileError(f"binary_data_size needs the header {JSON_LENGTH}")
    if binary_bytes + (json_bytes or 0) > settings.max_body_bytes:
        raise TooLargeError(
            f"the tensors take {binary_bytes:,} bytes; "
            f"this server's limit for a body is {settings.max_body_bytes:,}"
        )
    if binary_bytes > _UNCHECKED_BYTES:
        disk.check_room(binary_bytes)
    tensors = {
        tensor.name: _read(tensor, body, DiskScratch(disk), settings.max_body_bytes)
        for tensor in request.inputs
    }
    if len(body.read(1)):
        raise BadFileError("the body goes on after its last tensor; check each binary_data_size")
    a, b = Operand(tensors.pop("A")), Operand(tensors.pop("B")) if model == MATMUL else model
    options = _options(request.parameters or {}, tensors)
    options = with_option_arrays(options, DiskScratch(disk), settings.max_body_bytes)
    return request, ProductRequest(a, b, parse_options(options))


def _read_json(
    body: Sections, json_bytes: int | None, settings: Settings, check_wanted: Callable[[], None]
) -> InferenceRequest:
    most = min(settings.max_json_bytes, settings.max_body_bytes)
    text = body.read(most + 1 if json_bytes is None else min(json_bytes, most + 1))
    if len(text) > most:
        raise TooLargeError(f"the JSON is over this server's limit of {most:,} bytes; {BINARY_ADVICE}")
    if json_bytes is not None and len(text) < json_bytes:
        raise BadFileError(f"{JSON_LENGTH} is {json_bytes:,}, but the body has only {len(text):,} bytes")
    what = "the body" if json_bytes is None else f"the part that {JSON_LENGTH} covers"
    try:
        return parse_request(
            long_json.loads(text, what, max_nesting=settings.max_json_depth, check_wanted=check_wanted)
        )
    except BadFileError as error:
        if json_bytes is None and b'"binary_data_size"' in bytes(text[:_UNCHECKED_BYTES]):
            raise BadFileError(
                f"binary_data_size needs the header {JSON_LENGTH}; without it, {error}"
            ) from None
        raise


def _check_names(model: str, names: Collection[str]) -> None:
    operands = ("A", "B") if model == MATMUL else ("A",)
    takes = f"the model {model[:140]!r} takes {' and '.join(operands)}"
    seen = set()
    for name in names:
        if name not in (*operands, *ARRAY_OPTIONS):
            raise InvalidRequestError(f"the input {name[:60]!r} is unknown; {takes}")
        if name in seen:
            raise InvalidRequestError(f"the input {name} is given twice")
        seen.add(name)
    if missing := [name for name in operands if name not in seen]:
        raise InvalidRequestError(f"the input {missing[0]} is missing; {takes}")


def _binary_bytes(tensor: InferenceInput) -> int | None:
    return tensor.parameters.binary_data_size if tensor.parameters else None


def _dtype(tensor: InferenceInput) -> DType:
    if tensor.datatype not in DTYPE_OF:
        raise InvalidRequestError(
            f"{tensor.name} has the datatype {tensor.datatype[:40]!r}; use one of {', '.join(DTYPE_OF)}"
        )
    return DTYPE_OF[tensor.datatype]


def _read(tensor: InferenceInput, body: Sections, scratch: Scratch, max_bytes: int) -> AnyMatrix:
    name, dtype, nbytes = tensor.name, _dtype(tensor), _binary_bytes(tensor)
    shape = checked_shape(tensor.shape, name)
    if (nbytes is None) == (tensor.data is None):
        raise InvalidRequestError(f"{name} needs exactly one of data and parameters.binary_data_size")
    if nbytes is None:
        members = {"data": tensor.data, "shape": tensor.shape, "dtype": dtype.name}
        return from_json(members, name, scratch=scratch, max_bytes=max_bytes).data
    if nbytes != (expected := math.prod(shape) * dtype.itemsize):
        raise InvalidRequestError(
            f"{name} has the binary_data_size {nbytes:,}, "
            f"but {tensor.datatype} of shape {list(shape)} takes {expected:,} bytes"
        )
    content = body.read(nbytes)
    if len(content) < nbytes:
        raise BadFileError(f"the body ends after {len(content):,} of the {nbytes:,} bytes of {name}")
    return view(content, 0, shape, dtype, scratch.empty)


def _options(parameters: Mapping[str, Any], tensors: Mapping[str, AnyMatrix]) -> dict[str, Any]:
    if not isinstance(parameters.get(BINARY_OUTPUT, False), bool):
        raise InvalidRequestError(f"the parameter {BINARY_OUTPUT} must be true or false")
    if twice := parameters.keys() & tensors.keys():
        raise InvalidRequestError(f"{min(twice)} is given both as an input and as a parameter")
    given = {name: value for name, value in parameters.items() if name not in (BINARY_OUTPUT, *_TOLERATED)}
    # The protocol has no lists among parameters, so they come as text, as they do in a query.
    texts = query.decode([(name, value) for name, value in given.items() if isinstance(value, str)])
    return given | texts | dict(tensors)
