"""The operand protocol: all that checking, planning and packing ask of a matrix.

A kind of operand is a subclass of `Side`, and a row of `_product.signature.SIDE_KINDS`.
"""

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar, cast

import numpy as np

from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.options import CachePolicy
from tilemul_workers._engine.forms import Lines, ShardLayout
from tilemul_workers._engine.groups import Grouping
from tilemul_workers._operands.norms import Norms, Summing, shifted
from tilemul_workers._operands.operand import Operand, Segments

_Matrix = TypeVar("_Matrix", bound=Any)
_Statistic = TypeVar("_Statistic")
_MOST_CENTRE = 2.0**100  # so that no finite value overflows when it is subtracted
_EIGHT_BIT_RANGES = {"b": (0, 1), "u": (0, 255), "i": (-128, 127)}


class Conversion(NamedTuple):
    """How a side's values become those that its kernel reads."""

    dtype: str
    moved: int = 0  # added to every value: 128 turns int8 into uint8, and -128 turns it back
    subtracts_zero_point: bool = False  # if not, the epilogue takes it out
    keeps_groups: bool = False  # quantized weights stay so
    cosine: Summing | None = None  # the side then scales its extreme lines, as its `Norms` say

    def apply(self, values: Array, zero_point: Array | None = None) -> Array:
        """`zero_point` has one value, or one for each of these lines."""
        if self.subtracts_zero_point and zero_point is not None:
            values = values.astype(np.int64) - zero_point[:, None]
        if self.moved:
            unsigned = values.view(np.uint8) if values.itemsize == 1 else values.astype(np.uint8)
            flipped: Array = unsigned ^ np.uint8(0x80)
            return flipped.view(DTYPES[self.dtype])
        return values.astype(DTYPES[self.dtype], copy=False)


@dataclass(slots=True, eq=False, repr=False)
class Side(ABC, Generic[_Matrix]):
    """An operand seen as lines by depth: `a`'s lines are its rows, and `b`'s are its columns."""

    is_sparse: ClassVar[bool] = False
    can_cut_lines: ClassVar[bool] = False  # see `cut`
    can_cut_depth: ClassVar[bool] = False
    name: Literal["a", "b"]
    operand: Operand | Segments
    matrix: _Matrix  # the operand's data, or a view of it, with two dimensions or more
    transposed: bool  # the lines are the columns of `matrix`
    policy: CachePolicy
    zero_point: Array | None = None  # int64: one value, or one a line
    item: tuple[int, ...] = ()  # its place in the stored stack that it was taken from
    picked: Array | None = None  # if it has only some of the matrix's lines: those
    lines: int = field(init=False)
    depth: int = field(init=False)
    is_reused: bool = field(init=False)
    _known_norms: Norms | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        shape, policy = self.matrix.shape, self.policy
        self.lines = shape[-1 if self.transposed else -2] if self.picked is None else len(self.picked)
        self.depth = shape[-2 if self.transposed else -1]
        self.is_reused = self.operand.stored_id is not None if policy == "auto" else policy != "never"

    def narrowed_to(self, picked: Array) -> Self:
        """A side with only these lines, which is never cached."""
        return replace(self, policy="never", zero_point=self.zero_point_of(picked), picked=picked)

    def cut(self, lines: slice, depth: slice) -> "Side[Any]":
        """A block as a side of its own, which can be pickled. An axis that cannot be cut is whole."""
        return replace(self, operand=Operand(self.matrix), policy="never")

    def has_lines_of(self, other: "Side[Any]") -> bool:
        """Whether the two are known to be the same lines of the same data."""
        return False

    def zero_point_of(self, lines: slice | Array) -> Array | None:
        zero = self.zero_point
        return zero if zero is None or zero.size == 1 else zero[lines]

    # What it is.

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading dimensions of a stack."""
        return tuple(self.matrix.shape[:-2])

    @property
    def terms(self) -> float:
        """How many values a line holds, on average."""
        return self.depth

    @property
    def has_groups(self) -> bool:
        """Whether it is quantized in groups that run along its depth."""
        return False

    @property
    def grouping(self) -> Grouping | None:
        return Grouping.of(self.matrix) if self.has_groups else None

    @property
    def segments(self) -> "list[Side[Any]]":
        """Its runs of lines that are cached apart. A plain matrix has one, and picked lines make one."""
        return [self]

    def cache_id(self) -> str:
        """The id under which a side of one segment is cached. An operand that is not stored is hashed."""
        return self.operand.stored_id or content_id(self.matrix)

    def key(self) -> Hashable:
        """Its part of a prepared product's key: a cached side's id, or another's rough size."""
        if self.is_reused:
            return self.operand.stored_id, self.item
        return (self.lines - 1).bit_length(), (self.depth - 1).bit_length()

    def is_huge_but_empty(self) -> str | None:
        """Why it is refused, if it has huge dimensions with no data behind them: each line takes time."""
        return None

    # Reading it.

    @abstractmethod
    def read(self, conversion: Conversion, lines: slice, depth: slice) -> Lines:
        """A part of a side of one segment, ready to be packed."""

    def converted(self, conversion: Conversion, values: Array, lines: slice) -> Array:
        """The dense values of these lines, as a kernel reads them."""
        if (shifts := self.shifts(conversion)) is not None and shifts[..., lines].any():
            values = shifted(values, shifts[..., lines, None])
        return conversion.apply(values, self.zero_point_of(lines))

    def read_all(self, conversion: Conversion) -> Lines:
        """All of it, as a kernel reads it unpacked."""
        return self.read(conversion, slice(0, self.lines), slice(None))

    def layout_like(self, layout: ShardLayout) -> ShardLayout:
        """The layout of all its lines as one shard, in the same form as `layout`."""
        return ShardLayout(layout.form, layout.dtype, self.lines, self.depth, layout.panel_lines)

    @abstractmethod
    def values(self) -> Array:
        """The numbers of a side of one segment, in any shape."""

    def release_pages(self) -> None:
        """Stops counting a segment's read-only file against this process. It stays mapped."""
        owner: object = self.values()
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
            owner.madvise(mmap.MADV_DONTNEED)

    # Its statistics. Each takes a pass over the data, so a stored operand keeps them.

    def remembered(self, what: Hashable, find: Callable[[], _Statistic]) -> _Statistic:
        operand, key = self.operand, (what, self.item, self.transposed)
        if operand.stored_id is None:
            return find()
        known = operand.statistics = operand.statistics or {}
        if key not in known:
            known[key] = find()
        return cast(_Statistic, known[key])

    def value_range(self) -> tuple[int, int]:
        """Bounds on an integer operand's values, with zero among them. An 8-bit type's own bounds will do."""
        if self.matrix.dtype.itemsize == 1:
            return _EIGHT_BIT_RANGES[self.matrix.dtype.kind]
        return self.remembered("range", self._value_range)

    def _value_range(self) -> tuple[int, int]:
        return int(self.values().min(initial=0)), int(self.values().max(initial=0))

    def longest_line(self) -> int:
        """The most values that a line holds."""
        return self.depth

    def line_starts(self) -> Array | None:
        """Where each line's entries begin, for a side whose lines differ in length."""
        return None

    def norms(self, summing: Summing) -> Norms:
        """What a cosine needs of its lines. A side belongs to one product, so `summing` never changes."""
        if self._known_norms is None:
            if self.operand.stored_id is None:
                self._known_norms = self._norms(summing)
            elif self.picked is None:
                self._known_norms = self.remembered(summing, lambda: self._norms(summing))
            else:
                self._known_norms = replace(self, zero_point=None, picked=None).norms(summing).of(self.picked)
        return self._known_norms

    @abstractmethod
    def _norms(self, summing: Summing) -> Norms: ...

    def shifts(self, conversion: Conversion) -> Array | None:
        """The power of two that each line is scaled by as it is read, if any is."""
        return None if conversion.cosine is None else self.norms(conversion.cosine).shifts

    def centre(self) -> Array:
        """A point among a dense side's lines, about which the Euclidean scan packs them."""
        sample = self.read(Conversion("float64"), slice(0, self.lines, 1 + self.lines // 1024), slice(None))
        if not self.lines:
            return np.zeros(self.depth)
        usual = np.where(np.abs(sample) < _MOST_CENTRE, sample, 0)
        median: Array = np.median(usual, axis=0)  # no outlier moves it far
        return median


def count_of(shape: tuple[int, ...]) -> int:
    """The product of a shape's dimensions that are not zero."""
    return math.prod(filter(None, shape))
