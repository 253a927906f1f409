"""Turns arrays into requests, and replies into arrays or files."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tilemul._contract import json_arrays, raw
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.files import FileBytes, replacing
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.wire import npy, tensors
from tilemul._contract.wire.messages import decode_reply, encode_reply
from tilemul._http.channel import Reply
from tilemul._http.sinks import FileSink
from tilemul._http.transport import Body, Request
from tilemul._sdk.operands import FilePath, as_result

_MEDIA_TYPE_OF_SUFFIX = {
    ".npy": npy.MEDIA_TYPE,
    ".safetensors": tensors.MEDIA_TYPE,
    ".json": json_arrays.MEDIA_TYPE,
}
_SUFFIXES_OF_THE_COMMAND = (".npz", ".csv", ".tsv", ".mtx", ".gz")
_BINARY = "application/octet-stream"  # .npy or safetensors, even for a job that was submitted as JSON
_JSON_ARRAYS = re.compile(rb'\{("\w+":\{)?"shape":\[[\d,]*\],"dtype":')


@dataclass(frozen=True)
class Destination:
    """Where a result is to go: a file, or by default memory."""

    path: Path | None = None
    sink: FileSink | None = None
    accept: str = _BINARY


IN_MEMORY = Destination()


@contextlib.contextmanager
def destination(out: FilePath | None) -> Iterator[Destination]:
    """Opens the result's destination. Enter it before the work, so that a bad path fails first."""
    if out is None:
        yield IN_MEMORY
        return
    if not isinstance(out, str | os.PathLike):
        raise InvalidRequestError(f"out= takes an array or a file's path, not {type(out).__name__}")
    path = Path(out)
    suffix = path.suffix.lower()
    if suffix and suffix not in _MEDIA_TYPE_OF_SUFFIX:
        advice = "; for that, use `tilemul matmul -o`" if suffix in _SUFFIXES_OF_THE_COMMAND else ""
        raise InvalidRequestError(f"out= writes {', '.join(_MEDIA_TYPE_OF_SUFFIX)}, and not {suffix}{advice}")
    try:
        with replacing(path) as file:
            yield Destination(path, FileSink(file), _MEDIA_TYPE_OF_SUFFIX.get(suffix, _BINARY))
    except InvalidRequestError as error:
        if error.status != HTTPStatus.NOT_ACCEPTABLE:
            raise
        reason = f"{suffix} holds one dense array, and no bfloat16; write a .safetensors file"
        raise InvalidRequestError(reason, status=error.status) from None


def post(
    path: str, body: raw.Body, headers: Mapping[str, str] | None = None, method: str = "POST"
) -> Request:
    headers = {"Content-Type": body.media_type, **(headers or {})}
    return Request(method, path, headers, Body(body.nbytes, body.__iter__))


def file_of(matrix: AnyMatrix | FileBytes) -> raw.Body:
    if isinstance(matrix, FileBytes):
        return raw.Body(_BINARY, b"", (matrix.data,))
    return encode_reply({"matrix": matrix})


def result_of(reply: Reply, to: Destination = IN_MEMORY) -> Any:
    """Checks a reply, and returns the file's path or what it holds: arrays, or a SciPy matrix."""
    if to.sink is not None:
        with to.sink.mapped() as body:
            if not _holds_arrays(body, to.accept):
                raise reply.foreign(body[:200])
        return to.path
    try:
        outputs = decode_reply(reply.body)
    except BadFileError as error:
        raise reply.foreign() from error
    return as_result(outputs)


def _holds_arrays(body: raw.Buffer, accept: str) -> bool:
    """True if a file has the form that was asked for. A binary one must be as long as its header says."""
    if accept == json_arrays.MEDIA_TYPE:
        return bool(_JSON_ARRAYS.match(body)) and body[-1:] == b"}"
    try:
        if accept == tensors.MEDIA_TYPE or (accept == _BINARY and tensors.recognises(body)):
            tensors.decode(body)
        else:
            npy.inspect(body, len(body))
    except BadFileError:
        return False
    return True
