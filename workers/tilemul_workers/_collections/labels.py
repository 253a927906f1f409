"""What a segment knows of its rows beside their vectors: their order of writing, ids and metadata.

As stored, labels are one run of bytes: an int64 for each row, its serial less the segment's first; then a
line of JSON for each id; then a line for each row's metadata. Only the lines that are asked for are parsed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilemul._contract.dtypes import Array
from tilemul._contract.json_text import from_json, to_json
from tilemul_workers._machine.cached import cached_property

_LINE_FEED = ord("\n")


@dataclass(frozen=True, eq=False)
class Lines:
    """JSON values, one to a line. Line i is `text[edges[i] : edges[i + 1]]`, with its line feed."""

    text: Array
    edges: Array

    @classmethod
    def split(cls, text: Array) -> "Lines":
        return cls(text, np.concatenate([[0], np.flatnonzero(text == _LINE_FEED) + 1]))

    @classmethod
    def of(cls, texts: Iterable[bytes]) -> "Lines":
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
        return Lines(self.text[live.repeat(lengths)], np.append(0, lengths[live].cumsum()))

    @cached_property
    def views(self) -> tuple[memoryview, memoryview]:
        """The text and offsets as memoryviews, which Python indexes fastest."""
        return self.text.data, self.edges.data

    def texts(self, rows: Sequence[int]) -> list[memoryview]:
        text, edges = self.views
        return [text[edges[row] : edges[row + 1] - 1] for row in rows]

    def between(self, start: int, stop: int) -> list[Any]:
        """The values of a run of lines. `stop` may lie past the last."""
        text = self.text[self.edges[start] : self.edges[min(stop, len(self.edges) - 1)] - 1]
        return parsed([text.tobytes().replace(b"\n", b",")])


def parsed(texts: Sequence[bytes | memoryview]) -> list[Any]:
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
    def of(cls, ids: Sequence[Any], metadata: Sequence[bytes]) -> "Labels":
        return cls(np.arange(len(ids)), Lines.of(map(to_json, ids)), Lines.of(metadata))

    @classmethod
    def decode(cls, stored: Array, rows: int) -> "Labels":
        """Views of the stored bytes."""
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

    def kept(self, live: Array) -> "Labels":
        return Labels(self.offsets[live], self.ids.kept(live), self.metadata.kept(live))

    @classmethod
    def joined(cls, parts: Sequence["Labels"], shifts: Sequence[int]) -> "Labels":
        """The parts in turn, each with its offsets moved by its shift."""
        return cls(
            np.concatenate([part.offsets + shift for part, shift in zip(parts, shifts, strict=True)]),
            Lines.joined([part.ids for part in parts]),
            Lines.joined([part.metadata for part in parts]),
        )
