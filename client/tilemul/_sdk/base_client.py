"""What `Client` and `AsyncClient` have in common beside their calls: how they are made."""

import math
from abc import ABC, abstractmethod

from tilemul._contract.errors import InvalidRequestError
from tilemul._http.endpoint import Endpoint, find_endpoint
from tilemul._http.transport import Transport
from tilemul._sdk.backend import Backend
from tilemul._sdk.remote import Remote


class BaseClient(ABC):
    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
    ) -> None:
        """Nothing is sent until the first call.

        `url` and `api_key` default to TILEMUL_URL and TILEMUL_API_KEY. `timeout` bounds network silence
        in seconds, not a product's length. `retries` is how often a request is sent again after a broken
        connection or a busy server.
        """
        if timeout is not None and not 0 < timeout < math.inf:
            raise InvalidRequestError("timeout must be a number of seconds above 0, or None for no limit")
        self._backend: Backend = Remote(self._transport(find_endpoint(url, api_key), timeout), retries)

    @staticmethod
    @abstractmethod
    def _transport(endpoint: Endpoint, timeout: float | None) -> Transport: ...

    @property
    def url(self) -> str:
        return self._backend.server("url").transport.endpoint.url

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"
