"""Encodes the bodies that `collection_schemas` describes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilemul._contract import collections as checks, json_arrays
from tilemul._contract.collections import Id
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_text import to_json
from tilemul._contract.metadata import filter_value
from tilemul._contract.raw import Body
from tilemul._contract.wire import tensors
from tilemul._contract.wire.collection_requests import Edit


def lines(texts: Sequence[bytes]) -> Array:
    """Joins JSON texts into a tensor, one on each line."""
    return np.frombuffer(b"\n".join(texts), np.uint8)


def id_tensor(ids: Sequence[Id]) -> Array:
    if set(map(type, ids)) == {int} and int(max(ids)) < 2**63:
        return np.array(ids, np.int64)
    return lines(list(map(to_json, ids)))


def encode(members: Mapping[str, Any], **given_arrays: Array | None) -> Body:
    """Encodes any route's body: as JSON, or as safetensors if there are arrays. None is left out."""
    checks.check_filter_depth(members.get("where"))
    texts = []
    for name, given in members.items():
        if given is None:
            continue
        # A float32 threshold is a score, which must keep its exact value.
        value = given.tolist() if name == "threshold" and hasattr(given, "tolist") else given
        try:
            texts.append(b'"%s":%s' % (name.encode(), to_json(filter_value(value))))
        except ValueError as error:
            raise InvalidRequestError(f"{name} cannot be sent as JSON: {str(error)[:200]}") from None
    text = b"{%s}" % b",".join(texts)
    if not (arrays := {name: array for name, array in given_arrays.items() if array is not None}):
        return Body(json_arrays.MEDIA_TYPE, text)
    return tensors.encode(arrays, {"options": text.decode()})


def encode_upsert(
    ids: Sequence[Id], vectors: Array, texts: Sequence[bytes] | None, dtype: str | None = None
) -> Body:
    metadata = {} if texts is None else {"metadata": lines(texts)}
    return encode({"dtype": dtype}, ids=id_tensor(ids), vectors=vectors, **metadata)


def encode_update(ids: list[Id] | None, where: Any, edit: Edit) -> Body:
    return encode({"ids": ids, "where": where, "set": edit.set, "unset": edit.unset})
