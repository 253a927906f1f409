"""Writes segments' files. Each is whole and on the disk before the database lists it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.wire import tensors
from tilemul_workers._collections.columns import Columns
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import EVERY_ROW
from tilemul_workers._collections.labels import Labels
from tilemul_workers._collections.segment import IdIndex, Segment
from tilemul_workers._collections.snapshot import Snapshot
from tilemul_workers._store.contents import TENSOR
from tilemul_workers._store.disk import Disk, Draft


@contextlib.contextmanager
def drafted_vectors(
    disk: Disk, snapshot: Snapshot, positions: Array, *, overdraw: bool = False
) -> Iterator[tuple[Array, Draft]]:
    """These rows' vectors as a matrix, and the draft of a stored matrix that it is mapped from."""
    like = snapshot.parts[0].segment.vectors
    shape = len(positions), like.shape[1]
    header, _ = tensors.header({TENSOR: (shape, like.dtype)})
    with disk.draft(len(header) + len(positions) * like[0].nbytes, [header], overdraw=overdraw) as draft:
        out = np.frombuffer(draft.mapping(), like.dtype, offset=len(header)).reshape(shape)
        yield snapshot.copy_vectors(positions, out), draft


def sealed(
    context: Context,
    first: int,
    vectors: Array,
    labels: Labels,
    index: IdIndex,
    draft: Draft | None = None,
    *,
    overdraw: bool = False,
) -> Segment:
    """A segment of these rows, whose files the caller now holds. `draft` may have the vectors already."""
    encoded = labels.encode()
    body = tensors.encode({TENSOR: encoded})
    with contextlib.ExitStack() as undo, context.disk.draft(body.nbytes, body, overdraw=overdraw) as second:
        files = []
        for data, written in ((vectors, draft), (encoded, second)):
            files.append(context.contents.store(data, written))
            undo.callback(files[-1].release)
        segment = Segment.of_files(first, tuple(files), index)
        undo.pop_all()
    return segment


def merged(context: Context, run: Snapshot) -> Segment:
    """The live rows of some neighbouring segments as one sealed segment. There is at least one."""
    first, parts = run.parts[0].segment.first, [(part.segment, part.mask()) for part in run.parts]
    labels = Labels.joined(
        [segment.labels.kept(live) for segment, live in parts],
        [segment.first - first for segment, _ in parts],
    )
    index = IdIndex.of(np.concatenate([segment.index.by_row()[live] for segment, live in parts]))
    # A full quota must not keep the dead rows that fill it.
    overdraw = all(part.dead_rows for part in run.parts)
    with drafted_vectors(context.disk, run, run.matching(EVERY_ROW), overdraw=overdraw) as (vectors, draft):
        result = sealed(context, first, vectors, labels, index, draft, overdraw=overdraw)
    if any(segment.known_columns is not None for segment, _ in parts):
        result.known_columns = Columns.joined(
            segment.columns() if live.all() else segment.columns().take(live) for segment, live in parts
        )
    return result
