"""JSON that carries numbers: non-finite values as strings, whole numbers exact, nesting limited."""

import codecs
import json
import math
import re
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np
import pydantic_core

from tilemul._contract.errors import BadFileError
from tilemul._contract.raw import MAX_DIMENSIONS, Buffer

MEDIA_TYPE = "application/json"
MAX_NESTING = MAX_DIMENSIONS + 8  # an array, and the objects around it
EXACT_BELOW = 2.0**53  # float64 holds every whole number below this
NON_FINITE = ("NaN", "Infinity", "-Infinity")

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class LargeNumber(float):
    """A number too large for float64 to keep all its digits, which a 64-bit integer type may yet need."""

    exact: Decimal


def parse_number(text: str) -> float:
    """The float nearest to a decimal number."""
    value = float(text)
    if abs(value) < EXACT_BELOW:
        return value
    if math.isinf(value):
        raise BadFileError(f"the number {text[:40]} is out of range for every type")
    large = LargeNumber(value)
    large.exact = Decimal(text)
    return large


def dumps(value: Any) -> bytes:
    """Encodes a value as JSON. It may hold arrays and NumPy scalars."""
    return pydantic_core.to_json(value, inf_nan_mode="strings", fallback=lambda array: array.tolist())


def loads(source: Buffer | str, what: str = "the body", *, max_nesting: int = MAX_NESTING) -> Any:
    """The value of a JSON text; `what` names it in the error. `long_json` is for text that may be long."""
    try:
        raw = source.encode() if isinstance(source, str) else bytes(source)
        if nests_deeper(raw, max_nesting):
            raise too_deep(what, max_nesting)
        return DECODER.decode(raw.removeprefix(codecs.BOM_UTF8).decode())
    except ValueError as error:
        raise refusal(error, what) from None


def refusal(error: ValueError, what: str) -> BadFileError:
    """Turns an error from decoding or parsing into a `BadFileError`."""
    if isinstance(error, BadFileError):
        return error
    if isinstance(error, json.JSONDecodeError):
        return BadFileError(
            f"{what} is not valid JSON: {_cause(error)} at line {error.lineno}, column {error.colno}"
        )
    if isinstance(error, UnicodeError):
        return BadFileError(f"{what} is not valid JSON: it is not UTF-8 text")
    return BadFileError(
        f"{what} holds a number that is out of range for every type"
    )  # too many digits for `int`


def too_deep(what: str, max_nesting: int) -> BadFileError:
    return BadFileError(f"{what} nests JSON deeper than {max_nesting} levels")


def repeated_member(name: str) -> BadFileError:
    return BadFileError(f"a JSON object has the member {name[:60]!r} more than once")


def outside_strings(raw: bytes) -> bytes:
    """A JSON text without its strings."""
    return _STRING.sub(b"", raw)


def nests_deeper(raw: bytes, levels: int) -> bool:
    if raw.count(b"[") + raw.count(b"{") <= levels:
        return False
    steps = np.frombuffer(outside_strings(raw).translate(_BRACKET_STEPS, _NOT_BRACKETS), np.int8)
    # The depth passes any limit below 127 before eight bits can wrap.
    return bool(steps.cumsum(dtype=np.int8).max(initial=0) > levels)


def _cause(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma stands before the closing bracket"
    return error.msg.removesuffix(" at")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise repeated_member(name)
    return members


DECODER = json.JSONDecoder(parse_float=parse_number, object_pairs_hook=_object)
