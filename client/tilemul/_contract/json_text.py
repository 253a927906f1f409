"""Writes and reads the JSON of ids, metadata and filters.

Text from PDFs and file names can hold half of a surrogate pair. JSON has an escape for it, which the fast
writer and reader refuse and the standard library's take.
"""

import json
from typing import Any

import pydantic_core


def to_json(value: Any) -> bytes:
    """A value of JSON's own types as compact JSON on one line."""
    try:
        return pydantic_core.to_json(value)
    except ValueError:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")


def from_json(text: bytes) -> Any:
    try:
        # A value in the parser's cache would pin the memory of all the rows around it.
        return pydantic_core.from_json(text, cache_strings="keys")
    except ValueError as error:
        try:
            return json.loads(text.decode())
        except RecursionError:
            raise error from None
