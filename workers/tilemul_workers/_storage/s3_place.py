"""`s3://` locations, through obstore.

The endpoint and the credentials come from this process's `AWS_*` variables. The library's errors quote them,
so none of their text is passed on.
"""

import contextlib
import functools
import os
import re
import urllib.request
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import S3Store

from tilemul._contract.errors import Error, ForbiddenError, InvalidRequestError, NotFoundError, ServerError
from tilemul._contract.raw import Buffer
from tilemul_workers._storage.place import Entry, Place

_RETRIES = 5
_RETRY_SECONDS = 60
_SILENT_SECONDS, _REQUEST_SECONDS = 30.0, 600
_LISTED_AT_ONCE = 1000
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_KEYS = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
# With all the variables of one row, obstore gets its keys from there. Otherwise it would ask the instance
# metadata address.
_KEY_SERVICES = (
    {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"},
    {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"},
    {"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
)
_NO_PROXY_LISTENS = "http://127.0.0.1:0"
_STATUS = re.compile(r"status code: (\d{3})")


@functools.cache
def _first_user() -> int:
    return os.getpid()


def store_of(bucket: str) -> S3Store:
    if _first_user() != os.getpid():  # obstore's threads do not survive a fork, so a request would never end
        raise Error(
            "s3:// cannot be used in a process forked from one that used it; start workers by `spawn`"
        )
    return _store(bucket, frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_")))


@functools.lru_cache(maxsize=32)
def _store(bucket: str, variables: frozenset[tuple[str, str]]) -> S3Store:
    """A client, with its open connections. Without credentials, its requests are anonymous."""
    given = {name: value for name, value in variables if value}
    has_keys = given.keys() >= _KEYS
    asks_for_keys = not has_keys and (
        given.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
        or any(given.keys() >= names for names in _KEY_SERVICES)
    )
    endpoint = next((given[name] for name in _ENDPOINTS if name in given), "")
    config: Any = {} if has_keys or asks_for_keys else {"skip_signature": True}
    client: Any = {
        "allow_http": endpoint.startswith("http://"),
        "read_timeout": timedelta(seconds=_SILENT_SECONDS),
        "timeout": timedelta(seconds=_REQUEST_SECONDS),
    }
    if not asks_for_keys:
        client |= _confined_to(endpoint)
    return S3Store(
        bucket,
        config=config,
        client_options=client,
        retry_config={"max_retries": _RETRIES, "retry_timeout": timedelta(seconds=_RETRY_SECONDS)},
    )


def _confined_to(endpoint: str) -> dict[str, str]:
    """A client's options by which no redirect leads away from an endpoint. obstore always follows them."""
    if endpoint.startswith("http://"):
        return {"proxy_url": endpoint}
    if not endpoint or urllib.request.getproxies_environment().keys() & {"https", "all"}:
        return {}  # Amazon's own hosts, or the operator's proxy decides
    return {"proxy_url": _NO_PROXY_LISTENS, "proxy_excludes": urlsplit(endpoint).hostname or ""}


def _entry(meta: Any) -> Entry:
    return Entry(meta["size"], f"{meta['e_tag']} {meta['last_modified'].timestamp()}")


class S3Place(Place):
    """A prefix or an object in a bucket."""

    is_remote = True

    @property
    def _store(self) -> S3Store:
        return store_of(self.location.parts[0])

    def _path(self, key: str) -> str:
        return "/".join([*self.location.parts[1:], *filter(None, [key])])

    def entries(self) -> dict[str, Entry]:
        path = self._path("")
        with self._explained("list", ""):
            if path:  # first, since a key that may only read one object may not list
                with contextlib.suppress(FileNotFoundError, exceptions.PermissionDeniedError):
                    if (own := obstore.head(self._store, path))["size"]:  # an empty one marks a folder
                        return {"": _entry(own)}
            pages = obstore.list(self._store, path or None, chunk_size=_LISTED_AT_ONCE)
            start = len(path) + bool(path)
            return {x["path"][start:]: _entry(x) for page in pages for x in page if x["size"]}

    def get(self, key: str, part: slice = slice(None)) -> Buffer | None:
        start, options = part.start or 0, dict[str, Any]()
        if part.stop is not None:
            options["range"] = (start, part.stop)
        elif start:
            options["range"] = {"offset": start} if start > 0 else {"suffix": -start}
        with self._explained("read", key), contextlib.suppress(FileNotFoundError):
            return memoryview(obstore.get(self._store, self._path(key), options=options).bytes())  # type: ignore[arg-type]
        return None

    def put(self, key: str, data: Buffer, *, replace: bool = True) -> bool:
        mode: Any = "overwrite" if replace else "create"
        with self._explained("write", key), contextlib.suppress(exceptions.AlreadyExistsError):
            obstore.put(self._store, self._path(key), bytes(data), mode=mode, use_multipart=False)
            return True
        return False

    def delete(self, keys: Collection[str]) -> None:
        if keys:
            with self._explained("delete", ""):
                obstore.delete(self._store, list(map(self._path, keys)))

    @contextlib.contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            kind, reason = _meaning(error)
            raise kind(f"cannot {verb} {self.name_of(key)}: {reason}") from None


def _meaning(error: Exception) -> tuple[type[Error], str]:
    status = int(found[1]) if (found := _STATUS.search(str(error))) else None
    is_refused = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
    if is_refused or status in (401, 403):
        return (
            ForbiddenError,
            "the object store refused; check the AWS_* variables, and what their key may do",
        )
    if isinstance(error, FileNotFoundError) or status == 404:
        return NotFoundError, "there is no such bucket"
    if isinstance(error, exceptions.InvalidPathError | ValueError):
        return InvalidRequestError, "its path, or one of the AWS_* variables, cannot be used"
    if status is not None:
        return ServerError, f"the object store answered with status {status}"
    if "redirect" in str(error).lower():
        return ServerError, "the object store answered with a redirect; check AWS_REGION"
    if re.search("timed? ?out", str(error), re.IGNORECASE):
        return ServerError, "the object store did not answer in time"
    return ServerError, "the object store cannot be reached, or broke off; check the AWS_* variables"
