"""How the parts of an embedded backend reach its library, even from a signal handler or a finalizer."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from tilemul._contract.errors import Error
from tilemul_workers import EmbeddedLibrary

if TYPE_CHECKING:
    from tilemul_workers import Storage

_T = TypeVar("_T")
NO_LIMIT = 2**62  # as a page's limit
CLOSED = "this client is closed"


class _Thread(threading.local):
    is_calling = False  # so a call that begins now comes from a signal handler or a finalizer


class LibraryAccess:
    """A library until it is closed, and which threads are in a call of it."""

    def __init__(self, library: EmbeddedLibrary) -> None:
        self.open_library: EmbeddedLibrary | None = library
        self._thread = _Thread()

    @property
    def library(self) -> EmbeddedLibrary:
        return self.open_library or refuse_closed()

    def _nested(self) -> Self:
        """A copy for one call that has interrupted another on the same thread."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), open_library=self.library.nested(), _thread=_Thread())
        return twin


def reentrant(cls: type[_T]) -> type[_T]:
    """Makes a class's coroutines safe to call while the same thread is within another call."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        async def call(self: LibraryAccess, *arguments: Any) -> Any:
            if (thread := self._thread).is_calling:
                return await call(self._nested(), *arguments)
            try:
                thread.is_calling = True
                return await method(self, *arguments)
            finally:
                thread.is_calling = False

        return call

    for name, member in list(vars(cls).items()):
        if inspect.iscoroutinefunction(member) and name not in ("compute", "close"):
            setattr(cls, name, guarded(member))
    return cls


def refuse_closed() -> NoReturn:
    raise Error(CLOSED)


def new_storage() -> "Storage":
    from tilemul_workers import Storage  # few programs need it

    return Storage()
