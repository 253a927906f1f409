"""A collection at one moment. A write makes a new snapshot, so readers take no lock.

A row's position counts every row of the segments in turn, dead ones too. It holds only within one snapshot.
"""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tilemul._contract.collections import CollectionSettings
from tilemul._contract.dtypes import DTYPES, Array
from tilemul._contract.raw import check_size
from tilemul_workers._collections.filters import EVERY_ROW, Filter
from tilemul_workers._collections.labels import PARSED_AT_ONCE, Text, parsed
from tilemul_workers._collections.matching import matches
from tilemul_workers._collections.revisions import UNREVISED, Revisions
from tilemul_workers._collections.segment import IdIndex, Segment, hashes_of
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._operands.mapping import FileMapping
from tilemul_workers._operands.operand import Operand, Segments

_MOST_METADATA_BYTES = _MOST_VECTOR_BYTES = 1 << 30  # in one reply
_KEPT_BY_UPDATES = "matrix", "operands", "mappings", "edges", "live_rows", "_live", "_views"
_CENTRE_SAMPLE = 255  # odd, so that a median is one of the values


class Part(NamedTuple):
    """A segment, which of its rows have been neither deleted nor replaced, and how some were updated."""

    segment: Segment
    live: Array | None = None  # None: all of them
    dead_rows: int = 0
    revisions: Revisions = UNREVISED

    @classmethod
    def of(cls, segment: Segment, live: Array, revisions: Revisions = UNREVISED) -> "Part":
        dead_rows = len(live) - int(np.count_nonzero(live))
        return cls(segment, live if dead_rows else None, dead_rows, revisions)

    def mask(self) -> Array:
        return np.ones(self.segment.rows, bool) if self.live is None else self.live

    def matches(self, where: Filter) -> Array:
        """Marks the rows that match, dead ones too."""
        mask = matches(self.segment, where)
        for run in self.revisions.runs:
            mask[run.labels.offsets] = matches(run, where)
        return mask

    def metadata(self, rows: Sequence[int]) -> list[Text]:
        own = self.segment.labels.metadata.texts(rows)
        return [self.revisions.text(row) or text for row, text in zip(rows, own, strict=True)]

    def revised_texts(self) -> list[tuple[int, Text]]:
        """The live rows that have been revised, rising, each with its metadata."""
        live, entries = self.live, self.revisions.entries()
        return [(row, entries[row][1]) for row in sorted(entries) if live is None or live[row]]

    @property
    def dead_bytes(self) -> int:
        """The bytes of the dead rows, as if all rows had one size."""
        return self.segment.nbytes * self.dead_rows // self.segment.rows

    @property
    def live_bytes(self) -> int:
        return self.segment.nbytes - self.dead_bytes


@dataclass(frozen=True, eq=False)
class Snapshot:
    """An immutable view of a collection's segments, in the order of their serials, and of its live rows."""

    parts: tuple[Part, ...] = ()
    centre: Array | None = None  # the point that a Euclidean collection is packed about

    @cached_property
    def matrix(self) -> Segments:
        """The vectors of all positions, as one operand. The snapshot must have a part."""
        return Segments([segment.operand for segment, *_ in self.parts], self.centre)

    @cached_property
    def operands(self) -> list[tuple[int, Operand | Segments, str]]:
        """What a search multiplies: the settled rows, and then the tail that writes replace.

        Each comes with its first position and its cache policy.
        """
        *settled, last = [segment for segment, *_ in self.parts]
        if last.files:
            return [(0, self.matrix, "auto")]
        tail = self.edges[-2], last.operand, "never"
        return [(0, Segments([x.operand for x in settled], self.centre), "auto"), tail] if settled else [tail]

    @cached_property
    def derived(self) -> dict[type, Any]:
        """A cache of what searches build from the parts' indexes, such as a `Corpus`, keyed by class."""
        return {}

    @cached_property
    def mappings(self) -> list[FileMapping]:
        return [mapping for part in self.parts for mapping in part.segment.mappings]

    @cached_property
    def edges(self) -> list[int]:
        """Each part's first position, and then the number of positions."""
        return list(itertools.accumulate([part.segment.rows for part in self.parts], initial=0))

    @cached_property
    def live_rows(self) -> int:
        return self.edges[-1] - sum([part.dead_rows for part in self.parts])

    @cached_property
    def _live(self) -> Array | None:
        has_dead = self.live_rows < self.edges[-1]
        return np.concatenate([part.mask() for part in self.parts]) if has_dead else None

    def allowed(self, where: Filter) -> Array | None:
        """Marks the positions whose rows are live and match. None stands for all. Do not change it."""
        if where == EVERY_ROW or not self.parts:
            return self._live
        mask: Array = np.concatenate([part.matches(where) for part in self.parts])
        if self._live is not None:
            mask &= self._live
        return mask

    def chosen(self, ids: Sequence[Any] | None, where: Filter) -> Array:
        """The rising positions of the live rows that match, among `ids` if they are given."""
        if ids is None:
            return self.matching(where)
        found = np.sort(self.find(list(dict.fromkeys(ids))))
        found = found[found >= 0]
        allowed = None if where == EVERY_ROW else self.allowed(where)
        return found if allowed is None else found[allowed[found]]

    def count(self, where: Filter) -> int:
        allowed = None if where == EVERY_ROW else self.allowed(where)
        return self.live_rows if allowed is None else int(np.count_nonzero(allowed))

    def matching(self, where: Filter) -> Array:
        """The positions of the live rows that match."""
        allowed = self.allowed(where)
        return np.arange(self.edges[-1]) if allowed is None else np.flatnonzero(allowed)

    def find(self, ids: Sequence[Any], wanted: IdIndex | None = None) -> Array:
        """The position of each id's live row, or -1. `wanted` is their index, if it is at hand."""
        wanted = wanted or IdIndex.of(hashes_of(ids))
        positions, missing = np.full(len(ids), -1), len(ids)
        for part, edge in zip(self.parts, self.edges, strict=False):
            if found := part.segment.find(ids, wanted, part.live):
                positions[found[0]] = found[1].astype(np.int64) + edge
                if not (missing := missing - len(found[0])):
                    break
        return positions

    def position_after(self, serial: int) -> int:
        """The first position whose row was written after the row with this serial."""
        for (segment, *_), edge in zip(self.parts, self.edges, strict=False):
            if segment.last > serial:
                return edge + int(segment.labels.offsets.searchsorted(serial - segment.first, "right"))
        return self.edges[-1]

    def by_part(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """Groups positions by part. Yields the part's number, their places in `positions`, and their rows."""
        order = positions.argsort(kind="stable")
        cuts = positions[order].searchsorted(self.edges).tolist()
        for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
            if start < stop:
                yield number, order[start:stop], positions[order[start:stop]] - self.edges[number]

    def serials(self, positions: Array) -> Array:
        serials = np.empty(len(positions), np.int64)
        for number, places, rows in self.by_part(positions):
            serials[places] = self.parts[number].segment.serials(rows)
        return serials

    def vectors(self, positions: Array, settings: CollectionSettings) -> Array:
        """These rows' vectors, for a reply."""
        shape, dtype = (len(positions), settings.dim or 0), DTYPES[settings.dtype]
        check_size(shape[0] * shape[1] * dtype.itemsize, _MOST_VECTOR_BYTES, "the vectors of so many rows")
        return self.copy_vectors(positions, np.empty(shape, dtype))

    def copy_vectors(self, positions: Array, out: Array) -> Array:
        """Copies these rows' vectors into `out`, a few megabytes at a time."""
        each = max(1, (4 << 20) // (out.shape[1] * out.itemsize or 1))
        for start in range(0, len(positions), each):
            for number, places, rows in self.by_part(positions[start : start + each]):
                out[start + places] = self.parts[number].segment.vectors[rows]
        return out

    def ids(self, positions: Sequence[int]) -> list[Any]:
        runs = (positions[at : at + PARSED_AT_ONCE] for at in range(0, len(positions), PARSED_AT_ONCE))
        return [id for run in runs for id in parsed(self.id_texts(run))]

    def id_texts(self, positions: Sequence[int]) -> list[bytes]:
        return list(map(memoryview.tobytes, self._texts(positions, "ids")))

    def metadata(self, positions: Sequence[int]) -> list[bytes]:
        """Returns these rows' metadata, as JSON text."""
        texts: list[Text] = [*self._texts(positions, "metadata")]
        for place, position in enumerate(positions) if self._is_revised else ():
            number = bisect_right(self.edges, position) - 1
            texts[place] = self.parts[number].revisions.text(position - self.edges[number]) or texts[place]
        check_size(sum(map(len, texts)), _MOST_METADATA_BYTES, "the metadata of so many rows")
        return list(map(bytes, texts))

    @cached_property
    def _is_revised(self) -> bool:
        return any(part.revisions.runs for part in self.parts)

    def _texts(self, positions: Sequence[int], of: Literal["ids", "metadata"]) -> Iterator[memoryview]:
        """Yields rows' ids or metadata singly, since many live views would start the cycle collector."""
        stops, views = self.edges[1:], self._views[of]
        for position in positions:
            text, starts, edge = views[bisect_right(stops, position)]
            row = position - edge
            yield text[starts[row] : starts[row + 1] - 1]

    @cached_property
    def _views(self) -> dict[str, list[tuple[memoryview, memoryview, int]]]:
        labels = list(zip([part.segment.labels for part in self.parts], self.edges, strict=False))
        return {
            "ids": [(*x.ids.views, edge) for x, edge in labels],
            "metadata": [(*x.metadata.views, edge) for x, edge in labels],
        }

    def without(self, positions: Array) -> "Snapshot":
        """The snapshot in which these rows are dead."""
        parts = list(self.parts)
        for number, _, rows in self.by_part(positions):
            live = parts[number].mask().copy()
            live[rows] = False
            parts[number] = Part.of(parts[number].segment, live, parts[number].revisions)
        return Snapshot(tuple(parts), self.centre)

    def updated(self, changed: Mapping[int, Part]) -> "Snapshot":
        """The snapshot with these parts, by number, which have the same rows with other metadata."""
        parts = list(self.parts)
        for number, part in changed.items():
            parts[number] = part
        snapshot = Snapshot(tuple(parts), self.centre)
        if all(part.segment is self.parts[number].segment for number, part in changed.items()):
            vars(snapshot).update(
                {name: x for name in _KEPT_BY_UPDATES if (x := vars(self).get(name)) is not None}
            )
        return snapshot

    def replaced(self, run: range, *parts: Part) -> "Snapshot":
        """The snapshot with these parts in place of a run of its own."""
        return Snapshot((*self.parts[: run.start], *parts, *self.parts[run.stop :]), self.centre)

    def centred(self) -> "Snapshot":
        """The snapshot with a centre among its rows. Moving it costs a new packing, so a near one stays."""
        if not len(positions := self.matching(EVERY_ROW)):
            return self
        sample = self.matrix.take(positions[np.arange(_CENTRE_SAMPLE) * len(positions) // _CENTRE_SAMPLE])
        with np.errstate(all="ignore"):
            centre = np.median(sample := sample.astype(np.float64), axis=0)
            radius = np.median(np.linalg.norm(sample - centre, axis=1))
            is_near = self.centre is not None and not np.linalg.norm(self.centre - centre) > radius / 2
        return self if is_near else Snapshot(self.parts, centre)
