"""Checks who may make a request.

The API key opens every route, and the read key only those in `_READ_ROUTES`.

Without a key the server listens on loopback only, and answers only the user that it runs as. What is left is
a web page in that user's browser: it can post to localhost, or point its own name at 127.0.0.1. `Origin`
gives away the first, and `Host` the second.
"""

import hashlib
import hmac
import re

from pydantic import SecretStr

from tilemul._contract.errors import ForbiddenError, UnauthorizedError

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PUBLIC_PATHS = HEALTH_PATHS | {"/", "/docs", "/docs/openapi.json", "/openapi.json"}
_PUBLIC_FOLDERS = ("/docs/assets/", "/dashboard/assets/")
_LOOPBACK_HOST = re.compile(rb"(localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)

# A product's route also refuses `store_as` to the read key, and a job's route the jobs that others started.
_READ_ROUTES = (
    "POST /v1/(matmul|explain|jobs|pack|unpack)",
    "GET /v1/matrices(/{ref}(/data|/diagonal)?)?",
    "POST /v1/matrices/{ref}/rows",
    "GET /v1/collections(/{name})?",
    "POST /v1/collections/{name}/(search|get|count|rows)",
    "GET /v1/jobs/{id}(/result|/events|/trace)?",
    "DELETE /v1/jobs/{id}(/result)?",
    "GET /v1/(cache|cluster)",
    "GET /metrics",
    "GET /v2",
    "GET /v2/models/{name}(/versions/{version})?(/config|/ready)?",
    "POST /v2/models/{name}(/versions/{version})?/infer",
)
_READ_ROUTE = re.compile(re.sub(r"\{\w+\}", "[^/]+", "|".join(_READ_ROUTES)))


def read_only_error(refused: str) -> ForbiddenError:
    return ForbiddenError(f"the key is read-only, so it may not {refused}; use the server's API key")


def _digest(key: bytes) -> bytes:
    """The key's hash. Comparing hashes in constant time hides the key's length too."""
    return hashlib.sha256(key).digest()


class Access:
    """Checks a request's key, or without keys its user, host and origin, before anything else looks at it."""

    def __init__(self, api_key: SecretStr | None, read_key: SecretStr | None) -> None:
        self._api_digest, self._read_digest = (
            b"" if key is None else _digest(key.get_secret_value().encode()) for key in (api_key, read_key)
        )

    def admit(
        self, method: str, path: str, headers: dict[bytes, bytes], *, is_own_user: bool = False
    ) -> bool:
        """Raises unless the request may go on. Returns whether it is read-only."""
        if not self._api_digest:
            if not is_own_user and path not in HEALTH_PATHS:
                raise ForbiddenError(
                    "without an API key, this server answers only the user who started it; "
                    "to share it, start it with TILEMUL_API_KEY set, and send that key"
                )
            _check_local(headers)
            return False
        if path in _PUBLIC_PATHS or path.startswith(_PUBLIC_FOLDERS):
            return True
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError(
                "this server needs its API key, sent as `Authorization: Bearer KEY`; "
                "for the SDK and the command line, set TILEMUL_API_KEY"
            )
        digest = _digest(key.strip())
        if hmac.compare_digest(digest, self._api_digest):
            return False
        if not hmac.compare_digest(digest, self._read_digest):
            raise UnauthorizedError("the API key is wrong")
        if not _READ_ROUTE.fullmatch(route := f"{method} {path}"):
            raise read_only_error(f"call {route[:140]!r}")
        return True


def _check_local(headers: dict[bytes, bytes]) -> None:
    host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
    if not _LOOPBACK_HOST.fullmatch(host):
        raise ForbiddenError(
            "without an API key, this server answers only to the Host localhost, 127.0.0.1 or [::1]; "
            "use one of those, or start it with a key"
        )
    if origin is not None and origin.lower() != b"http://" + host.lower():
        raise ForbiddenError("without an API key, this server refuses pages from another Origin")
