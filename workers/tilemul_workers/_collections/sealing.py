"""Writes segments' files. Each is whole and on the disk before the database lists it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul_workers._collections.columns import Columns
from tilemul_workers._collections.context import Context
from tilemul_workers._collections.filters import EVERY_ROW
from tilemul_workers._collections.labels import RUN_BYTES, Lines, Text
from tilemul_workers._collections.origin import Origin
from tilemul_workers._collections.segment import IdIndex, Segment
from tilemul_workers._collections.snapshot import Part, Snapshot
from tilemul_workers._operands.mapping import check_mappings, release_pages
from tilemul_workers._store.contents import Content, Contents
from tilemul_workers._store.disk import Draft


class LabelStream(NamedTuple):
    """Labels that are written once, piece by piece, and so never lie in memory whole."""

    offsets: Array
    text_bytes: int
    pieces: Iterable[Text]  # of the lines of ids, and then of metadata

    @classmethod
    def of(cls, ids: Lines, metadata: Sequence[bytes]) -> "LabelStream":
        """The labels of new rows."""
        text_bytes = sum(map(len, metadata)) + len(metadata)
        step = max(1, RUN_BYTES // max(map(len, metadata)))
        runs = (b"\n".join([*metadata[at : at + step], b""]) for at in range(0, len(metadata), step))
        return cls(
            np.arange(len(metadata)), len(ids.text) + text_bytes, itertools.chain([ids.text.data], runs)
        )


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


def _stored_labels(contents: Contents, labels: LabelStream, origin: Origin, *, overdraw: bool) -> Content:
    start, end = labels.offsets.astype(np.int64).view(np.uint8).data, origin.encode()
    shape = (len(start) + labels.text_bytes + len(end),)
    with contents.drafted(shape, np.dtype(np.uint8), overdraw=overdraw) as (out, draft):
        target, done, released = out.data, 0, 0
        for piece in itertools.chain([start], labels.pieces, [end]):
            target[done : (done := done + len(piece))] = piece
            if done - released > RUN_BYTES:
                release_pages(out)
                released = done
        assert done == len(out)
        return contents.store(out, draft, overdraw=overdraw)


def sealed(
    context: Context,
    origin: Origin,
    vectors: Content,
    labels: LabelStream,
    index: IdIndex,
    *,
    overdraw: bool = False,
) -> Segment:
    """A segment of these rows. It takes over the hold on `vectors`, and the caller then holds its files."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(vectors)
        origin = origin._replace(rows=len(labels.offsets), vectors=vectors.id)
        own = undo.enter_context(_stored_labels(context.contents, labels, origin, overdraw=overdraw))
        segment = Segment.of_files(origin.serial, (vectors, own), index)
        undo.pop_all()
    return segment


def merged(context: Context, origin: Origin, run: Snapshot) -> Segment:
    """The live rows of some neighbouring segments as one sealed segment. There is at least one."""
    parts, first = run.parts, run.parts[0].segment.first
    sources = [(part.segment.labels.ids, part.live, list[tuple[int, Text]]()) for part in parts]
    sources += [(part.segment.labels.metadata, part.live, part.revised_texts()) for part in parts]
    labels = LabelStream(
        np.concatenate([part.segment.serials(part.mask()) for part in parts]) - first,
        sum(lines.size(live, revised) for lines, live, revised in sources),
        (piece for lines, live, revised in sources for piece in lines.pieces(live, revised)),
    )
    index = IdIndex.of(np.concatenate([part.segment.index.by_row()[part.mask()] for part in parts]))
    # A full quota must not keep the dead rows that fill it.
    overdraw = all(part.dead_rows for part in parts)
    with drafted_vectors(context.contents, run, run.matching(EVERY_ROW), overdraw=overdraw) as drafted:
        vectors = context.contents.store(*drafted, overdraw=overdraw)
    result = sealed(context, origin._replace(serial=first), vectors, labels, index, overdraw=overdraw)
    if any(part.segment.known_columns is not None for part in parts):
        result.known_columns = Columns.joined(map(_live_columns, parts))
    return result


def _live_columns(part: Part) -> Columns:
    """The columns of a part's live rows, as they have been revised."""
    segment, runs = part.segment, part.revisions.runs
    if not runs:
        return segment.columns() if part.live is None else segment.columns().take(part.live)
    sources, end = np.arange(segment.rows), segment.rows
    for run in runs:
        sources[run.labels.offsets] = np.arange(end, end := end + run.rows)
    return Columns.joined(rows.columns() for rows in (segment, *runs)).take(sources[part.mask()])


def relabelled(
    context: Context, origin: Origin, old: Segment, replaced: Callable[[], Iterable[tuple[int, Text]]]
) -> Segment:
    """A segment with other metadata in some rows. It keeps its dead rows, and so its vectors and shards."""
    contents, ids, metadata = context.contents, old.labels.ids, old.labels.metadata
    labels = LabelStream(
        old.labels.offsets,
        ids.size(None) + metadata.size(None, replaced()),
        itertools.chain(ids.pieces(None), metadata.pieces(None, replaced())),
    )
    vectors = contents.hold(old.files[0].id) if old.files else contents.store(old.vectors)
    segment = sealed(context, origin._replace(serial=old.first), vectors, labels, old.index)
    # Its ids are the same, and an update of every segment holds both until its commit.
    segment.labels = dataclasses.replace(segment.labels, ids=Lines(segment.labels.ids.text, ids.edges))
    segment.known_id_columns = old.known_id_columns
    return segment
