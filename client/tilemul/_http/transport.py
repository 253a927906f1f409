"""Requests, network failures, and what lets `Client` and `AsyncClient` share their code.

All of it is written once, as coroutines over a transport. The blocking transport's coroutines never suspend,
so `Client` runs them to the end with no event loop.
"""

import functools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from tilemul._contract.errors import ConnectionFailedError, refuse_if_out_of_memory
from tilemul._contract.float_mode import in_default_mode
from tilemul._http.endpoint import Endpoint

T = TypeVar("T")
_P = ParamSpec("_P")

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


class SilenceError(ConnectionFailedError):
    """The server said nothing, or took no connection, for `seconds`."""

    seconds = 0.0


@in_default_mode
def finish(operation: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, and returns its value."""
    try:
        operation.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    except (MemoryError, OSError) as error:
        refuse_if_out_of_memory(error)
        raise
    raise AssertionError("a blocking operation suspended")


def blocking(
    method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, _P], T]:
    """Turns an async method into the blocking class's, with the same signature and docstring."""

    @functools.wraps(method)
    def run(self: Any, /, *args: _P.args, **keywords: _P.kwargs) -> T:
        return finish(method(self, *args, **keywords))

    return run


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
