"""A call that differs from an earlier one only in its array's values reuses the work on both its bodies."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.wire import messages, query, raw, tensors
from tilemul._contract.wire.places import Place, arrays_at, find_places, short_header
from tilemul._sdk import arguments
from tilemul._sdk.operands import OperandLike, Stored

_Value = TypeVar("_Value")

_STORED = (Stored, str)
_MOST_KEPT = 256
_request_headers: dict[Hashable, bytes] = {}
_reply_places: dict[Hashable, list[Place]] = {}


def _keep(kept: dict[Hashable, _Value], key: Hashable, value: _Value) -> None:
    if len(kept) >= _MOST_KEPT:
        kept.clear()
    kept[key] = value


def encode_product(a: OperandLike, b: OperandLike, options: Mapping[str, Any]) -> raw.Body:
    """The body that asks for `a @ b`."""
    array, other = (a, b) if type(a) is np.ndarray else (b, a)
    key, types = None, tuple(map(type, options.values()))
    if type(array) is np.ndarray and isinstance(other, _STORED) and arguments.PLAIN_TYPES.issuperset(types):
        stored = other if isinstance(other, str) else (other._record.id, other._transposed)
        key = array is a, array.shape, array.strides, array.dtype, stored, types, *options.items()
        if header := _request_headers.get(key):
            return raw.Body(tensors.MEDIA_TYPE, header, (array,))
    first, second, checked, file_options = arguments.to_multiply(a, b, options)
    body = messages.encode_request(first, second, query.given(checked) | file_options.given())
    if key and len(body.arrays) == 1 and body.arrays[0] is array:
        _keep(_request_headers, key, body.header)
    return body


def decode_outputs(body: memoryview) -> Mapping[str, Array | Csr]:
    """The arrays in a reply, which lies in aligned memory."""
    header = short_header(body)
    if places := _reply_places.get(key := (header, len(body))):
        return arrays_at(places, body)
    outputs = messages.decode_reply(body)
    if header and (places := find_places(outputs, body, header)):
        _keep(_reply_places, key, places)
    return outputs
