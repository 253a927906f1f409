"""One side as its kernel wants it: its packed form and type, its shards, and their names in the cache."""

import mmap
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from tilemul._contract.csr import Csr
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.sparse import transposed
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.sharding import Sharding
from tilemul_workers._engine.forms import CsrRows, Framed, ShardLayout
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._operands.operand import Segments


class Conversion(NamedTuple):
    """How a side's values become those that its kernel reads."""

    dtype: str
    flips_sign_bit: bool = False  # turns int8 into uint8 or back, by moving every value 128
    shift: Array | None = None  # a zero point to subtract: one value, or one a line

    def apply(self, values: Array, lines: slice = slice(None)) -> Array:
        """`values` are these lines of the side."""
        dtype, shift = DTYPES[self.dtype], self.shift
        if shift is not None:
            values = values.astype(np.int64) - (shift if shift.size == 1 else shift[lines, None])
        if self.flips_sign_bit:
            unsigned = values.view(np.uint8) if values.itemsize == 1 else values.astype(np.uint8)
            moved: Array = unsigned ^ np.uint8(0x80)
            return moved.view(dtype)
        return values.astype(dtype, copy=False)


class _Detail(NamedTuple):
    """What tells the shards of one content apart."""

    variant: tuple[Hashable, ...]
    group: int
    place: int
    layout: ShardLayout
    axes: bytes | None


class Axes(NamedTuple):
    """Some principal axes of a matrix, as float16 rows that together lengthen no vector."""

    rows: Array
    digest: bytes


@dataclass(frozen=True, eq=False)
class PackedSide:
    """It keeps the side's values unpacked, and `read` gives those of one shard."""

    name: str
    segments: tuple[Array | Csr | Segments, ...]
    ids: tuple[str | None, ...]  # of each segment's content, where it is stored or was hashed
    transposed: bool  # the lines are the segments' columns
    item: tuple[int, ...]
    form: str
    conversion: Conversion
    sharding: Sharding
    cached: bool
    reason: str  # why its shards are cached, or are not
    picked: Array | None = None  # if it has only some of its one segment's lines: those
    centre: Array | None = None  # for the form that is packed about one
    axes: Axes | None = None  # for the shards whose layouts have a head

    @cached_property
    def _variant(self) -> tuple[Hashable, ...]:
        """All that shapes its packed bytes, beside the content and a shard's own layout."""
        _, flips_sign_bit, shift = self.conversion
        digests = (x is not None and blake3(x.tobytes()).digest() for x in (shift, self.centre))
        return self.item, self.transposed, flips_sign_bit, *digests

    def key(self, group: int, index: int, node_id: str) -> ShardKey:
        segment, start = self.sharding.origins[index]
        shift = self.conversion.shift
        # A zero point for each line ties a shard to its place in the whole side.
        place = self.sharding.edges[index] if shift is not None and shift.size > 1 else start
        layout = self.sharding.layouts[group][index]
        axes = self.axes.digest if self.axes and layout.head else None
        detail = _Detail(self._variant, group, place, layout, axes)
        return ShardKey(self.ids[segment] if self.cached else f"{self.name}{segment}", detail, node_id)

    def has_lines_of(self, key: ShardKey, form: str) -> bool:
        """Whether a shard holds some of this side's lines, in the same type, in that form."""
        detail = key.detail
        return (
            key.content_id in self.ids
            and isinstance(detail, _Detail)
            and detail.variant[:2] == self._variant[:2]
            and detail.layout[:2] == (form, self.conversion.dtype)
        )

    @cached_property
    def _csr(self) -> Csr:
        [matrix] = self.segments
        assert isinstance(matrix, Csr)
        return transposed(matrix) if self.transposed else matrix

    def read(self, group: int, index: int, lines: slice | None = None) -> Array | CsrRows | Framed:
        """One shard's lines by depth, or those of them in `lines`, ready to be packed."""
        lines = lines or self.sharding.lines(index)
        segment, start = self.sharding.origins[index]
        matrix, offset = self.segments[segment], start - self.sharding.edges[index]
        if isinstance(matrix, Csr):
            return CsrRows(self._csr.data, self._csr.indices, self._csr.indptr[lines.start : lines.stop + 1])
        matrix = matrix.T if self.transposed and isinstance(matrix, np.ndarray) else matrix
        where: Any = (
            slice(lines.start + offset, lines.stop + offset, lines.step)
            if self.picked is None
            else self.picked[lines]
        )
        own = self.conversion.apply(matrix[where, self.sharding.groups[group]], lines)
        if self.centre is None and self.axes is None:
            return own
        return Framed(own, self.centre, self.axes.rows if self.axes else None)

    def release_pages(self, segment: int) -> None:
        """Stops counting a segment's read-only file against this process. It stays mapped."""
        matrix = self.segments[segment]
        values = matrix.data if isinstance(matrix, Csr) else matrix
        owner: object = values
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
            owner.madvise(mmap.MADV_DONTNEED)
