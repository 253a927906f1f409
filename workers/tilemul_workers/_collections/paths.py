"""Where a field's name leads in a row. A dot reaches into objects, and into lists of them."""

from collections.abc import Iterator
from typing import Any


def items_of(value: Any) -> list[Any]:
    """A list's items, or else the value alone."""
    return value if isinstance(value, list) else [value]


def places_of(within: dict[str, Any], name: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each object that holds the field, with the field's name there."""
    if name in within:
        yield within, name
    for own, value in within.items() if "." in name else ():
        if name.startswith(own + "."):
            for item in items_of(value):
                if isinstance(item, dict):
                    yield from places_of(item, name[len(own) + 1 :])


def new_place(within: dict[str, Any], name: str) -> tuple[dict[str, Any], str]:
    """Where a field that a row lacks is added: to the innermost object that its name leads into."""
    for own, value in within.items() if "." in name else ():
        if isinstance(value, dict) and name.startswith(own + "."):
            return new_place(value, name[len(own) + 1 :])
    return within, name


def may_overlap(one: str, other: str) -> bool:
    """True if a change to one field may change the other."""
    return one.partition(".")[0] == other.partition(".")[0]
