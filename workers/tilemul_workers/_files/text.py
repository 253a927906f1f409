"""A text file as numbered lines, decoded a block at a time so that memory does not grow with its size."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import chardet
import pyarrow as pa

from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.raw import CHUNK_BYTES, Buffer
from tilemul_workers._files.reading import Reading

INNER_BREAK = "\x1d"  # stands for a line break within a quoted cell
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# A quote opens a cell, unless it starts a label such as GloVe's `"` that only numbers follow in its line.
_QUOTE = r'"(?<![^,;|\t\n]")(?![^\s,;|]*+(?:[ \t,;|]++[-+.\de]++){2,}+.?(?:\n|$))(?:[^"]++|"")*+'
_QUOTED = re.compile(rf'{_QUOTE}"(?= *+(?:[,;|\t\n]|$))')
_OPEN = re.compile(rf'(?:[^"]++|{_QUOTED.pattern}|(?!{_QUOTE}\Z)")*+"')  # text that ends within such a cell
_MAX_LINE_CHARACTERS = 16 << 20
_BLOCK_CHARACTERS = 1 << 18  # Python holds the GIL for a block: about a millisecond
_MOST_LINES_NAMED = 5


class Line(NamedTuple):
    """A line, or a block of whole lines from that number on. Most stay in their block, which is faster."""

    number: int
    text: str

    def error(self, cause: str, cell: int | None = None) -> BadFileError:
        return BadFileError(f"line {self.number}{'' if cell is None else f', column {cell + 1}'}: {cause}")

    def lines(self) -> Iterator["Line"]:
        number = self.number
        for text in self.text.split("\n"):
            yield Line(number, text)
            number += 1 + text.count(INNER_BREAK)


class Text:
    """A buffer in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

    def __init__(self, buffer: Buffer, reading: Reading) -> None:
        self._buffer, self._reading, head = buffer, reading, bytes(buffer[:CHUNK_BYTES])
        self._encoding = chardet.detect(head, max_bytes=CHUNK_BYTES, include_encodings=_ENCODINGS)["encoding"]

    def pieces(self, most_characters: int = _BLOCK_CHARACTERS) -> Iterator[str]:
        """The text, cut at the ends of lines unless one goes on for longer than that."""
        # A byte that does not decode fits no number, but it would spoil an id or metadata.
        errors = "strict" if self._reading.for_collection else "replace"
        with io.TextIOWrapper(pa.BufferReader(self._buffer), self._encoding or "utf-8", errors) as file:
            while piece := file.read(_BLOCK_CHARACTERS) + file.readline(most_characters):
                self._reading.check_wanted()
                # Joined files keep their byte order marks, and DOS programs end a file with Ctrl-Z.
                piece = piece.removeprefix("\xef\xbb\xbf").lstrip("\ufeff").rstrip("\x1a")
                yield piece.replace("\n\ufeff", "\n").replace("\x1a\n", "\n")

    def blocks(self, after: int = 0) -> Iterator[Line]:
        """The lines after that number."""
        count = 0
        for text in (piece.removesuffix("\n") for piece in self.pieces(_MAX_LINE_CHARACTERS + 1)):
            first, count = count + 1, count + text.count("\n") + 1
            if len(text) - text.rfind("\n") - 1 > _MAX_LINE_CHARACTERS:
                raise TooLargeError(f"line {count} is longer than {_MAX_LINE_CHARACTERS:,} characters")
            if count > after:
                yield Line(max(first, after + 1), text.split("\n", max(0, after + 1 - first))[-1])

    def table_blocks(self) -> Iterator[Line]:
        """The blocks, in which lines count as one if the break between them stands within a cell's quotes."""
        for number, text in (blocks := self.blocks()):
            if '"' in text and any(line.count('"') % 2 for line in text.split("\n")):
                while _OPEN.match(text) and len(text) < _MAX_LINE_CHARACTERS and (more := next(blocks, None)):
                    text += "\n" + more.text
                text = _QUOTED.sub(lambda cell: cell[0].replace("\n", INNER_BREAK), text)
            yield Line(number, text)

    def lines(self, *, of_table: bool = False) -> Iterator[Line]:
        return chain.from_iterable(map(Line.lines, self.table_blocks() if of_table else self.blocks()))


class Skipped(dict[str, tuple[list[int], int]]):
    """The lines that were left out, by kind: the first few, and how many in all."""

    def add(self, kind: str, numbers: list[int]) -> None:
        first, count = self.get(kind, ([], 0))
        self[kind] = (first + numbers[: _MOST_LINES_NAMED - len(first)], count + len(numbers))

    def notes(self) -> Iterator[str]:
        for kind, (first, count) in self.items():
            more = f" and {count - len(first):,} more" if count > len(first) else ""
            yield f"skipped line{'s' * (count > 1)} {', '.join(map(str, first))}{more}: {kind}"


def content(lines: Iterable[Line], marks: re.Pattern[str], skipped: Skipped | None = None) -> Iterator[Line]:
    """The lines that are neither blank, nor comments, which start with those marks, nor code fences."""
    for line in lines:
        if (text := line.text.lstrip()) and not (text.startswith("```") or marks.match(text)):
            yield line
        elif text and skipped is not None:
            skipped.add("a code fence" if text[0] == "`" else "a comment", [line.number])
