"""A text file as numbered lines, decoded a block at a time so that memory does not grow with its size."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tilemul._contract.errors import BadFileError, TooLargeError
from tilemul._contract.raw import Buffer
from tilemul_workers._files.stream import open_buffer

HEAD_BYTES = 1 << 16

_MAX_LINE_CHARACTERS = 16 << 20
_BLOCK_CHARACTERS = 1 << 16  # NumPy holds the GIL for a block: a few milliseconds
_MOST_LINES_NAMED = 5
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:..)*(?=[^\x80-\xdf][^\xdc-\xdf]..)|.*")  # cuts none in two


class Line(NamedTuple):
    number: int
    text: str

    def error(self, cause: str, cell: int | None = None) -> BadFileError:
        column = "" if cell is None else f", column {cell + 1}"
        return BadFileError(f"line {self.number}{column}: {cause}")


class Block(NamedTuple):
    """Whole lines, from the one numbered `first`. Most never become a `Line`, which is slow."""

    first: int
    text: str

    def lines(self) -> Iterator[Line]:
        # Joined files keep their byte order marks, and DOS programs end a file with Ctrl-Z.
        for number, text in enumerate(self.text.split("\n"), self.first):
            yield Line(number, text.lstrip("\ufeff").rstrip("\x1a"))


class Text:
    """A buffer in UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""

    def __init__(self, buffer: Buffer, check_wanted: Callable[[], None] = lambda: None) -> None:
        # It goes by marks and validity. Libraries that go by statistics take tables of digits for Chinese.
        from bs4.dammit import UnicodeDammit

        self._buffer, self._check_wanted = buffer, check_wanted
        head = bytes(buffer[:HEAD_BYTES])
        head = _WHOLE_CHARACTERS.findall(head)[0] if len(head) == HEAD_BYTES else head
        decoded = UnicodeDammit(head, user_encodings=[json.detect_encoding(head[-2:]), "cp1252", "latin-1"])
        self.head = decoded.unicode_markup or ""
        self._encoding = decoded.detector.sniffed_encoding or decoded.original_encoding or "utf-8"

    def open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(open_buffer(self._buffer), self._encoding, "replace")

    def blocks(self, after: int = 0) -> Iterator[Block]:
        """The lines after that number. A byte that does not decode can spoil a name, but fits no number."""
        count = 0
        with self.open() as file:
            while text := file.read(_BLOCK_CHARACTERS):
                self._check_wanted()
                text = (text + file.readline(_MAX_LINE_CHARACTERS + 1)).removesuffix("\n")
                first, count = count + 1, count + text.count("\n") + 1
                if len(text) - text.rfind("\n") - 1 > _MAX_LINE_CHARACTERS:
                    raise TooLargeError(f"line {count} is longer than {_MAX_LINE_CHARACTERS:,} characters")
                if count > after:
                    unwanted = max(0, after + 1 - first)
                    yield Block(first + unwanted, text.split("\n", unwanted)[-1].lstrip("\ufeff"))

    def lines(self) -> Iterator[Line]:
        return (line for block in self.blocks() for line in block.lines())


class Skipped:
    """The lines that were left out, by kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[list[int], int]] = {}  # the first few lines, and how many in all

    def add(self, kind: str, numbers: list[int]) -> None:
        first, count = self._kinds.get(kind, ([], 0))
        self._kinds[kind] = (first + numbers[: _MOST_LINES_NAMED - len(first)], count + len(numbers))

    def notes(self) -> list[str]:
        notes = []
        for kind, (first, count) in self._kinds.items():
            more = f" and {count - len(first):,} more" if count > len(first) else ""
            notes.append(f"skipped line{'s' * (count > 1)} {', '.join(map(str, first))}{more}: {kind}")
        return notes


def content(lines: Iterable[Line], comment: re.Pattern[str], skipped: Skipped) -> Iterator[Line]:
    """The lines that are neither blank, nor comments, nor code fences."""
    for line in lines:
        text = line.text.lstrip()
        if not text or text.startswith("```") or comment.match(text):
            kind = "blank" if not text else "a code fence" if text[0] == "`" else "a comment"
            skipped.add(kind, [line.number])
        else:
            yield line
