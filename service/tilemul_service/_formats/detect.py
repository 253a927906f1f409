"""Recognises a file by its content, and hands it to its reader."""

from pathlib import Path

from tilemul._wire import json_arrays, npy, tensors
from tilemul._wire.raw import Buffer
from tilemul_service._formats.json_values import from_json
from tilemul_service._formats.reading import Reading, Request, allocator


def read_matrix(
    buffer: Buffer, *, tensor: str | None = None, max_bytes: int, scratch_dir: Path | None
) -> Reading:
    """The matrix in a file. It may be a view of the buffer."""
    request = Request(tensor, max_bytes, allocator(scratch_dir))
    if tensors.recognises(buffer):
        file = tensors.decode(buffer)
        return Reading(file.matrix(request.pick(file.names), request.allocate))
    request.expect_no_name()
    if bytes(buffer[:6]) == npy.MAGIC:
        return Reading(npy.decode(buffer, request.allocate))
    return from_json(json_arrays.loads(buffer, "the file"))
