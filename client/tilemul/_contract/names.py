"""What may be stored and what it may be called, on a server or embedded. A name never becomes a path."""

import re

from tilemul._contract.errors import InvalidRequestError, NotFoundError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
RESERVED_NAME = "matmul"  # the inference model that takes both operands
_NAME = re.compile(NAME_PATTERN)


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{name[:140]!r} cannot be a name: use up to 128 ASCII letters, digits, dots, dashes and "
            "underscores, starting with a letter or a digit"
        )
    if name == RESERVED_NAME:
        raise InvalidRequestError(f"the name {name!r} is reserved; choose another")


def check_storable(shape: tuple[int, ...]) -> None:
    if not shape:
        raise InvalidRequestError("a single number cannot be stored; a matrix has at least one dimension")


def not_stored(ref: str) -> NotFoundError:
    kind = "has the id" if ":" in ref else "is named"
    return NotFoundError(f"no stored matrix {kind} {ref[:140]!r}; store it first, or list what is stored")
