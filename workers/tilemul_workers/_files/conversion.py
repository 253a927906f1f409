"""The final type of what was read: the one asked for, or for untyped numbers one that suits the product."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tilemul._contract.convert import EXACT, excess
from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array, DType, is_float, supported_dtype
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.json_arrays import EXACT_BELOW
from tilemul._contract.kinds import AnyMatrix, in_type
from tilemul._contract.quantized import Quantized
from tilemul._contract.raw import Buffer, check_size
from tilemul_workers._files.scratch import MEMORY, Scratch
from tilemul_workers._operands.operand import Operand


def convert(
    data: AnyMatrix, dtype: Any, *, scratch: Scratch = MEMORY, max_bytes: int = sys.maxsize
) -> AnyMatrix:
    """Converts a matrix to another type. With None it keeps its own, and untyped numbers become float64.

    A conversion that would grow the matrix past `max_bytes` is refused before it begins.
    """
    if isinstance(data, Quantized) and dtype is not None:
        check_size(4 * data.shape[0] * data.shape[1], max_bytes, "the matrix as float32")
        data = in_type(data, "float32", allocate=scratch.empty)
    values: Any = data.data if isinstance(data, Csr) else data
    if dtype is not None and (wider := supported_dtype(dtype)).itemsize > values.itemsize:
        nbytes = data.nbytes - values.nbytes + values.size * wider.itemsize
        check_size(nbytes, max_bytes, f"the matrix as {wider.name}")
    return in_type(data, dtype, allocate=scratch.empty)


def exact_vector(numbers: list[float]) -> Array:
    """A vector of float64, or of the numbers themselves where float64 might have lost digits."""
    try:
        array = np.array(numbers, np.float64)
    except OverflowError:
        raise InvalidRequestError("a number is out of range for every type") from None
    large = np.abs(array) >= EXACT_BELOW
    return np.array(numbers, object) if large.any() and np.isfinite(array[large]).any() else array


def joined(blocks: Iterable[Array], dtype: DType, scratch: Scratch) -> Array:
    """The blocks end to end: in that type, or as `EXACT` if float64 would lose digits of a 64-bit integer."""
    excesses = {}

    def pieces(done: int = 0) -> Iterator[Buffer]:
        for block in blocks:
            if block.dtype.kind == "O":
                excesses[done] = np.fromiter(map(excess, block.flat), np.int16)
            done += block.size
            yield block.astype(dtype, copy=False).ravel().view(np.uint8).data

    nearest = np.frombuffer(scratch.join(pieces()), dtype)
    if not any(halves.any() for halves in excesses.values()):
        return nearest
    exact = scratch.empty(nearest.shape, EXACT)
    exact["nearest"], exact["excess"] = nearest, 0
    for start, halves in excesses.items():
        exact["excess"][start : start + len(halves)] = halves
    return exact


def typed_operands(
    a: Operand, b: Operand, a_dtype: str | None, b_dtype: str | None, scratch: Scratch = MEMORY
) -> tuple[Operand, Operand]:
    """Gives both operands a type. Untyped numbers take theirs from their option, or from the other side."""
    a_type, b_type = _declared_type(a, a_dtype, "a"), _declared_type(b, b_dtype, "b")
    return _typed(a, a_type, b_type, "a", scratch), _typed(b, b_type, a_type, "b", scratch)


def _declared_type(operand: Operand, option: str | None, side: str) -> DType | None:
    if not operand.typed:
        return None if option is None else supported_dtype(option, f"{side}_dtype")
    if option is not None and option != operand.data.dtype.name:
        raise InvalidRequestError(
            f"{side}_dtype={option} is for JSON and CSV numbers, but {side} is {operand.data.dtype.name} "
            "already; leave the option out, or convert the operand first"
        )
    return operand.data.dtype


def _typed(operand: Operand, own: DType | None, other: DType | None, side: str, scratch: Scratch) -> Operand:
    if operand.typed:
        return operand
    if own is None:
        if other is not None and other.itemsize == 1:
            raise InvalidRequestError(
                f"the numbers of {side} carry no type, and beside {other.name} they could be integers or "
                f"floats; set {side}_dtype, for example to int8, uint8 or float32"
            )
        is_narrow_float = other is not None and is_float(other) and other.itemsize <= 4
        own = DTYPES["float32" if is_narrow_float else "float64"]
    return Operand(in_type(operand.data, own, what=side, allocate=scratch.empty))
