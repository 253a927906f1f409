"""What a segment knows of its rows beside their vectors: their order of writing, ids and metadata.

As stored, labels are one run of bytes: an int64 for each row, its serial less the segment's first; then a
line of JSON for each id; then a line for each row's metadata. Only the lines that are asked for are parsed,
and whatever goes through them all does so in runs, whose pages it gives back. So long texts stay on the disk.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.json_text import from_json
from tilemul_workers._machine.cached import cached_property
from tilemul_workers._operands.mapping import release_pages

PARSED_AT_ONCE = 8192  # rows; this bounds both the Python objects alive and the time that the GIL is held
RUN_BYTES = 1 << 20
_LINE_FEED = ord("\n")

Text: TypeAlias = bytes | memoryview


@dataclass(frozen=True, eq=False)
class Lines:
    """JSON values, one to a line. Line i is `text[edges[i] : edges[i + 1]]`, with its line feed."""

    text: Array
    edges: Array

    @classmethod
    def split(cls, text: Array) -> "Lines":
        edges = [np.zeros(1, np.int64)]
        for start in range(0, len(text), RUN_BYTES):
            edges.append((text[start : start + RUN_BYTES] == _LINE_FEED).nonzero()[0] + (start + 1))
            release_pages(text)
        return cls(text, np.concatenate(edges))

    @classmethod
    def of(cls, texts: Iterable[Text]) -> "Lines":
        return cls.split(np.frombuffer(b"\n".join([*texts, b""]), np.uint8))

    @classmethod
    def joined(cls, parts: Sequence["Lines"]) -> "Lines":
        edges, size = [parts[0].edges[:1]], 0
        for part in parts:
            edges.append(np.add(part.edges[1:], size, dtype=np.int64))
            size += len(part.text)
        return cls(np.concatenate([part.text for part in parts]), np.concatenate(edges))

    def kept(self, live: Array) -> "Lines":
        lengths = np.diff(self.edges)
        text = self.text[live.repeat(lengths)]
        release_pages(self.text)
        return Lines(text, np.append(0, lengths[live].cumsum()))

    @cached_property
    def views(self) -> tuple[memoryview, memoryview]:
        """The text and offsets as memoryviews, which Python indexes fastest."""
        return self.text.data, self.edges.data

    def texts(self, rows: Iterable[int]) -> list[memoryview]:
        text, edges = self.views
        return [text[edges[row] : edges[row + 1] - 1] for row in rows]

    def between(self, start: int, stop: int) -> list[Any]:
        """The values of a run of lines. `stop` may lie past the last."""
        text = self.text[self.edges[start] : self.edges[min(stop, len(self.edges) - 1)] - 1]
        return parsed([text.tobytes().replace(b"\n", b",")])

    def runs(self, start: int = 0) -> Iterator[tuple[int, int]]:
        """Yields the start and stop of runs that are short enough to parse at once."""
        while start < len(self.edges) - 1:
            yield start, (start := self._run_end(start))
            release_pages(self.text)

    def runs_of(self, rows: Array) -> Iterator[list[int]]:
        """Cuts rising rows into runs that are short enough to parse at once."""
        done = 0
        while done < len(rows):
            stop = int(rows.searchsorted(self._run_end(int(rows[done]))))
            yield rows[done : (done := stop)].tolist()
            if len(rows) > 1:
                release_pages(self.text)

    def _run_end(self, start: int) -> int:
        edges = self.edges[start + 1 : start + 1 + PARSED_AT_ONCE]
        last = min(int(self.edges[start]) + RUN_BYTES, len(self.text))
        return start + max(1, int(edges.searchsorted(edges.dtype.type(last), "right")))

    def value_runs(self, start: int = 0) -> Iterator[list[Any]]:
        """Yields the values from that line on, a run at a time."""
        return (self.between(*run) for run in self.runs(start))

    def size(self, live: Array | None, replaced: Iterable[tuple[int, Text]] = ()) -> int:
        """The number of bytes that `pieces` yields."""
        edges = self.views[1]
        own = len(self.text) if live is None else int(np.diff(self.edges)[live].sum(dtype=np.int64))
        return own + sum(len(text) + 1 - (edges[row + 1] - edges[row]) for row, text in replaced)

    def pieces(self, live: Array | None, replaced: Iterable[tuple[int, Text]] = ()) -> Iterator[Text]:
        """Yields the text of the live lines. `replaced` has other texts for some of those, by rising row."""
        others = iter(replaced)
        other = next(others, None)
        for start, stop in self.runs():
            done = start
            while other and other[0] < stop:
                yield from (self._piece(done, other[0], live), other[1], b"\n")
                done, other = other[0] + 1, next(others, None)
            yield self._piece(done, stop, live)

    def _piece(self, start: int, stop: int, live: Array | None) -> memoryview:
        text, edges = self.views
        piece = text[edges[start] : edges[stop]]
        if live is None or not piece:
            return piece
        return np.asarray(piece)[live[start:stop].repeat(np.diff(self.edges[start : stop + 1]))].data


def parsed(texts: Sequence[Text]) -> list[Any]:
    """The values of some JSON texts."""
    values: list[Any] = from_json(b"[%b]" % b",".join(texts))
    return values


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of some rows. Their `offsets` rise."""

    offsets: Array
    ids: Lines
    metadata: Lines

    @classmethod
    def decode(cls, stored: Array, rows: int) -> "Labels":
        """Reads stored labels, as views of their bytes."""
        lines = Lines.split(stored[8 * rows :])
        middle, kind = lines.edges[rows], np.int32 if len(stored) < 2**31 else np.int64
        return cls(
            stored[: 8 * rows].view(np.int64),
            Lines(lines.text[:middle], lines.edges[: rows + 1].astype(kind)),
            Lines(lines.text[middle:], (lines.edges[rows:] - middle).astype(kind)),
        )

    def encode(self) -> Array:
        return np.concatenate([self.offsets.view(np.uint8), self.ids.text, self.metadata.text])

    @property
    def nbytes(self) -> int:
        return self.offsets.nbytes + len(self.ids.text) + len(self.metadata.text)

    @classmethod
    def joined(cls, parts: Sequence["Labels"], shifts: Sequence[int]) -> "Labels":
        """The parts in turn, each with its offsets moved by its shift."""
        return cls(
            np.concatenate([part.offsets + shift for part, shift in zip(parts, shifts, strict=True)]),
            Lines.joined([part.ids for part in parts]),
            Lines.joined([part.metadata for part in parts]),
        )
