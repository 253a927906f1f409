"""What a client and its handles call: a server, or the library in this process.

The two backends have the same methods, which take and give records and arrays. They are coroutines, so that
`Client` and `AsyncClient` share them. For `Client` they never suspend, and `finish` runs them with no event
loop. Only `multiply` is a plain method, because a small embedded product takes a few microseconds.
"""

from typing import TYPE_CHECKING, TypeAlias

from tilemul._sdk.remote import Remote

if TYPE_CHECKING:
    from tilemul._sdk.in_process import InProcess

Backend: TypeAlias = "Remote | InProcess"
