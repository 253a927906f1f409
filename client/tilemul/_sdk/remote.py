"""The backend of a client that talks to a server."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import ConnectionFailedError, InvalidRequestError, NotFoundError
from tilemul._contract.files import report_notes
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.options import parse_options
from tilemul._contract.raw import Body
from tilemul._contract.records import JobRecord, MatrixRecord
from tilemul._contract.reports import CacheInfo
from tilemul._contract.sliced import is_fillable
from tilemul._contract.wire import query
from tilemul._contract.wire.messages import WireOperand, encode_request
from tilemul._display.plan import Plan
from tilemul._display.progress import progress_bars
from tilemul._http.channel import Reply, target
from tilemul._http.transport import Request, T, finish
from tilemul._sdk import arguments, remote_jobs
from tilemul._sdk.bodies import destination, file_of, post, result_of
from tilemul._sdk.operands import OperandLike, Out, Stored
from tilemul._sdk.remote_collections import RemoteCollections
from tilemul._sdk.remote_matrices import RemoteMatrices
from tilemul._sdk.result_arrays import ARRAYS, copy_into, copy_into_slices

if TYPE_CHECKING:
    from tilemul._sdk.backup_folder import BackupFolder

# How long a request waits for its product before it becomes a job. A job costs writes to the server's
# disk, and in return it reports progress and outlives a broken connection.
_WAIT_SECONDS = 10.0
_WAIT_SECONDS_WITH_BARS = 1.0

_READY_TO_SEND = (np.ndarray, Stored, str)


class Remote(RemoteMatrices, RemoteCollections):
    """A channel to a server, with a method for each route. See `Backend`."""

    def server(self, wanted: str) -> Self:
        """Returns the channel, for something that only a server can do."""
        return self

    async def compute(self, work: Callable[[], T]) -> T:
        return await self.transport.compute(work)

    def multiply(
        self,
        a: OperandLike,
        b: OperandLike,
        options: Mapping[str, Any],
        out: Out | None = None,
        progress: bool = False,
    ) -> Any:
        return finish(self.matmul(a, b, options, out, progress))

    def bind(self, b: OperandLike, options: Mapping[str, Any]) -> Callable[[OperandLike, Out | None], Any]:
        """Returns `multiply` for a right operand and options that never change."""
        return lambda x, out: self.multiply(x, b, options, out)

    async def matmul(
        self, a: OperandLike, b: OperandLike, options: Mapping[str, Any], out: Out | None, progress: bool
    ) -> Any:
        """Multiplies, as a job if that takes long. With `store_as`, the result is a `MatrixRecord`."""
        store_as = options.get("store_as")
        arguments.expect_one_destination(store_as, out)
        options, out = arguments.with_location(options, out)
        if is_fillable(out):
            return copy_into_slices(out, await self.matmul(a, b, options, None, progress))
        if isinstance(out, ARRAYS):
            return copy_into(out, await self.matmul(a, b, options, None, progress))
        body = await self._encoded(a, b, options)
        # A product that replaces its own operand must not run twice, and only a job remembers its key.
        replaces_operand = store_as is not None and any(isinstance(x, str) and x == store_as for x in (a, b))
        wait = min(
            _WAIT_SECONDS_WITH_BARS if progress else _WAIT_SECONDS, (self.transport.timeout or np.inf) / 2
        )
        headers = {
            "Idempotency-Key": os.urandom(16).hex(),
            "Prefer": f"respond-async, wait={round(wait, 3):g}",
        }
        with destination(out) as to, progress_bars(progress) as meter, _paths_explained(a, b):
            path = "/v1/jobs" if replaces_operand or options.get("out") else "/v1/matmul"
            request = post(path, body, headers | {"Accept": to.accept})
            reply = _noted(await self.fetch(request, sink=to.sink, meter=meter))
            if reply.status == 202:
                return await remote_jobs.see_through(self, reply.parse(JobRecord), to, meter)
            return result_of(reply, to) if store_as is None else reply.parse(MatrixRecord)

    async def submit(
        self, a: OperandLike, b: OperandLike, options: Mapping[str, Any], key: str | None, progress: bool
    ) -> JobRecord:
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise InvalidRequestError("idempotency_key must be printable ASCII, and not empty")
        headers = {"Idempotency-Key": key or os.urandom(16).hex()}
        for header, operand in (("Tilemul-A-Name", a), ("Tilemul-B-Name", b)):
            if isinstance(operand, Stored) and operand._record.name:
                headers[header] = operand._record.name  # it travels as an id, which may have several
        request = post("/v1/jobs", await self._encoded(a, b, options), headers)
        with progress_bars(progress) as meter, _paths_explained(a, b):
            return _noted(await self.fetch(request, meter=meter)).parse(JobRecord)

    async def explain(self, a: OperandLike, b: OperandLike, options: Mapping[str, Any]) -> Plan:
        with _paths_explained(a, b):
            return _noted(await self.fetch(post("/v1/explain", await self._encoded(a, b, options)))).parse(
                Plan
            )

    async def pack(self, x: OperandLike, tile: Sequence[int], inner: bool, outer: bool, pad: float) -> Array:
        return await self._move("pack", lambda: arguments.to_pack(x, tile, inner, outer, pad))

    async def unpack(self, x4: OperandLike, shape: Sequence[int], inner: bool, outer: bool) -> Array:
        return await self._move("unpack", lambda: arguments.to_unpack(x4, shape, inner, outer))

    async def backup(self, target: "BackupFolder") -> None:
        backoff = self.backoff(patient=False)
        while True:
            await self.fetch(Request("GET", "/v1/backup"), sink=target)
            if target.is_whole:
                return
            # Its length is not known beforehand, so a proxy may end it early and cleanly.
            await self.pause(backoff, ConnectionFailedError("the backup ended before its database came"))

    async def cache_info(self) -> CacheInfo:
        return await self.fetch_json("GET", "/v1/cache", CacheInfo)

    async def clear_cache(self) -> None:
        await self.delete("/v1/cache")

    async def _move(self, route: str, prepare: Callable[[], tuple[WireOperand, dict[str, Any]]]) -> Array:
        content, parameters = await self.compute(prepare)
        if isinstance(content, str):
            request = Request("POST", target(route, x=content, **query.encode(parameters)))
        else:
            request = post(target(route, **query.encode(parameters)), file_of(content))
        return np.asarray(result_of(_noted(await self.fetch(request))))

    async def _encoded(self, a: OperandLike, b: OperandLike, options: Mapping[str, Any]) -> Body:
        """Encodes the request for `a @ b`, off the event loop if an operand must be converted."""

        @in_default_mode
        def encode() -> Body:
            first, second, given, file_options = arguments.to_multiply(a, b, options)
            return encode_request(first, second, query.given(parse_options(given)) | file_options.given())

        is_ready = isinstance(a, _READY_TO_SEND) and isinstance(b, _READY_TO_SEND)
        return encode() if is_ready else await self.compute(encode)


def _noted(reply: Reply) -> Reply:
    """Logs what the server skipped in the request's files, and returns the reply."""
    if "tilemul-notes" in reply.headers:
        report_notes(json.loads(reply.headers["tilemul-notes"]))
    return reply


@contextlib.contextmanager
def _paths_explained(*operands: OperandLike) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise arguments.path_explained(error, *operands) from None
