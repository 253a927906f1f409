"""Locations: the addresses of operands and results that stay where they are."""

import re
from dataclasses import dataclass
from typing import Self, TypeGuard
from urllib.parse import unquote

from tilemul._contract.errors import InvalidRequestError

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}")
_UNUSABLE_PART = re.compile(r"\.{0,2}|.*[\x00-\x1f\x7f\\\ud800-\udfff].*", re.DOTALL)
_LONGEST = 4096


def is_location(value: object) -> TypeGuard[str]:
    """True for a string with `://`, which no stored name or id can have."""
    return isinstance(value, str) and "://" in value


@dataclass(frozen=True)
class Location:
    """A checked `file://` or `s3://` address. No part is empty, `.` or `..`."""

    text: str
    scheme: str
    parts: tuple[str, ...]  # for S3, the bucket comes first

    @classmethod
    def parse(cls, text: str) -> Self:
        """A `file://` path is percent-decoded, as `Path.as_uri` writes it. An S3 key stands as it is."""
        scheme, _, rest = text.partition("://")
        is_file = scheme == "file" and rest.startswith("/")
        path = (unquote(rest[1:]) if is_file else rest).removesuffix("/")
        parts = tuple(path.split("/")) if path else ()
        if not (is_file or (scheme == "s3" and parts and _BUCKET.fullmatch(parts[0]))):
            shown = re.sub("://.*@", "://...@", text, flags=re.DOTALL)  # it may hold a password
            raise InvalidRequestError(
                f"{shown[:200]!r} is not a location; write s3://BUCKET/PATH, or file:///ABSOLUTE/PATH"
            )
        if len(text) > _LONGEST or any(map(_UNUSABLE_PART.fullmatch, parts)):
            raise InvalidRequestError(
                f"the location {text[:200]!r} has a part that is empty, '.' or '..', holds a backslash or a "
                "control character, or is too long"
            )
        return cls(text, scheme, parts)

    def is_under(self, root: "Location") -> bool:
        return self.scheme == root.scheme and self.parts[: len(root.parts)] == root.parts

    def __str__(self) -> str:
        return repr(self.text[:300])
