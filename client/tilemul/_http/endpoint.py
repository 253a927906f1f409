"""Where a server is, and how to get to it: its address, the key, and any proxy."""

import base64
import contextlib
import ipaddress
import os
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self
from urllib.parse import SplitResult, quote, unquote, urlsplit

from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.version import VERSION

DEFAULT_URL = "http://127.0.0.1:8000"
_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Proxy:
    """A plain HTTP proxy."""

    host: str
    port: int
    headers: dict[str, str] = field(repr=False)


@dataclass(frozen=True)
class Endpoint:
    """A server's address, with the key and the proxy that reach it.

    A pickle holds only the address, and whoever loads it brings a key and a proxy. What `multiprocessing`
    sends to its workers holds them all, since it goes to no file.
    """

    secure: bool
    host: str
    port: int
    authority: str
    prefix: str  # the path under which a reverse proxy serves the API, without a trailing slash
    api_key: str | None = field(repr=False)
    proxy: Proxy | None

    @property
    def origin(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}"

    @property
    def url(self) -> str:
        return self.origin + self.prefix

    @property
    def headers(self) -> dict[str, str]:
        """The headers that every request carries."""
        headers = {"Host": self.authority, "User-Agent": f"tilemul/{VERSION}", "Accept-Encoding": "identity"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        return headers

    def __reduce__(self) -> tuple[Any, ...]:
        return find_endpoint, (self.url, None)

    def __deepcopy__(self, _: object) -> Self:
        return self


ForkingPickler.register(Endpoint, lambda endpoint: (Endpoint, tuple(vars(endpoint).values())))


def find_endpoint(url: str | None, api_key: str | None) -> Endpoint:
    """The endpoint that the arguments name, or else the environment."""
    parts, host, port = _split(url or os.environ.get("TILEMUL_URL") or DEFAULT_URL, "the server's URL")
    if parts.username is not None or parts.query or parts.fragment:
        raise InvalidRequestError("the server's URL takes no user, query or fragment; pass a key as api_key")
    if api_key is None:
        api_key = os.environ.get("TILEMUL_API_KEY")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise InvalidRequestError("the API key must be printable ASCII; does it end in a line break?")
    name = f"[{host}]" if ":" in host else host
    return Endpoint(
        secure=parts.scheme == "https",
        host=host,
        port=port,
        authority=name if parts.port is None else f"{name}:{port}",
        prefix=quote(parts.path.rstrip("/"), safe="/%"),
        api_key=api_key or None,
        proxy=_find_proxy(parts.scheme, host, port),
    )


def _split(url: str, what: str) -> tuple[SplitResult, str, int]:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        host = (parts.hostname or "").encode("idna").decode()
        if host and " " not in host and host.isprintable():
            return parts, host, parts.port or _DEFAULT_PORTS[parts.scheme]
    except (KeyError, ValueError):
        pass
    # The text is not quoted, since it may hold a password.
    raise InvalidRequestError(f"{what} must look like http://HOST:PORT or https://HOST")


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def _in_networks(host: str, no_proxy: str) -> bool:
    """True if the host is an address in a network that NO_PROXY lists. urllib compares only names."""
    for entry in no_proxy.replace(",", " ").split():
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(entry.replace("[", "").replace("]", ""), strict=False)
            if ipaddress.ip_address(host) in network:
                return True
    return False


def _find_proxy(scheme: str, host: str, port: int) -> Proxy | None:
    """The proxy that HTTP_PROXY, HTTPS_PROXY and NO_PROXY choose. A proxy's loopback is not ours."""
    if _is_this_machine(host):
        return None
    import urllib.request

    proxies = urllib.request.getproxies()
    url = proxies.get(scheme)
    if not url or urllib.request.proxy_bypass(f"{host}:{port}") or _in_networks(host, proxies.get("no", "")):
        return None
    variable = f"{scheme.upper()}_PROXY"
    parts, proxy_host, proxy_port = _split(url, variable)
    if parts.scheme != "http":
        raise InvalidRequestError(f"{variable} must be an http:// proxy, or NO_PROXY must list {host}")
    headers = {}
    if parts.username is not None:
        secret = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Proxy-Authorization"] = f"Basic {base64.b64encode(secret.encode()).decode()}"
    return Proxy(proxy_host, proxy_port, headers)
