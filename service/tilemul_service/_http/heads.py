"""Reads a request's headers, and refuses those that make it ambiguous or that cannot be honoured."""

import re

from starlette.types import Scope

from tilemul._contract.errors import InvalidRequestError

# Several lines of one of these are one list. Two of `Host` become a value that is no host.
_JOINED = frozenset(
    {b"accept", b"content-encoding", b"host", b"if-match", b"if-none-match", b"prefer", b"transfer-encoding"}
)
_HOST = re.compile(rb"(\[[0-9A-Za-z:.%_~-]+\]|[\w.~%!$&'()*+,;=-]+)(:\d*)?")


def headers_of(scope: Scope) -> dict[bytes, bytes]:
    lines = scope["headers"]
    headers = dict(lines)
    if len(headers) < len(lines):
        for name in _JOINED.intersection(headers):
            headers[name] = b", ".join(value for each, value in lines if each == name)
    return headers


def check_head(scope: Scope, headers: dict[bytes, bytes]) -> None:
    host = headers.get(b"host")
    if not (scope["http_version"] == "1.0" if host is None else _HOST.fullmatch(host)):
        raise InvalidRequestError(
            "a request needs exactly one Host header, which names the server", status=400
        )
    if headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
        raise InvalidRequestError(
            "the only Transfer-Encoding is chunked; name a compression in Content-Encoding", status=400
        )
    if b"content-range" in headers and scope["method"] != "GET":
        raise InvalidRequestError(
            "a body cannot come in parts; send it whole, without Content-Range", status=400
        )
