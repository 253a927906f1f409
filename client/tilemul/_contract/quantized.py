"""Weights as small integers, with a scale for each group of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

import tilemul
from tilemul._contract import foreign_layouts, quantized_parts as parts
from tilemul._contract.dtypes import DTYPES, Array, DType, quantized_text
from tilemul._contract.errors import InvalidRequestError
from tilemul._contract.float_mode import in_default_mode
from tilemul._contract.raw import Allocate

_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Quantized:
    """A float32 matrix of shape (outputs, inputs), held as 4-bit or 8-bit integers. It never changes.

        q = tilemul.Quantized(values, scales, zero_points=None, offsets=None, bits=4)
        y = x @ q.T

    A weight is `fma(scale, value - zero_point, offset)`. `values` has an integer for each weight. The others
    have a number for each row and group of 16, 32, 64 or 128 inputs, of which the last may be short, or for
    each whole row. The group's size follows from the shapes, and `group_size` checks it.

    The arrays always describe (outputs, inputs), even in the view `q.T`.
    """

    codes: Array
    """uint8 rows: each value, plus `2 ** (bits - 1)` if signed. The earlier of two is in the low nibble."""
    scales: Array
    """float16 or float32, of shape (outputs, groups)."""
    zero_points: Array | None
    """int16, from `-2 ** (bits - 1)` to `2 ** bits - 1`."""
    offsets: Array | None
    """float32."""
    bits: int
    signed: bool
    group_size: int | None
    inputs: int
    transposed: bool
    ndim = 2

    @in_default_mode
    def __init__(
        self,
        values: Any,
        scales: Any,
        zero_points: Any = None,
        offsets: Any = None,
        bits: int = 4,
        *,
        group_size: int | Literal["auto"] | None = "auto",
    ) -> None:
        values, bits = parts.matrix(values, "values"), parts.checked_bits(bits)
        codes, signed = parts.codes_of(values, bits)
        given = {"scales": scales, "zero_points": zero_points, "offsets": offsets}
        copies = {
            name: parts.numbers(array, name).copy()
            for name, array in given.items()
            if array is not None or name == "scales"
        }
        if isinstance(group_size, str) and group_size == "auto":
            group_size = parts.inferred_group_size(copies["scales"], *values.shape)
        made = self._from_codes(
            codes, **copies, bits=bits, signed=signed, group_size=group_size, inputs=values.shape[1]
        )
        self.__setstate__(vars(made))

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> Self:
        """The weights of a layer of an AWQ checkpoint, in its usual GEMM layout."""
        return cls._from_codes(**foreign_layouts.awq(qweight, qzeros, scales, group_size))

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        checkpoint_format: str = "gptq",
    ) -> Self:
        """The weights of a layer of a GPTQ checkpoint without act-order. The keywords are its config's."""
        fields = foreign_layouts.gptq(qweight, qzeros, scales, g_idx, bits, group_size, checkpoint_format)
        return cls._from_codes(**fields)

    @classmethod
    def from_matmul_nbits(
        cls, b: Any, scales: Any, zero_points: Any = None, *, k: int, bits: int = 4, block_size: int
    ) -> Self:
        """The weights of ONNX Runtime's MatMulNBits, from its inputs and attributes. It gives `x @ q.T`."""
        return cls._from_codes(**foreign_layouts.matmul_nbits(b, scales, zero_points, k, bits, block_size))

    @classmethod
    def _from_codes(
        cls,
        codes: Array,
        scales: Array,
        zero_points: Array | None = None,
        offsets: Array | None = None,
        *,
        bits: int,
        signed: bool,
        group_size: Any,
        inputs: int,
    ) -> Self:
        """Checks arrays that nobody will change, and copies only those of another type or order."""
        bits, group_size = parts.checked_bits(bits), parts.checked_group_size(group_size)
        width = -(-inputs * bits // 8)
        if codes.dtype != np.uint8 or codes.shape[1:] != (width,):
            raise InvalidRequestError(
                f"codes must be uint8 rows of {width:,} bytes, for {inputs:,} values of {bits} bits; "
                f"they are {codes.dtype.name} of shape {codes.shape}"
            )
        if inputs * bits % 8 and (codes[:, -1] > 15).any():
            raise InvalidRequestError("the unused half of the last byte in each row of codes must be 0")
        shape = len(codes), parts.group_count(inputs, group_size)
        return cls._trusted(
            codes=codes,
            scales=parts.checked_scales(scales, shape),
            zero_points=None if zero_points is None else parts.checked_zero_points(zero_points, shape, bits),
            offsets=None if offsets is None else parts.checked_offsets(offsets, shape),
            bits=bits,
            signed=signed,
            group_size=group_size,
            inputs=inputs,
        )

    @classmethod
    def _trusted(cls, **fields: Any) -> Self:
        """Makes one from fields that are known to be right."""
        made = object.__new__(cls)
        made.__setstate__({"zero_points": None, "offsets": None, "transposed": False, **fields})
        return made

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, field in state.items():
            vars(self)[name] = _read_only(field) if isinstance(field, np.ndarray) else field

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that it has, by name. Each has a row for each output."""
        names = ("codes", "scales", "zero_points", "offsets")
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    @property
    def shape(self) -> tuple[int, int]:
        return (self.inputs, len(self.codes)) if self.transposed else (len(self.codes), self.inputs)

    @property
    def dtype(self) -> DType:
        """float32, which the weights stand for."""
        return DTYPES["float32"]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def values(self) -> Array:
        """The integers, one a byte: int8 if signed, and otherwise uint8."""
        codes = parts.unpacked(self.codes, self.bits, self.inputs)
        return (codes - np.uint8(2 ** (self.bits - 1))).view(np.int8) if self.signed else codes

    @property
    def T(self) -> Self:
        """The transpose. Nothing is copied."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), transposed=not self.transposed)
        return twin

    __iter__ = None  # or Python would take the `IndexError` of `q.T[0]` for the end of an empty list

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        """Some outputs: `q[a:b]`, `q[numbers]` or `q.T[:, a:b]`. One number gives a float32 vector."""
        axes = [*index] if isinstance(index, tuple) else [index]
        axes += [slice(None)] * (2 - len(axes))
        outputs, inputs = axes[1::-1] if self.transposed else axes[:2]
        if len(axes) > 2 or not isinstance(inputs, slice) or inputs != slice(None):
            raise IndexError("quantized weights are cut by whole outputs, as q[a:b]; or dequantize() them")
        if isinstance(outputs, int | np.integer):
            return self._outputs([outputs]).dequantize().ravel()
        if not isinstance(outputs, slice) and np.ndim(outputs) != 1:
            raise IndexError("pick outputs by a number, a slice, or a flat list of numbers or bools")
        return self._outputs(outputs)

    def _outputs(self, index: Any) -> Self:
        return self._with_each(lambda array: array[index])

    def _with_each(self, change: Callable[[Array], Array]) -> Self:
        return self._trusted(**vars(self) | {name: change(array) for name, array in self.arrays.items()})

    def copy(self) -> Self:
        """One with arrays of its own, which holds on to no file or larger matrix."""
        return self._with_each(np.copy)

    def dequantize(self) -> Array:
        """The weights as float32, each rounded once."""
        return self._dequantized(np.empty)

    @in_default_mode
    def _dequantized(self, allocate: Allocate) -> Array:
        weights = allocate((len(self.codes), self.inputs), self.dtype)
        for rows in row_blocks(*weights.shape):
            weights[rows] = self._outputs(rows)._block_of_weights()
        return weights.T if self.transposed else weights

    def _block_of_weights(self) -> Array:
        steps = grouped(self.values, self.group_size)
        if self.zero_points is not None:
            steps -= self.zero_points[..., None]
        offsets = np.zeros((), np.float32) if self.offsets is None else self.offsets[..., None]
        with np.errstate(over="ignore"):
            if self.offsets is None or self.scales.dtype == np.float16:  # then one of the two steps is exact
                weights = steps * self.scales.astype(np.float32)[..., None] + offsets
            else:
                weights = sum_rounded_once(steps * self.scales.astype(np.float64)[..., None], offsets)
        return weights.reshape(len(weights), -1)[:, : self.inputs]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("quantized weights become an array only by a copy")
        return self.dequantize().astype(dtype or self.dtype, copy=False)

    def __matmul__(self, other: Any) -> Any:
        if (
            getattr(other, "__array_ufunc__", True) is None
        ):  # it multiplies in its own way, as AsyncMatrix does
            return NotImplemented
        return tilemul.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return tilemul.matmul(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Serves `np.matmul`, and through it `array @ q`."""
        if ufunc is not np.matmul or method != "__call__" or keywords:
            return NotImplemented
        return tilemul.matmul(*inputs)

    def __repr__(self) -> str:
        return f"<Quantized {self.shape} {quantized_text(self.bits, self.group_size)}>"


def row_blocks(outputs: int, inputs: int) -> Iterator[slice]:
    """Cuts rows into blocks whose temporary arrays stay in the CPU's cache."""
    step = max(1, _BLOCK_VALUES // max(inputs, 1))
    return (slice(start, start + step) for start in range(0, outputs if inputs else 0, step))


def grouped(rows: Array, group_size: int | None) -> Array:
    """A float32 copy of shape (rows, groups, values). Zeros fill a short last group."""
    count, inputs = rows.shape
    groups, size = parts.group_count(inputs, group_size), group_size or inputs
    filled = np.zeros((count, groups * size), np.float32)
    filled[:, :inputs] = rows
    return filled.reshape(count, groups, size)


def _read_only(array: Array) -> Array:
    view: Array = np.require(array, None, ("C", "A", "E")).view()
    view.flags.writeable = False
    return view


def sum_rounded_once(a: Array, b: Array) -> Array:
    """`a + b` as float32. The float64 sum is rounded to odd, so that rounding it again sees no false tie."""
    total = a + b
    b_part = total - a
    lost = (a - (total - b_part)) + (b - b_part)
    inexact = np.abs(lost) > 0
    odd: Array = (total.view(np.int64) - (inexact & (np.signbit(lost) != np.signbit(total)))) | inexact
    return odd.view(np.float64).astype(np.float32)
