"""What turns sums into results. `finish` is the specification; the C versions give the same bits."""

import dataclasses
import operator
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tilemul._contract.dtypes import BFLOAT16, Array, DType, is_float

_CHANNELS = (
    *("row_zero", "column_zero", "row_norm", "column_norm", "row_self", "column_self"),
    *("bias", "scale", "multiplier", "exponent"),
)
_ARRAYS = (*_CHANNELS, "prior")


class SumOverflowError(ArithmeticError):
    """An exact integer does not fit the result's type, or its sum does not fit int64."""


@dataclass(slots=True, eq=False)
class Epilogue:
    """The steps between a sum and its score.

    Each array has shape (1, 1), (rows, 1) or (1, columns), in the type that its step computes in. In a
    stack, the norms have one such for each item. Once it is handed on, nobody changes it.
    """

    out_dtype: DType
    integer_sums: bool = False
    fits_int32: bool = False  # every sum, with its zero points and bias, is known to fit
    row_zero: Array | None = None
    column_zero: Array | None = None
    bias: Array | None = None
    scale: Array | None = None
    multiplier: Array | None = None
    exponent: Array | None = None
    out_zero_point: int = 0
    low: float | None = None
    high: float | None = None
    takes_root: bool = False  # the sums are of squared differences, and `distances` comes before `finish`
    row_norm: Array | None = None  # for a cosine, the lines' inverse norms
    column_norm: Array | None = None
    row_self: Array | None = None  # and their cosines with themselves; see `_operands/norms.py`
    column_self: Array | None = None
    prior: Array | None = None  # a matrix of float sums that these go on from, within one group of depth

    @property
    def rescales(self) -> bool:
        return self.scale is not None or self.multiplier is not None

    @property
    def varies_by_column(self) -> bool:
        """Whether its scale or its bias does."""
        return any(values is not None and values.shape[1] > 1 for values in (self.scale, self.bias))

    def channels(self) -> dict[str, Array]:
        """Its arrays by name."""
        return {name: values for name in _CHANNELS if (values := getattr(self, name)) is not None}

    def part(self, rows: slice | Array, columns: slice | Array) -> "Epilogue":
        """The epilogue of some rows and columns."""
        cut = {
            name: values[rows] if values.shape[0] > 1 else values[:, columns]
            for name, values in self.channels().items()
            if values.size > 1 and values.ndim == 2
        }
        if self.prior is not None:
            cut["prior"] = self.prior[rows][:, columns]
        return dataclasses.replace(self, **cut) if cut else self  # type: ignore[arg-type]

    def transposed(self) -> "Epilogue":
        """The epilogue of the transposed product."""
        twin = self
        for name in _ARRAYS:
            if (values := getattr(self, name)) is not None:
                twin = self.copy() if twin is self else twin
                setattr(twin, name, values.T)
        return twin

    def copy(self) -> "Epilogue":
        """A twin that the caller may change."""
        return Epilogue(*_all_fields(self))

    def key(self) -> Hashable:
        """Equal for two epilogues that do the same. The two zeros are equal, but clamp to different bits."""
        channels = [(name, values.shape, values.tobytes()) for name, values in self.channels().items()]
        return repr(self.low), repr(self.high), *channels

    def sums_only(self, dtype: DType) -> "Epilogue":
        """The steps that are linear in depth, so that each part of a split sum can take them itself."""
        return Epilogue(dtype, self.integer_sums, self.fits_int32, self.row_zero, self.column_zero)


_all_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(Epilogue)))


def round_once(values: Array, dtype: DType) -> Array:
    if dtype != BFLOAT16 or values.dtype != np.float64:
        return values.astype(dtype, copy=False)
    # The cast goes through float32 and would round twice. Rounding to odd makes the first one harmless.
    single = values.astype(np.float32)
    bits = single.view(np.uint32) - (np.abs(single) > np.abs(values))
    odd: Array = bits | ((single != values) & ~np.isnan(values))
    return odd.view(np.float32).astype(dtype)


def _clamp(values: Array, epilogue: Epilogue) -> Array:
    if epilogue.low is not None:
        values = np.where(values < epilogue.low, np.array(epilogue.low, values.dtype), values)
    if epilogue.high is not None:
        values = np.where(values > epilogue.high, np.array(epilogue.high, values.dtype), values)
    return values


def _narrowed(values: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    if values.size and (int(values.min()) < limits.min or int(values.max()) > limits.max):
        raise SumOverflowError
    return values.astype(dtype)


def _finish_integers(sums: Array, epilogue: Epilogue) -> Array:
    exact = sums.astype(object)  # Python's integers cannot overflow
    if epilogue.bias is not None:
        exact = _narrowed(exact + epilogue.bias.astype(object), np.dtype(np.int64)).astype(object)
    if epilogue.scale is not None:
        scaled = np.clip(np.rint(exact.astype(np.float64) * epilogue.scale), -(2.0**65), 2.0**65)
        exact = np.frompyfunc(int, 1, 1)(scaled)
    elif epilogue.multiplier is not None and epilogue.exponent is not None:
        shift = 31 - epilogue.exponent.astype(object)
        exact = (exact * epilogue.multiplier.astype(object) + (1 << shift - 1)) >> shift
    exact = _clamp(exact + epilogue.out_zero_point, epilogue)
    if epilogue.rescales:
        limits = np.iinfo(epilogue.out_dtype)
        exact = np.clip(exact, limits.min, limits.max)
    return _narrowed(exact, epilogue.out_dtype)


def _cosines(
    sums: Array, row_norm: Array, column_norm: Array, row_self: Array, column_self: Array, **_: Array
) -> Array:
    factors = row_norm * column_norm
    values = sums * factors
    are_parallel = np.abs(values) >= np.maximum(row_self, column_self)
    return np.where(factors == 0, 0, np.where(are_parallel, np.sign(values), values))


def finish(sums: Array, epilogue: Epilogue) -> Array:
    """The result for distances, or for whole sums from which the zero points are already removed."""
    with np.errstate(all="ignore"):
        if epilogue.integer_sums:
            sums = _narrowed(sums, np.dtype(np.int64))
            if not is_float(epilogue.out_dtype):
                return _finish_integers(sums, epilogue)
            sums = sums.astype(np.float64)
        if epilogue.row_norm is not None:
            sums = _cosines(sums, **epilogue.channels())
        if epilogue.scale is not None:
            sums = sums * epilogue.scale
        if epilogue.bias is not None:
            sums = sums + epilogue.bias
        return round_once(_clamp(sums, epilogue), epilogue.out_dtype)
