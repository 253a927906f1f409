"""The state of one request, which the gate makes and hands to the route."""

import asyncio
import itertools
import re
import secrets
import time
from collections.abc import Callable, Collection

from starlette.requests import Request
from starlette.types import Scope

from tilemul._contract.csr import Csr
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.quantized import Quantized
from tilemul_service._http.access import read_only_error
from tilemul_service._http.conditions import Conditions
from tilemul_service._http.heads import headers_of
from tilemul_service._http.negotiation import choose_form, choose_safetensors
from tilemul_service._requests.products import AcceptedProduct
from tilemul_service._service import Service
from tilemul_service._settings import PATH_PREFIX
from tilemul_workers import FileMapping, ProductRequest

_SAFE_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_PROCESS_TAG = secrets.token_hex(4)
_numbers = itertools.count(1)


class Exchange:
    """One request and its reply: who asks, and what must be released when it is over."""

    __slots__ = (
        "began",
        "cleanups",
        "conditions",
        "headers",
        "id",
        "mappings",
        "read_only",
        "service",
        "status",
    )

    def __init__(self, service: Service, scope: Scope) -> None:
        self.service = service
        self.began = time.perf_counter()
        self.headers = headers_of(scope)
        self.conditions = Conditions.of(self.headers)
        given = self.headers.get(b"x-request-id", b"")
        self.id = given.decode() if _SAFE_ID.fullmatch(given) else f"{_PROCESS_TAG}-{next(_numbers)}"
        self.read_only = True  # until the gate has seen its key
        self.status: int | None = None  # set when the reply starts
        self.cleanups: list[Callable[[], object]] = []  # called when the reply is over, however it went
        self.mappings: list[
            FileMapping
        ] = []  # of the stored files that the reply comes from; the gate checks them
        scope["exchange"] = self

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def check_id(self, id: str | None) -> None:
        """Raises unless the request's conditions let it change the target, which has this id or is absent."""
        if self.conditions:
            self.conditions.check_id(id)

    def location(self, path: str) -> dict[str, str]:
        """The `Location` header for one of our paths, after the prefix that a proxy took off the request."""
        forwarded = self.header(b"x-forwarded-prefix")
        prefix = forwarded if re.fullmatch(PATH_PREFIX, forwarded) else self.service.settings.root_path
        return {"location": (prefix or "").rstrip("/") + path}

    async def accept(self, asked: ProductRequest) -> AcceptedProduct:
        """Checks a product, and holds it until the reply is over."""
        if self.read_only and asked.options.store_as is not None:
            raise read_only_error("use store_as")
        if self.read_only and asked.options.out is not None:
            raise read_only_error("write to a location")
        accepted = await self.service.products.accept(asked)
        self.cleanups.append(accepted.release)
        return accepted

    async def load(self, ref: str) -> tuple[str, AnyMatrix]:
        """Returns a stored matrix's id and values, and holds it until the reply is over."""
        content = self.service.matrices.hold(ref)
        self.cleanups.append(content.release)
        operand = await asyncio.to_thread(content.load)
        self.mappings += operand.mappings
        return content.id, operand.data

    def form_for(self, outputs: Collection[AnyMatrix], *, in_json: bool) -> str:
        """Chooses the media type for a reply of these arrays."""
        if any(isinstance(each, Quantized) for each in outputs):
            return choose_safetensors(self.header(b"accept"))
        dtypes, sparse = [each.dtype for each in outputs], any(isinstance(each, Csr) for each in outputs)
        return choose_form(self.header(b"accept"), dtypes, in_json=in_json, sparse=sparse)


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange


def service_of(request: Request) -> Service:
    return exchange_of(request).service
