"""Who may ask.

With an API key, whoever has it. Without one the server listens on loopback only, and the danger is a web page
in the user's own browser: it can post to localhost, or point its own name at 127.0.0.1. `Origin` gives away
the first, and `Host` the second.
"""

import hashlib
import hmac
import re

from pydantic import SecretStr

from tilemul._contract.errors import ForbiddenError, UnauthorizedError

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PUBLIC_PATHS = HEALTH_PATHS | {"/", "/docs", "/openapi.json"}
_PUBLIC_FOLDERS = ("/docs/assets/", "/dashboard/assets/")
_LOOPBACK_HOST = re.compile(rb"(localhost\.?|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key).digest()


class Access:
    def __init__(self, api_key: SecretStr | None) -> None:
        self._key_digest = None if api_key is None else _digest(api_key.get_secret_value().encode())

    def check(self, path: str, headers: dict[bytes, bytes]) -> None:
        if self._key_digest is None:
            _check_local(headers)
        elif path not in _PUBLIC_PATHS and not path.startswith(_PUBLIC_FOLDERS):
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer":
                raise UnauthorizedError(
                    "this server needs its API key, sent as `Authorization: Bearer KEY`; "
                    "for the SDK and the command line, set TILEMUL_API_KEY"
                )
            if not hmac.compare_digest(_digest(key.strip()), self._key_digest):
                raise UnauthorizedError("the API key is wrong")


def _check_local(headers: dict[bytes, bytes]) -> None:
    host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
    if not _LOOPBACK_HOST.fullmatch(host):
        raise ForbiddenError(
            "without an API key, this server answers only to the Host localhost, 127.0.0.1 or [::1]; "
            "use one of those, or start it with a key"
        )
    if origin is not None and origin.lower() != b"http://" + host.lower():
        raise ForbiddenError("without an API key, this server refuses pages from another Origin")
