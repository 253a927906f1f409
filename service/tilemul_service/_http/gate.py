"""The one middleware. It admits a request before its body is read, answers errors, and keeps count."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilemul._contract.errors import BusyError
from tilemul_service._http.access import HEALTH_PATHS, Access
from tilemul_service._http.conditions import is_self_checking
from tilemul_service._http.exchange import Exchange
from tilemul_service._http.heads import check_head
from tilemul_service._http.problems import problem_response
from tilemul_service._logs import log
from tilemul_service._requests.problem import explained
from tilemul_service._requests.products import stopping_error
from tilemul_service._service import Service
from tilemul_workers import check_mappings, checked_after

_HUNG_UP = 499  # nginx's number for it
_PROBE_PATHS = HEALTH_PATHS | {"/metrics", "/dashboard/overview"}
_Endpoint = Callable[..., Awaitable[Response]]


class Gate:
    """The ASGI application that uvicorn calls, around FastAPI's."""

    def __init__(self, app: ASGIApp, service: Service, direct: Mapping[str, _Endpoint]) -> None:
        """Wraps the app. `direct` maps POST routes to endpoints that the gate calls itself.

        They read their own bodies, so FastAPI's layers would do nothing but cost as much as a small product.
        """
        self._app, self._service = app, service
        self._direct = [(compile_path(route)[0], route, endpoint) for route, endpoint in direct.items()]
        self._access = Access(service.settings.api_key, service.settings.read_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._service, scope)
        method, path = scope["method"], scope["path"]
        if method == "HEAD":  # every GET route takes it
            scope, send = {**scope, "method": "GET"}, _without_body(send)
        route, endpoint, parameters = self._direct_route(method, path)
        outcome: dict[str, str] = {}

        async def send_with_id(message: Message) -> None:
            check_mappings(exchange.mappings)
            if exchange.status is None:
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            await send(message)

        self._service.requests_in_progress += 1
        try:
            self._admit(scope, exchange)
            if endpoint is None:
                with checked_after(exchange.mappings):
                    await self._app(scope, receive, send_with_id)
            else:
                await (await endpoint(Request(scope, receive), *parameters))(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as failure:  # only a stopping server cancels requests
            error = (
                explained(failure, "request", exchange.id)
                if isinstance(failure, Exception)
                else stopping_error()
            )
            outcome["error"] = error.type
            exchange.mappings.clear()
            if exchange.status is None:
                await problem_response(error, path=path)(scope, receive, send_with_id)
        finally:
            self._service.requests_in_progress -= 1
            for cleanup in exchange.cleanups:
                cleanup()
            self._record(exchange, method, path, route or _route_of(scope), outcome)

    def _direct_route(self, method: str, path: str) -> tuple[str, _Endpoint | None, tuple[str, ...]]:
        for pattern, route, endpoint in self._direct if method == "POST" else ():
            if match := pattern.fullmatch(path):
                return route, endpoint, match.groups()
        return "", None, ()

    def _admit(self, scope: Scope, exchange: Exchange) -> None:
        service, method, path = self._service, scope["method"], scope["path"]
        check_head(scope, exchange.headers)
        is_own_user = scope["state"]["is_own_user"]
        exchange.read_only = self._access.admit(method, path, exchange.headers, is_own_user=is_own_user)
        if service.draining and method == "POST":
            raise stopping_error()
        if service.requests_in_progress > service.settings.max_requests and path not in HEALTH_PATHS:
            raise BusyError(f"{service.settings.max_requests:,} requests are in progress; try again later")
        if exchange.conditions and not is_self_checking(method, path):
            exchange.conditions.check_untagged()

    def _record(
        self, exchange: Exchange, method: str, path: str, route: str, outcome: dict[str, str]
    ) -> None:
        """Counts and logs a request. Its query and headers are left out: they may hold data, or a secret."""
        status, seconds = exchange.status or _HUNG_UP, time.perf_counter() - exchange.began
        self._service.metrics.requests.labels(method, route, status).inc()
        self._service.metrics.request_seconds.labels(route).observe(seconds)
        level = logging.DEBUG if path in _PROBE_PATHS else logging.WARNING if status >= 500 else logging.INFO
        id, ms = exchange.id, round(seconds * 1e3, 2)
        log(level, "request", request_id=id, method=method, path=path[:200], status=status, ms=ms, **outcome)


def _without_body(send: Send) -> Send:
    """Ends a reply with its headers. A stream then sees that it is over, and reads no further."""

    async def send_head(message: Message) -> None:
        if message["type"] == "http.response.start":
            await send(message)
            await send({"type": "http.response.body"})

    return send_head


def _route_of(scope: Scope) -> str:
    """The route's template. Paths are the client's to choose, so they would make for endless labels."""
    return getattr(scope.get("route"), "path", "other")
