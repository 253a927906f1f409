"""The packed layers of AWQ, GPTQ and ONNX Runtime's MatMulNBits, as the fields of a `Quantized`."""

from typing import Any, TypeAlias

import numpy as np

from tilemul._contract import quantized_parts as parts
from tilemul._contract.dtypes import Array, is_float
from tilemul._contract.errors import InvalidRequestError

Fields: TypeAlias = dict[str, Any]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word keeps each of its eight outputs


def awq(qweight: Any, qzeros: Any, scales: Any, group_size: int | None) -> Fields:
    qweight, qzeros, scales = _layer(qweight, qzeros, scales)
    groups, outputs = scales.shape
    if 8 * qweight.shape[1] != outputs or qzeros.shape != (groups, qweight.shape[1]):
        raise InvalidRequestError(
            f"{_shapes(qweight, qzeros, scales)} are not AWQ's 4-bit GEMM layout, which is (inputs, "
            "outputs / 8), (groups, outputs / 8) and (groups, outputs). GEMV and Marlin are not supported"
        )

    def by_output(words: Array) -> Array:
        nibbles = parts.unpacked(words.view(np.uint8), 4, outputs).reshape(len(words), -1, 8)
        return nibbles[:, :, _AWQ_NIBBLES].reshape(len(words), outputs).T

    inputs, codes = len(qweight), parts.packed(by_output(qweight), 4)
    return _fields(codes, scales.T, by_output(qzeros), 4, inputs, _group_size(group_size, inputs, groups))


def gptq(
    qweight: Any,
    qzeros: Any,
    scales: Any,
    g_idx: Any,
    bits: Any,
    group_size: int | None,
    checkpoint_format: str,
) -> Fields:
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise InvalidRequestError(
            f"checkpoint_format must be 'gptq' or 'gptq_v2', not {repr(checkpoint_format)[:40]}"
        )
    qweight, qzeros, scales = _layer(qweight, qzeros, scales)
    groups, outputs = scales.shape
    found, rest = divmod(32 * qzeros.shape[1], outputs)
    if rest or qweight.shape[1] != outputs or len(qzeros) != groups or bits not in (None, found):
        raise InvalidRequestError(
            f"{_shapes(qweight, qzeros, scales)} are not GPTQ's layout{f' for {bits} bits' if bits else ''}, "
            "which is (inputs * bits / 32, outputs), (groups, outputs * bits / 32) and (groups, outputs)"
        )
    if found not in (4, 8):
        raise InvalidRequestError(f"GPTQ with {found} bits is not supported; bits must be 4 or 8")
    inputs = len(qweight) * 32 // found
    if g_idx is not None:
        group_size = _size_in_order(parts.numbers(g_idx, "g_idx"), inputs, group_size)
    zero_points = parts.unpacked(qzeros.view(np.uint8), found, outputs).T
    if checkpoint_format == "gptq":  # it stores each zero point less one, and 0 wraps round
        zero_points = (zero_points + np.uint8(1)) & (2**found - 1)
    codes = qweight.T.copy().view(np.uint8)
    return _fields(codes, scales.T, zero_points, found, inputs, _group_size(group_size, inputs, groups))


def matmul_nbits(b: Any, scales: Any, zero_points: Any, k: int, bits: int, block_size: int) -> Fields:
    b, bits = parts.numbers(b, "b"), parts.checked_bits(bits)
    if not isinstance(k, int | np.integer) or k < 1:
        raise InvalidRequestError(f"k must be a whole number from 1 up, not {repr(k)[:40]}")
    if not isinstance(block_size, int | np.integer) or block_size < 16 or int(block_size).bit_count() != 1:
        raise InvalidRequestError(f"block_size must be a power of two from 16, not {repr(block_size)[:40]}")
    k, block_size = int(k), int(block_size)
    blocks, blob = parts.group_count(k, block_size), block_size * bits // 8
    if b.dtype != np.uint8 or b.shape[1:] not in ((blocks, blob), (blocks * blob,)):
        raise InvalidRequestError(
            f"b must be uint8 of shape (outputs, {blocks}, {blob}) for k={k}, bits={bits} and "
            f"block_size={block_size}; it is {b.dtype.name} of shape {b.shape}"
        )
    codes = b.reshape(len(b), blocks * blob)[:, : -(-k * bits // 8)].copy()
    if k * bits % 8:
        codes[:, -1] &= 15
    scales = _rows(parts.numbers(scales, "scales"), (len(b), blocks), "scales")
    if zero_points is None:
        return _fields(codes, scales, np.full(scales.shape, 2 ** (bits - 1)), bits, k, block_size)
    points = parts.numbers(zero_points, "zero_points")
    if points.dtype == np.uint8:
        points = parts.unpacked(_rows(points, (len(b), -(-blocks * bits // 8)), "zero_points"), bits, blocks)
    elif is_float(points.dtype):
        parts.expect_finite(points := _rows(points, scales.shape, "zero_points"), "zero_points")
    else:
        raise InvalidRequestError(f"zero_points must be packed uint8, or floats; it is {points.dtype.name}")
    return _fields(codes, scales, points, bits, k, block_size)


def _layer(qweight: Any, qzeros: Any, scales: Any) -> tuple[Array, Array, Array]:
    given = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    arrays = {name: parts.numbers(value, name) for name, value in given.items()}
    for name, array in arrays.items():
        wanted = "floats" if name == "scales" else "int32"
        fits = is_float(array.dtype) if name == "scales" else array.dtype in (np.int32, np.uint32)
        if not fits or array.ndim != 2 or not array.size:
            raise InvalidRequestError(
                f"{name} must be a matrix of {wanted}; it is {array.dtype.name} of shape {array.shape}"
            )
    return np.ascontiguousarray(arrays["qweight"]), np.ascontiguousarray(arrays["qzeros"]), arrays["scales"]


def _shapes(qweight: Array, qzeros: Array, scales: Array) -> str:
    return f"qweight {qweight.shape}, qzeros {qzeros.shape} and scales {scales.shape}"


def _rows(array: Array, shape: tuple[int, ...], name: str) -> Array:
    if array.shape not in (shape, (shape[0] * shape[1],), (*shape, 1)):
        raise InvalidRequestError(
            f"{name} has shape {array.shape}, but needs {shape}, or as many in a vector"
        )
    return array.reshape(shape)


def _size_in_order(g_idx: Array, inputs: int, group_size: int | None) -> int:
    """The size of the groups that `g_idx` lists, which must be runs of neighbouring inputs."""
    if g_idx.shape != (inputs,):
        raise InvalidRequestError(
            f"g_idx has shape {g_idx.shape}, but needs ({inputs},): a group for each input"
        )
    size = int(np.count_nonzero(g_idx == 0))
    if not size or not np.array_equal(g_idx, np.arange(inputs) // size):
        raise InvalidRequestError(
            "g_idx scatters each group over the inputs. That is GPTQ's act-order (desc_act=True), which is "
            "not supported; quantize with desc_act=False or static_groups=True"
        )
    if size < inputs and group_size not in (None, size):
        raise InvalidRequestError(f"group_size is {repr(group_size)[:40]}, but g_idx has groups of {size}")
    return size


def _group_size(given: int | None, inputs: int, groups: int) -> int | None:
    """A group's size: as given, or a power of two, or else an equal share. None for the whole row."""
    sizes = [given] if given is not None else [*(2**power for power in range(4, 31)), inputs // groups]
    for size in sizes:
        if groups == 1 and size == -1:
            return None
        if isinstance(size, int | np.integer) and size > 0 and -(-inputs // size) == groups:
            if groups == 1:
                return inputs if inputs in parts.GROUP_SIZES else None
            if size % parts.GROUP_SIZES[0] == 0:
                return int(size)
    raise InvalidRequestError(
        f"scales has {groups:,} groups for {inputs:,} inputs, which "
        f"{'no group_size' if given is None else f'group_size={given!r:.40} never'} gives; "
        "a group must be a multiple of 16 inputs"
    )


def _fields(codes: Array, scales: Array, points: Array, bits: int, inputs: int, size: int | None) -> Fields:
    """Splits long groups, and leaves out zero points that only stand for a sign."""
    held = size and max(each for each in parts.GROUP_SIZES if size % each == 0)
    groups = np.arange(0, inputs, held) // size if size and held else np.zeros(1, int)
    scales, points = scales[:, groups], points[:, groups].astype(np.float64)
    fields = {"codes": codes, "scales": scales, "bits": bits, "group_size": held, "inputs": inputs}
    if (points == 2 ** (bits - 1)).all():
        return fields | {"signed": True}
    whole = np.rint(points).clip(0, 2**bits - 1)
    with np.errstate(invalid="ignore"):  # the scales are checked later
        offsets = None if np.array_equal(whole, points) else (whole - points) * scales.astype(np.float64)
    return fields | {"signed": False, "zero_points": whole, "offsets": offsets}
