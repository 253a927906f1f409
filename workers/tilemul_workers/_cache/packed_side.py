"""One side as its kernel wants it: its packed form and type, its shards, and their names in the cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from tilemul._contract.dtypes import Array
from tilemul_workers._cache.directory import ShardKey
from tilemul_workers._cache.sharding import Sharding
from tilemul_workers._engine.forms import Framed, Lines, ShardLayout
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._operands.mapping import FileMapping
from tilemul_workers._operands.side import Conversion, Side


class _Detail(NamedTuple):
    """What tells the shards of one content apart."""

    variant: tuple[Hashable, ...]
    group: int
    place: int
    layout: ShardLayout
    axes: bytes | None
    scaled_for: Hashable  # the sums of a cosine, if the segment has lines that it scales


class Axes(NamedTuple):
    """Some principal axes of a matrix, as float16 rows that together lengthen no vector."""

    rows: Array
    digest: bytes


@dataclass(frozen=True, eq=False)
class PackedSide:
    """It keeps the side's values unpacked, and `read` gives those of one shard."""

    side: Side[Any]
    ids: tuple[str | None, ...]  # of each segment's content, where it is stored or was hashed
    form: str
    conversion: Conversion
    sharding: Sharding
    cached: bool
    reason: str  # why its shards are cached, or are not
    centre: Array | None = None  # for the form that is packed about one
    axes: Axes | None = None  # for the shards whose layouts have a prefix

    @cached_property
    def segments(self) -> list[Side[Any]]:
        return self.side.segments

    @cached_property
    def _variant(self) -> tuple[Hashable, ...]:
        """All that shapes its packed bytes, beside the content and a shard's own layout."""
        digests = (x is not None and blake3(x.tobytes()).digest() for x in (self.subtracted, self.centre))
        return self.side.item, self.side.transposed, self.conversion.moved, *digests

    @property
    def subtracted(self) -> Array | None:
        """The zero point, if it is taken out of the values before they are packed."""
        return self.side.zero_point if self.conversion.subtracts_zero_point else None

    def key(self, group: int, index: int, node_id: str) -> ShardKey:
        (segment, start), zero = self.sharding.origins[index], self.subtracted
        # A zero point for each line ties a shard to its place in the whole side.
        place = self.sharding.edges[index] if zero is not None and zero.size > 1 else start
        layout = self.sharding.layouts[group][index]
        axes = self.axes.digest if self.axes and layout.prefix else None
        is_scaled = self.segments[segment].shifts(self.conversion) is not None
        detail = _Detail(self._variant, group, place, layout, axes, is_scaled and self.conversion.cosine)
        return ShardKey(self.ids[segment] if self.cached else f"{self.side.name}{segment}", detail, node_id)

    def has_lines_of(self, key: ShardKey, form: str) -> bool:
        """Whether a shard holds some of this side's lines, in the same type, in that form."""
        detail = key.detail
        return (
            key.content_id in self.ids
            and isinstance(detail, _Detail)
            and detail.variant[:2] == self._variant[:2]
            and detail.layout[:2] == (form, self.conversion.dtype)
        )

    def mappings_of(self, index: int) -> Sequence[FileMapping]:
        """The stored file that a shard is packed from. It must pass its check before the shard is kept."""
        return self.segments[self.sharding.origins[index][0]].operand.mappings

    def read(self, group: int, index: int, lines: slice | None = None) -> Lines | Framed:
        """One shard's lines by depth, or those of them in `lines`, ready to be packed."""
        lines = lines or self.sharding.lines(index)
        segment, start = self.sharding.origins[index]
        offset = start - self.sharding.edges[index]
        lines = slice(lines.start + offset, lines.stop + offset, lines.step)
        own = self.segments[segment].read(self.conversion, lines, self.sharding.groups[group])
        if not isinstance(own, np.ndarray) or (self.centre is None and self.axes is None):
            return own
        return Framed(own, self.centre, self.axes.rows if self.axes else None)
