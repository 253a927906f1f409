"""Turns a body and a query into what they ask for. A body's form is told by its content."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
from starlette.requests import Request

from tilemul._contract import long_json
from tilemul._contract.collections import LISTS, items
from tilemul._contract.csr import Csr
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.file_options import (
    FILE_OPTIONS,
    FileOptions,
    expect_no_file_options,
    split_file_options,
)
from tilemul._contract.files import FileBytes
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.locations import is_location
from tilemul._contract.options import ARRAY_OPTIONS, Options, parse_options
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import Buffer
from tilemul._contract.wire import messages, npy, query
from tilemul_service._http.bodies import JSON_ON_LOOP_BYTES, ON_LOOP_BYTES, check_line_breaks, is_json
from tilemul_service._http.exchange import exchange_of, service_of
from tilemul_service._http.waiting import in_thread_while_wanted
from tilemul_service._service import Service
from tilemul_workers import Operand, ProductRequest, convert, from_json, read_matrix, with_option_arrays

_DEFAULTS = parse_options({})
_OPTION_NAMES = {*Options.model_fields, *FILE_OPTIONS}


def parameters_of(request: Request) -> Mapping[str, Any]:
    """The operands' names and the options that the query string gives."""
    text = request.scope["query_string"].decode(errors="replace")
    return query.decode(parse_qsl(text, keep_blank_values=True)) if text else {}


async def read_file(request: Request, content: Buffer, options: FileOptions) -> Operand:
    """Reads the matrix in a file, in a thread that stops if the client hangs up."""
    if not len(content):
        raise BadFileError("the file is empty; send it as the body, as `curl --data-binary @FILE` does")
    # Only .npy is sure to be quick: a small file in another format may stand for a huge matrix.
    if len(content) <= ON_LOOP_BYTES and options.tensor is None and content[:6] == npy.MAGIC:
        check_line_breaks(exchange_of(request), content)
        return Operand(npy.decode(content))
    service = service_of(request)

    def read(check_wanted: Callable[[], None]) -> Operand:
        if not is_json(content):  # which needs no line breaks
            check_line_breaks(exchange_of(request), content)
        return read_matrix(
            content,
            options,
            max_bytes=service.settings.max_body_bytes,
            max_json_bytes=service.settings.max_json_bytes,
            max_nesting=service.settings.max_json_depth,
            scratch=service.scratch,
            check_wanted=check_wanted,
        )

    try:
        return await in_thread_while_wanted(request, read)
    except BadFileError as error:
        if "Extra data" in str(error):  # as JSON Lines has, run together
            check_line_breaks(exchange_of(request), content)
        raise


def typed(service: Service, reading: Operand, dtype: Any) -> AnyMatrix:
    """The operand in that type, if it then fits the limit. Blocks."""
    return convert(reading.data, dtype, scratch=service.scratch, max_bytes=service.settings.max_body_bytes)


def load_json(service: Service, body: Buffer, check_wanted: Callable[[], None] = lambda: None) -> Any:
    return long_json.loads(body, max_nesting=service.settings.max_json_depth, check_wanted=check_wanted)


def _members(
    service: Service,
    body: Buffer,
    operands: tuple[str, ...],
    parameters: Mapping[str, Any],
    check_wanted: Callable[[], None] = lambda: None,
) -> dict[str, Any] | Operand | None:
    """The operands and options in a body. A bare JSON matrix gives an `Operand`, any other file None."""
    max_bytes = service.settings.max_body_bytes
    if is_json(body):
        may_be_file = sum(name not in parameters for name in operands) == 1
        try:
            members = load_json(service, body, check_wanted)
        except BadFileError:
            if may_be_file:  # such as JSON Lines. If not, the file's reader names the same fault
                return None
            raise
        if isinstance(members, LISTS) and not isinstance(next(items(members), None), Mapping):
            return from_json(members, scratch=service.scratch, max_bytes=max_bytes)
        if not isinstance(members, dict):
            return None
        has_other_members = may_be_file and not members.keys() <= _OPTION_NAMES
        if ("data" in members or has_other_members) and members.keys().isdisjoint(operands):
            return None
        for name, value in members.items():
            if name in operands and value is not None and not isinstance(value, str):
                members[name] = from_json(value, name, scratch=service.scratch, max_bytes=max_bytes)
        return with_option_arrays(members, service.scratch, max_bytes)  # while `check_wanted` holds
    if operands != ("a", "b"):
        return None
    request = messages.decode_request(body, service.scratch.empty, max_bytes)
    if request is None:
        return None
    sides = {
        name: Operand(x) if isinstance(x, np.ndarray | Csr | Quantized) else x
        for name, x in (("a", request.a), ("b", request.b))
    }
    return with_option_arrays(request.options, service.scratch, max_bytes) | sides


async def decode(
    request: Request, body: Buffer, operands: tuple[str, ...]
) -> tuple[list[Operand | str], dict[str, Any]]:
    """The named operands, and the options that remain. Each may come from the body or from the query."""
    service, parameters = service_of(request), parameters_of(request)
    members: dict[str, Any] | Operand | None = {}
    find_members = functools.partial(_members, service, body, operands, parameters)
    if len(body) > ON_LOOP_BYTES or (len(body) > JSON_ON_LOOP_BYTES and is_json(body)):
        members = await in_thread_while_wanted(request, find_members)
    elif len(body):
        members = find_members()
    if not isinstance(members, dict):
        members = {_left_out(parameters, operands): members or FileBytes(np.frombuffer(body, np.uint8))}
    given = {name: value for name, value in members.items() if value is not None or name not in parameters}
    if twice := given.keys() & parameters.keys():
        raise InvalidRequestError(f"{min(twice)[:60]!r} is given both in the body and in the query")
    given |= parameters
    sides = [given.pop(name, None) for name in operands]
    file_options, given = split_file_options(given)
    if operands == ("a", "b") and any(map(is_location, sides)):
        given["tensor"] = file_options.tensor
    elif not any(isinstance(side, FileBytes) for side in sides):
        expect_no_file_options(file_options)
    for index, side in enumerate(sides):
        if side is None:
            raise InvalidRequestError(
                f"the operand {operands[index]!r} is missing; put it in the body, or name a stored matrix"
            )
        if isinstance(side, FileBytes):
            sides[index] = await read_file(request, side.data.data, file_options)
    return sides, given


def _left_out(parameters: Mapping[str, Any], operands: tuple[str, ...]) -> str:
    missing = [name for name in operands if name not in parameters]
    if len(missing) == 1:
        return missing[0]
    if missing:
        raise InvalidRequestError(
            "the body is neither a JSON object nor safetensors with `a` and `b`, so it counts as one "
            "operand's file; name a stored matrix as the other in the query, as in ?b=weights"
        )
    raise InvalidRequestError("the query names every operand, so the file in the body has no place")


async def decode_product(request: Request, body: Buffer) -> ProductRequest:
    (a, b), options = await decode(request, body, ("a", "b"))
    tensor = options.pop("tensor", None)
    if len(body) > ON_LOOP_BYTES and not options.keys().isdisjoint(ARRAY_OPTIONS):
        return ProductRequest(a, b, await asyncio.to_thread(parse_options, options), tensor)
    return ProductRequest(a, b, parse_options(options) if options else _DEFAULTS, tensor)
