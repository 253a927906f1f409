"""Options in a query string. Names stand as they are; everything else is JSON: `clamp=[0,null]`."""

from collections.abc import Iterable, Mapping
from typing import Any

from tilemul._contract import json_arrays
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.options import MASK_OPTIONS, Options

# A stored matrix may well be called "2024" or "true".
_NAMES = frozenset({"a", "b", "x", "store_as", "out", "tensor", "delimiter", "decimal"})


def given(options: Options) -> dict[str, Any]:
    """The options that the caller set, which are all that need to travel."""
    return {name: getattr(options, name) for name in sorted(options.model_fields_set)}


def encode(options: Mapping[str, Any]) -> dict[str, str]:
    """Turns options into query parameters, not yet percent-encoded. Those that are None are left out."""
    return {
        name: value if isinstance(value, str) else json_arrays.dumps(value).decode().strip('"')
        for name, value in options.items()
        if value is not None
    }


def decode(parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Values for `parse_options`, which judges them, from percent-decoded parameters."""
    options: dict[str, Any] = {}
    for name, text in parameters:
        if name in options:
            raise InvalidRequestError(
                f"the query gives {name[:60]!r} more than once; write a list as JSON, such as [0,null]"
            )
        is_name = name in _NAMES or (name in MASK_OPTIONS and not text.startswith(("[", "{", '"')))
        options[name] = text if is_name else _value(name, text)
    return options


def _value(name: str, text: str) -> Any:
    try:
        return json_arrays.loads(text, f"option {name[:60]!r}")
    except BadFileError as error:
        if text.startswith("["):
            raise InvalidRequestError(str(error)) from None
        return text
