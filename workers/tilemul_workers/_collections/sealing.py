"""Writes segments' files. Each is whole and on the disk before the database lists it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.columns import Columns
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import EVERY_ROW
from tilemul_workers._collections.labels import Labels
from tilemul_workers._collections.origin import Origin, with_origin
from tilemul_workers._collections.segment import IdIndex, Segment
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._operands.mapping import check_mappings
from tilemul_workers._store.contents import Contents
from tilemul_workers._store.disk import Draft


@contextlib.contextmanager
def drafted_vectors(
    contents: Contents, snapshot: Snapshot, positions: Array, *, overdraw: bool = False
) -> Iterator[tuple[Array, Draft | None]]:
    """Copies some rows' vectors into a matrix to store. Also yields its file's draft, if it has one."""
    like = snapshot.parts[0].segment.vectors
    with contents.drafted((len(positions), like.shape[1]), like.dtype, overdraw=overdraw) as (out, draft):
        snapshot.copy_vectors(positions, out)
        check_mappings(snapshot.mappings)
        yield out, draft


def sealed(
    context: Context,
    origin: Origin,
    vectors: Array,
    labels: Labels,
    index: IdIndex,
    draft: Draft | None = None,
    *,
    overdraw: bool = False,
) -> Segment:
    """A segment of these rows, whose files the caller now holds. `draft` may have the vectors already."""
    with contextlib.ExitStack() as undo:
        own = undo.enter_context(context.contents.store(vectors, draft, overdraw=overdraw))
        stored_labels = with_origin(labels.encode(), origin._replace(rows=len(vectors), vectors=own.id))
        files = own, undo.enter_context(context.contents.store(stored_labels, overdraw=overdraw))
        segment = Segment.of_files(origin.serial, files, index)
        undo.pop_all()
    return segment


def merged(context: Context, origin: Origin, run: Snapshot) -> Segment:
    """The live rows of some neighbouring segments as one sealed segment. There is at least one."""
    first, parts = run.parts[0].segment.first, [(part.segment, part.mask()) for part in run.parts]
    labels = Labels.joined(
        [segment.labels.kept(live) for segment, live in parts],
        [segment.first - first for segment, _ in parts],
    )
    index = IdIndex.of(np.concatenate([segment.index.by_row()[live] for segment, live in parts]))
    # A full quota must not keep the dead rows that fill it.
    overdraw = all(part.dead_rows for part in run.parts)
    positions = run.matching(EVERY_ROW)
    with drafted_vectors(context.contents, run, positions, overdraw=overdraw) as (vectors, draft):
        result = sealed(
            context, origin._replace(serial=first), vectors, labels, index, draft, overdraw=overdraw
        )
    if any(segment.known_columns is not None for segment, _ in parts):
        result.known_columns = Columns.joined(
            segment.columns() if live.all() else segment.columns().take(live) for segment, live in parts
        )
    return result
