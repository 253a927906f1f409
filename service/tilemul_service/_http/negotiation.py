"""Chooses a reply's form from the `Accept` header."""

import functools
from collections.abc import Collection

from tilemul._contract import json_arrays
from tilemul._contract.dtypes import DType
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.wire import npy, tensors

JSON, NPY, SAFETENSORS = json_arrays.MEDIA_TYPE, npy.MEDIA_TYPE, tensors.MEDIA_TYPE
_ANY_BINARY = ("application/octet-stream", "application/*", "*/*", "")


def choose_form(accept: str, dtypes: Collection[DType], *, in_json: bool, sparse: bool = False) -> str:
    """The media type for a reply of arrays with these types. `in_json` is for a request that was JSON."""
    fits_npy = not sparse and len(dtypes) == 1 and all(map(npy.holds, dtypes))
    return _choose(accept[:1024], fits_npy, in_json)


def choose_safetensors(accept: str) -> str:
    """The media type for quantized weights, which no other form can hold."""
    wishes = map(_wish, accept[:1024].lower().split(","))
    if not any(name in (SAFETENSORS, *_ANY_BINARY) and quality > 0 for name, quality in wishes):
        raise InvalidRequestError(
            f"quantized weights come only as {SAFETENSORS}; change the Accept header", status=406
        )
    return SAFETENSORS


def wants_binary(accept: str, *, in_json: bool) -> bool:
    """True if a reply that can be JSON or safetensors is to be safetensors."""
    return _choose(accept[:1024], False, in_json) != JSON


@functools.lru_cache(maxsize=64)
def _choose(accept: str, fits_npy: bool, in_json: bool) -> str:
    binary = NPY if fits_npy else SAFETENSORS
    default = JSON if in_json else binary
    offers = {form: form for form in (JSON, binary, SAFETENSORS)}
    offers |= {"application/octet-stream": binary, "application/*": default, "*/*": default, "": default}
    wishes = [_wish(text) for text in accept.lower().split(",")]
    acceptable = [
        (quality, "*" not in name, name) for name, quality in wishes if name in offers and quality > 0
    ]
    if not acceptable:
        why = "" if fits_npy else ", since .npy cannot hold it"
        forms = ", ".join(dict.fromkeys((binary, SAFETENSORS, JSON)))
        raise InvalidRequestError(
            f"this reply comes only as {forms}{why}; change the Accept header", status=406
        )
    *_, name = max(acceptable, key=lambda wish: wish[:2])
    return offers[name]


def _wish(text: str) -> tuple[str, float]:
    name, *parameters = (part.strip() for part in text.split(";"))
    try:
        return name, next((float(part[2:]) for part in parameters if part.startswith("q=")), 1.0)
    except ValueError:
        return name, 1.0
