"""The binary bodies of requests and replies.

A product's request is safetensors. Its operands are the tensors `a` and `b`, of any kind, and its options
are a JSON object in `__metadata__.options`; an option that is an array may be a tensor of its name instead.
That object may also say where an operand is to be found:

    "b": "weights"                             a stored name or id
    "a": {"tensor": "b", "transposed": true}   a tensor, perhaps with its last two axes swapped

The second form lets `x.T @ x` travel once, and a column-major array without a copy.
A whole file stands in for an operand as the U8 tensor `a.file` or `b.file`.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilemul._contract import json_arrays, long_json
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.files import FileBytes
from tilemul._contract.kinds import AnyMatrix
from tilemul._contract.options import ARRAY_OPTIONS
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import Allocate, Body, Buffer
from tilemul._contract.wire import npy, tensors

_FILE = ".file"
_OPERAND_TENSORS = ("a", "b", "a.file", "b.file")


WireOperand: TypeAlias = AnyMatrix | FileBytes | str


class RequestBody(NamedTuple):
    """A decoded request body. An operand that it leaves out may yet be named in the query."""

    a: WireOperand | None
    b: WireOperand | None
    options: dict[str, Any]


def encode_request(a: WireOperand, b: WireOperand, options: Mapping[str, Any]) -> Body:
    """Encodes the body that asks for `a @ b`."""
    members = dict(options)
    matrices: dict[str, AnyMatrix] = {}
    for side, operand in (("a", a), ("b", b)):
        if isinstance(operand, str):
            members[side] = operand
            continue
        suffix, transposed = "", False
        if isinstance(operand, FileBytes):
            operand, suffix = operand.data, _FILE
        elif isinstance(operand, np.ndarray) and _is_column_major(operand):
            operand, transposed = operand.mT, True
        name = ("a" if _same_array(matrices.get("a" + suffix), operand) else side) + suffix
        matrices[name] = operand
        if transposed or name != side + suffix:
            members[side] = {"tensor": name, "transposed": transposed}
    for name in ARRAY_OPTIONS:
        if name in members and isinstance(members[name], (np.ndarray, Csr)) and members[name].ndim:
            matrices[name] = members.pop(name)
    return tensors.encode(matrices, {"options": json_arrays.dumps(members).decode()})


def decode_request(
    buffer: Buffer, allocate: Allocate = np.empty, max_bytes: int = sys.maxsize
) -> RequestBody | None:
    """The request in a body, or None if the body is only a file: it has no options and no `a` or `b`."""
    if not tensors.recognises(buffer):
        return None
    file = tensors.decode(buffer, max_bytes)
    names = set(file.names)
    if "options" not in file.metadata and names.isdisjoint(_OPERAND_TENSORS):
        return None
    options = long_json.loads(
        file.metadata.get("options", "{}").encode(errors="surrogatepass"), "__metadata__.options"
    )
    if not isinstance(options, dict):
        raise BadFileError("__metadata__.options must be a JSON object")
    a, a_tensor = _operand(file, "a", options.pop("a", None), names, allocate)
    b, b_tensor = _operand(file, "b", options.pop("b", None), names, allocate)
    for name in sorted(names - {a_tensor, b_tensor}):
        if name in options or name in _OPERAND_TENSORS:
            raise InvalidRequestError(f"{name[:60]!r} is given twice: as this tensor, and in another way")
        if name not in ARRAY_OPTIONS:
            raise InvalidRequestError(f"unknown tensor {name[:60]!r}; use a, b, {', '.join(ARRAY_OPTIONS)}")
        options[name] = file.matrix(name, allocate)
    return RequestBody(a, b, options)


def encode_reply(outputs: Mapping[str, AnyMatrix]) -> Body:
    """Encodes the outputs as .npy where that can hold them, and otherwise as safetensors."""
    first, *others = outputs.values()
    if others or not isinstance(first, np.ndarray) or not npy.holds(first.dtype):
        return tensors.encode(outputs)
    return npy.encode(first)


def decode_reply(buffer: Buffer) -> dict[str, AnyMatrix]:
    """The outputs by name. The array of an .npy file is called `result`."""
    if not tensors.recognises(buffer):
        return {"result": npy.decode(buffer)}
    file = tensors.decode(buffer)
    return {name: file.matrix(name) for name in file.names}


def _operand(
    file: tensors.TensorFile, side: str, source: object, names: set[str], allocate: Allocate
) -> tuple[WireOperand | None, str | None]:
    """The operand, and the name of the tensor that it came from."""
    match source:
        case None if own := names & {side, side + _FILE}:
            return _tensor(file, min(own), allocate), min(own)
        case None | str():
            return source, None
        case {"tensor": str(name), "transposed": bool(transposed), **others} if not others:
            operand = _tensor(file, name, allocate)
            if not transposed:
                return operand, name
            if isinstance(operand, np.ndarray) and operand.ndim >= 2:
                return operand.mT, name
            if isinstance(operand, Quantized):
                return operand.T, name
    raise InvalidRequestError(
        f'in the options, {side!r} must be a stored name, or {{"tensor": NAME, "transposed": BOOL}} '
        "for a matrix in the body"
    )


def _tensor(file: tensors.TensorFile, name: str, allocate: Allocate) -> WireOperand:
    if not name.endswith(_FILE):
        return file.matrix(name, allocate)
    data = file.array(name)
    if data.dtype != np.uint8 or data.ndim != 1:
        raise InvalidRequestError(f"tensor {name[:60]!r} must be a vector of U8: the bytes of a file")
    return FileBytes(data)


def _is_column_major(array: Array) -> bool:
    return array.ndim >= 2 and abs(array.strides[-2]) < abs(array.strides[-1])


def _same_array(first: object, second: object) -> bool:
    return first is second or (
        isinstance(first, np.ndarray)
        and isinstance(second, np.ndarray)
        and (first.shape, first.strides, first.dtype) == (second.shape, second.strides, second.dtype)
        and first.ctypes.data == second.ctypes.data
    )
