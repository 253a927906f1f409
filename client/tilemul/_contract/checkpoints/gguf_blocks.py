"""ggml's quantized types. Each function takes blocks as rows of bytes, and gives their numbers without loss.

A scale or an offset that is a float16 times a small integer is exact as a float32.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf.quants import Q4_K

from tilemul._contract.dtypes import Array


class Numbers(NamedTuple):
    codes: Array  # one a byte
    scales: Array
    offsets: Array | None = None


class BlockType(NamedTuple):
    bits: int
    group_size: int
    signed: bool
    numbers: Callable[[Array], Numbers]


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].copy().view("<f2")


def _planes(data: Array, bits: int, run: int) -> Array:
    """Fields of `bits` each. A run of bytes holds the first values in its lowest bits, and so on upwards."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = (data.reshape(len(data), -1, 1, run) >> shifts) & (2**bits - 1)
    return fields.reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    codes: Array = _planes(data[:, 4:], 4, 16) | np.unpackbits(data[:, :4], axis=1, bitorder="little") << 4
    return codes


def _k_groups(blocks: Array) -> tuple[Array, Array]:
    scales, minima = Q4_K.get_scale_min(blocks[:, 4:16])
    return _half(blocks, 0).astype(np.float32) * scales, -(_half(blocks, 2).astype(np.float32) * minima)


def _q6_k(blocks: Array) -> Numbers:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return Numbers(
        codes + (128 - 32), _half(blocks, 208).astype(np.float32) * blocks[:, 192:208].view(np.int8)
    )


BLOCK_TYPES = {
    "Q4_0": BlockType(4, 32, True, lambda x: Numbers(_planes(x[:, 2:], 4, 16), _half(x, 0))),
    "Q4_1": BlockType(4, 32, False, lambda x: Numbers(_planes(x[:, 4:], 4, 16), _half(x, 0), _half(x, 2))),
    "Q5_0": BlockType(8, 32, True, lambda x: Numbers(_five_bits(x[:, 2:]) + (128 - 16), _half(x, 0))),
    "Q5_1": BlockType(8, 32, False, lambda x: Numbers(_five_bits(x[:, 4:]), _half(x, 0), _half(x, 2))),
    "Q8_0": BlockType(8, 32, True, lambda x: Numbers(x[:, 2:] ^ 128, _half(x, 0))),
    "Q4_K": BlockType(4, 32, False, lambda x: Numbers(_planes(x[:, 16:], 4, 32), *_k_groups(x))),
    "Q5_K": BlockType(
        8,
        32,
        False,
        lambda x: Numbers(_planes(x[:, 48:], 4, 32) | _planes(x[:, 16:48], 1, 32) << 4, *_k_groups(x)),
    ),
    "Q6_K": BlockType(8, 16, True, _q6_k),
}
