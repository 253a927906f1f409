"""Evaluates a request's preconditions (RFC 9110, section 13).

A matrix's entity tag is its id, and a download's is the id of its matrix or job with the form after it.
Nothing else has a tag, and nothing has a time of modification.
"""

import contextlib
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Self

from tilemul._contract.errors import ConflictError
from tilemul_service._http.negotiation import JSON, NPY, SAFETENSORS

_HEADERS = (b"if-match", b"if-none-match", b"if-unmodified-since")
# These routes know their target. The gate evaluates every other write, as one on a target with no tag.
_SELF_CHECKING = re.compile(
    "GET .*|POST /v1/matrices|PUT /v1/(names|collections)/[^/]+|DELETE /v1/(matrices/[^/]+|jobs/[^/]+/result)"
)


def entity_tag(id: str, form: str | None = None) -> str:
    return f'"{id}"' if form is None else f'"{id}-{form.rpartition("/")[2]}"'


def is_self_checking(method: str, path: str) -> bool:
    return _SELF_CHECKING.fullmatch(f"{method} {path}") is not None


@dataclass(frozen=True)
class Conditions:
    """A request's conditional headers. One that it lacks is None."""

    if_match: str | None = None
    if_none_match: str | None = None
    if_unmodified_since: str | None = None

    @classmethod
    def of(cls, headers: Mapping[bytes, bytes]) -> Self | None:
        """None for a request that has none."""
        if headers.keys().isdisjoint(_HEADERS):
            return None
        return cls(*(headers[name].decode("latin-1") if name in headers else None for name in _HEADERS))

    def check_id(self, id: str | None) -> None:
        """Raises unless a write may change the target that has this id now. None is for an absent one."""
        tags = {entity_tag(id, form) for form in (None, JSON, NPY, SAFETENSORS)} if id else set()
        self._check_write(tags, f"its ETag is {entity_tag(id)}" if id else "it does not exist")

    def check_untagged(self) -> None:
        """Raises unless a write may change a target that exists, and has no tag."""
        self._check_write({""}, "only a matrix has an ETag, and only its own routes compare it")

    def check_read(self, tag: str) -> None:
        """Raises unless a `GET` may be answered with the representation that has this tag."""
        if self.if_match is not None and not _matches(self.if_match, {tag}):
            raise _failed("If-Match", f"its ETag is {tag}")

    def is_unmodified(self, tag: str) -> bool:
        """Checks a `GET`, and returns whether it is to be answered with 304."""
        self.check_read(tag)
        return self.if_none_match is not None and _matches(self.if_none_match.replace("W/", ""), {tag})

    def _check_write(self, tags: set[str], state: str) -> None:
        if self.if_match is not None:
            if not _matches(self.if_match, tags):
                raise _failed("If-Match", state)
        elif tags and _is_past(self.if_unmodified_since):
            raise _failed("If-Unmodified-Since", "the server keeps no times of modification; use If-Match")
        if self.if_none_match is not None and _matches(self.if_none_match.replace("W/", ""), tags):
            raise _failed("If-None-Match", state)


def _matches(header: str, tags: set[str]) -> bool:
    given = {tag.strip() for tag in header.split(",")} - {""}
    return bool(tags) if "*" in given else not given.isdisjoint(tags)


def _is_past(date: str | None) -> bool:
    with contextlib.suppress(ValueError, OverflowError):  # what is not a date is ignored
        moment = parsedate_to_datetime(date or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() < int(time.time())
    return False


def _failed(header: str, state: str) -> ConflictError:
    return ConflictError(f"{header} does not hold for the target, so nothing was done: {state}", status=412)
