"""How an embedded client and its handles reach another process.

A forked child has its own copy of the library, and finds it by a token. For any other process, or a file, a
matrix takes its values along, and a client or a collection refuses. Loading raises nothing for what is
missing, because a pool hangs if its worker cannot load a task.
"""

import contextlib
import os
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from tilemul._contract.errors import Error, InvalidRequestError
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.records import MatrixRecord
from tilemul._http.transport import finish
from tilemul._sdk import forks
from tilemul._sdk.embedded import _shared

if TYPE_CHECKING:
    from tilemul._sdk.in_process import InProcess

_by_token: "weakref.WeakValueDictionary[str, InProcess]" = weakref.WeakValueDictionary()


class Identity:
    """Names one backend in its process and in those forked from it."""

    def __init__(self, backend: "InProcess") -> None:
        self.token, self.made_at = os.urandom(16).hex(), time.time()
        _by_token[self.token] = backend

    def refuse(self) -> NoReturn:
        raise InvalidRequestError(
            "an embedded client and its collections can be pickled only for multiprocessing workers that are "
            "forked after it was made; send a Matrix, which takes its values along, or use a server"
        )

    def for_workers(self) -> tuple[Any, ...]:
        """What `multiprocessing` sends for the backend."""
        return self.refuse() if forks.may_lack(self.made_at) else (_inherited, (self.token,))


class Home(NamedTuple):
    """Loads as the backend with this token, or where there is none, as the one of `tilemul.matmul`."""

    token: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _home, (self.token,)


class Parcel(NamedTuple):
    """A stored matrix on its way. It loads as a backend that holds it, and its record there."""

    backend: "InProcess"
    record: MatrixRecord

    def __reduce__(self) -> tuple[Any, ...]:
        values = finish(self.backend.values_of(self.record.id))
        return _unpacked, (self.backend.identity.token, self.record, values)


class _LeftBehind:
    """Stands for a backend that was sent before its worker was started, and then not by a fork."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Error("this embedded client lives in another process; fork the workers, or use a server")


def _inherited(token: str) -> "InProcess | _LeftBehind":
    return _by_token.get(token) or _LeftBehind()


def _home(token: str) -> "InProcess":
    origin = _by_token.get(token)
    return origin if origin and origin.open_library else _shared()._backend


def _unpacked(token: str, record: MatrixRecord, values: AnyMatrix | None) -> tuple["InProcess", MatrixRecord]:
    backend = _home(token)
    with contextlib.suppress(Error):
        return backend, finish(backend.adopt(record, None))
    if backend.has_folder:  # there, it would outlast its handles
        backend = _shared()._backend
    return backend, record if values is None else finish(backend.adopt(record, values))


def _parcel_for_workers(parcel: Parcel) -> tuple[Any, ...]:
    identity, record = parcel.backend.identity, parcel.record
    if forks.all_have(max(identity.made_at, record.created.timestamp())):
        return _unpacked, (identity.token, record, None)
    return parcel.__reduce__()


ForkingPickler.register(Parcel, _parcel_for_workers)
