"""The I/O that `Client` and `AsyncClient` do not share.

All else is written once, as coroutines over this interface. The blocking transport's coroutines
never suspend, so `Client` runs them to the end with no event loop.
"""

from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

from tilemul._contract.errors import ConnectionFailedError
from tilemul._http.endpoint import Endpoint

T = TypeVar("T")

PIECE_BYTES = 1 << 20
"""The most that is moved between two looks at the clock, the progress bar and the other side."""

_CONNECT_SECONDS = 10.0  # then a new try is quicker than the system's ever rarer SYNs


class Body(NamedTuple):
    """Bytes of a known length. `chunks` starts afresh at each call, so a request can be sent again."""

    nbytes: int
    chunks: Callable[[], Iterable[bytes | memoryview]]

    def pieces(self) -> Iterator[memoryview]:
        for chunk in self.chunks():
            view = memoryview(chunk)
            for start in range(0, len(view), PIECE_BYTES):
                yield view[start : start + PIECE_BYTES]


NO_BODY = Body(0, tuple)


class Request(NamedTuple):
    """One HTTP request, without the headers that every request carries."""

    method: str
    target: str  # path and query, already quoted
    headers: Mapping[str, str] = MappingProxyType({})
    body: Body = NO_BODY
    timeout: float | None = None  # seconds of silence, where that is less than the client allows


class Response(Protocol):
    """A reply whose head has arrived. It must be closed."""

    status: int
    headers: Mapping[str, str]  # names in lower case

    async def read_into(self, window: memoryview) -> int:
        """Fill some of `window`, and say how much: 0 at the end of the body. One that is cut short raises."""

    async def read_some(self, timeout: float | None) -> bytes:
        """Whatever comes next, or nothing at the end of the body."""

    async def close(self) -> None: ...


class Transport(Protocol):
    """Moves requests and replies. It fails with `ConnectionFailedError`, or `SilenceError` for a timeout."""

    endpoint: Endpoint
    timeout: float | None

    async def send(self, request: Request) -> Response: ...

    async def sleep(self, seconds: float) -> None: ...

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work that may be too long for an event loop."""

    async def close(self) -> None: ...


class SilenceError(ConnectionFailedError):
    """The server said nothing, or took no connection, for `seconds`."""

    seconds = 0.0


def finish(operation: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, and returns its value."""
    try:
        operation.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise AssertionError("a blocking operation suspended")


def connect_seconds(timeout: float | None) -> float:
    return min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)


def connection_failure(endpoint: Endpoint, cause: BaseException | str) -> ConnectionFailedError:
    reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
    route = " through the proxy" if endpoint.proxy else ""
    return ConnectionFailedError(
        f"the connection to {endpoint.url}{route} failed ({reason}); is `tilemul serve` running there?"
    )


def silence(endpoint: Endpoint, seconds: float | None, *, connecting: bool = False) -> SilenceError:
    error = SilenceError(
        f"{endpoint.url} is silent and takes no connection; check the address, the network and the server"
        if connecting
        else f"{endpoint.url} fell silent; check the server, or give the client a longer timeout"
    )
    error.seconds = seconds or 0
    return error
