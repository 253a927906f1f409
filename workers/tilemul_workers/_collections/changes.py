"""What upserts and deletes make of a snapshot, and the statements that record it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilemul._contract.collections import Id
from tilemul._contract.dtypes import Array
from tilemul_workers._collections import merge_policy, sealing
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.labels import Labels, Lines
from tilemul_workers._collections.origin import Origin
from tilemul_workers._collections.segment import IdIndex, Segment
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._collections.tables import Statement, Tables


class Change(NamedTuple):
    """A write that is yet to be committed: the snapshot after it, and how many rows it changed."""

    snapshot: Snapshot
    statements: list[Statement]
    rows: int
    added: Segment | None = None
    updated: Sequence[tuple[Part, Part]] = ()  # before and after

    @property
    def only_revises(self) -> bool:
        return bool(self.updated) and all(before.segment is after.segment for before, after in self.updated)


def new_segment(
    context: Context,
    origin: Origin,
    vectors: Array,
    ids: Lines,
    metadata: Sequence[bytes],
    index: IdIndex,
    undo: contextlib.ExitStack,
) -> Segment:
    """An upsert's rows as a segment, which is sealed at once if it is large. `undo` gives back its room."""
    label_bytes = 9 * len(vectors) + len(ids.text) + sum(map(len, metadata))
    if vectors.nbytes + label_bytes > merge_policy.MOST_UNSEALED_BYTES:
        context.reap()
        context.disk.settle()
        stream, contents = sealing.LabelStream.of(ids, metadata), context.contents
        segment = sealing.sealed(context, origin, contents.store(contents.owned(vectors)), stream, index)
        for content in segment.files:
            undo.callback(content.release)
    else:
        segment = Segment(
            0, vectors.copy(), index, labels=Labels(np.arange(len(vectors)), ids, Lines.of(metadata))
        )
        context.disk.take(segment.nbytes)
        undo.callback(context.disk.give_back, segment.nbytes)
    return segment


def with_rows(
    tables: Tables, snapshot: Snapshot, ids: Sequence[Id], segment: Segment, in_merge: Sequence[Segment]
) -> Change:
    """Adds a segment, whose rows replace those with these ids. A small one joins a tail that may grow."""
    found = snapshot.find(ids, segment.index)
    snapshot, statements, *_ = without_rows(tables, snapshot, found[found >= 0])
    count, part = len(snapshot.parts), Part(segment)
    last, run = snapshot.parts[-1] if count else None, range(count, count)
    if last and not segment.files and merge_policy.can_grow(last) and last.segment not in in_merge:
        joined, run = Segment.joined([last.segment, segment]), range(count - 1, count)
        part = Part.of(joined, np.append(last.mask(), part.mask())) if last.dead_rows else Part(joined)
        part = part._replace(revisions=dataclasses.replace(last.revisions, known_groups={}))
    return Change(snapshot.replaced(run, part), [*statements, tables.add(segment)], len(ids), segment)


def without_rows(tables: Tables, snapshot: Snapshot, positions: Array) -> Change:
    if not len(positions):
        return Change(snapshot, [], 0)
    return Change(snapshot.without(positions), tables.mark_dead(snapshot.serials(positions)), len(positions))
