"""JSON that carries numbers: non-finite values as strings, whole numbers exact, nesting limited."""

import json
import math
import re
from collections import Counter
from decimal import Decimal
from typing import Any

import numpy as np
import pydantic_core

from tilemul._contract.errors import BadFileError
from tilemul._contract.wire.raw import MAX_DIMENSIONS, Buffer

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
    """JSON of a value that may hold arrays and NumPy scalars."""
    return pydantic_core.to_json(value, inf_nan_mode="strings", fallback=lambda array: array.tolist())


def loads(source: Buffer | str, what: str = "the body", *, max_nesting: int = MAX_NESTING) -> Any:
    """The value of a JSON text; `what` names it in the error."""
    try:
        raw = source.encode() if isinstance(source, str) else bytes(source)
        if _nests_deeper(raw, max_nesting):
            raise BadFileError(f"{what} nests JSON deeper than {max_nesting} levels")
        return _DECODER.decode(raw.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        reason = f"{_cause(error)} at line {error.lineno}, column {error.colno}"
        raise BadFileError(f"{what} is not valid JSON: {reason}") from None
    except UnicodeError:
        raise BadFileError(f"{what} is not valid JSON: it is not UTF-8 text") from None
    except BadFileError:
        raise
    except ValueError:  # Python's limit on the digits of an integer
        raise BadFileError(f"{what} holds a number that is out of range for every type") from None


def _nests_deeper(raw: bytes, levels: int) -> bool:
    if raw.count(b"[") + raw.count(b"{") <= levels:
        return False
    steps = np.frombuffer(_STRING.sub(b"", raw).translate(_BRACKET_STEPS, _NOT_BRACKETS), np.int8)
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
        raise BadFileError(f"a JSON object has the member {name[:60]!r} more than once")
    return members


_DECODER = json.JSONDecoder(parse_float=parse_number, object_pairs_hook=_object)
