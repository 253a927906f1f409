"""One tensor of a GGUF file, without loss."""

import math

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.file_options import FileOptions
from tilemul._contract.quantized import Quantized, row_blocks
from tilemul._contract.quantized_parts import packed
from tilemul._contract.raw import Allocate, Buffer, view
from tilemul._contract.wire.tensors import DTYPE_OF_CODE


def recognises(buffer: Buffer) -> bool:
    """True for the magic number and a version. No text holds zero bytes there."""
    return bytes(buffer[:4]) == b"GGUF" and bytes(buffer[5:7]) in (b"\0\0", b"\0", b"")


def read(
    buffer: Buffer, options: FileOptions, allocate: Allocate = np.empty
) -> tuple[Array | Quantized, list[str]]:
    """The tensor that `options` picks, and notes on what was changed. Floats are a view of the buffer."""
    from tilemul._contract.checkpoints import gguf_blocks, gguf_header  # these need the `gguf` package

    tensors = gguf_header.tensors_of(buffer)
    name = options.pick(list(tensors))
    tensor, what = tensors[name], f"tensor {name[:200]!r}"
    if tensor.type in DTYPE_OF_CODE:
        return view(buffer, tensor.start, tensor.shape, DTYPE_OF_CODE[tensor.type], allocate), []
    if (kind := gguf_blocks.BLOCK_TYPES.get(tensor.type)) is None:
        supported = ", ".join(["F32", "F16", "BF16", *gguf_blocks.BLOCK_TYPES])
        raise BadFileError(f"{what} has the type {tensor.type}; the supported types are {supported}")
    *leading, inputs = tensor.shape or (1,)
    if inputs % tensor.block_values or not (outputs := math.prod(leading)) * inputs:
        raise BadFileError(
            f"{what} has shape {tensor.shape}, but its type needs rows of blocks of {tensor.block_values}"
        )
    data = np.frombuffer(buffer, np.uint8, tensor.stop - tensor.start, tensor.start).reshape(outputs, -1)
    arrays: dict[str, Array] = {}
    for rows in row_blocks(outputs, inputs):
        with np.errstate(invalid="ignore"):  # a scale that is not finite is refused below
            numbers = kind.numbers(data[rows].reshape(-1, tensor.block_bytes))
        for part, array in (numbers._asdict() | {"codes": packed(numbers.codes, kind.bits)}).items():
            if array is not None:
                array = array.reshape(len(data[rows]), -1)
                if part not in arrays:
                    arrays[part] = allocate((outputs, array.shape[1]), array.dtype)
                arrays[part][rows] = array
    try:
        weights = Quantized._from_codes(
            **arrays, bits=kind.bits, signed=kind.signed, group_size=kind.group_size, inputs=inputs
        )
    except InvalidRequestError as error:
        raise BadFileError(f"{what} is damaged: {error}") from None
    return weights, [] if len(leading) == 1 else [f"read {what} of shape {tensor.shape} as {weights.shape}"]
